// Small elements that several pages share.

import { h } from "./dom.js";

const LABEL_COLORS = ["#f59e0b", "#22c55e", "#ec4899", "#06b6d4", "#a78bfa", "#f87171", "#a3e635", "#60a5fa"];

export function getLabelColor(labels, label) {
  const index = Math.max(labels.indexOf(label), 0);
  return LABEL_COLORS[index % LABEL_COLORS.length];
}

/** Split `text` into strings and, for the parts between backticks, `code` elements. */
export function renderInlineCode(text) {
  return text.split("`").map((part, index) => (index % 2 ? h("code", part) : part));
}

export const createCard = (title, ...children) => h("section.card", h("h2", title), children);

export const createEmptyState = (title, text) => h(".empty", h("strong", title), h("span", renderInlineCode(text)));

export const createExternalLink = (url, text) => h("a", { href: url, target: "_blank", rel: "noreferrer" }, text);

export const createTaskLink = ({ url, task_id }) => createExternalLink(url, `Task ${task_id}`);

export const createSwatch = (color) => h("span.swatch", { style: { background: color } });

/** Create a progress bar, which is indeterminate while `total` is 0. */
export function createProgressBar({ done, total }) {
  return h("progress", { ariaLabel: "Progress" }, total > 0 && { value: done, max: total });
}

/** Show `text` in the alert, or hide the alert if `text` is null. */
export function setAlert(text) {
  const alert = document.getElementById("message");
  alert.replaceChildren(...renderInlineCode(text ?? ""));
  alert.hidden = !text;
}
