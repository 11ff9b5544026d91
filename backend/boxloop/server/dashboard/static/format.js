// Formats values as text.

export const formatNumber = (value) => value.toLocaleString("en");

export function formatCount(count, singular, plural = `${singular}s`) {
  return `${formatNumber(count)} ${count === 1 ? singular : plural}`;
}

export function formatSigned(value) {
  const sign = value < 0 ? "−" : "+";
  return sign + Math.abs(value).toFixed(1);
}

export const formatPercent = (fraction) => `${Math.round(100 * fraction)} %`;

export const formatProgress = ({ done, total }) => `${formatNumber(done)} of ${formatNumber(total)}`;

export function formatDateTime(time) {
  return new Date(time).toLocaleString("en", { dateStyle: "medium", timeStyle: "short" });
}

export const capitalize = (text) => text[0].toUpperCase() + text.slice(1);
