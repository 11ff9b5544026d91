// The Compact model card: its training in the background, and its measurements beside its teacher's.

import { createCard, renderInlineCode } from "./components.js";
import { createView, h } from "./dom.js";
import { formatCount, formatDateTime, formatNumber, formatProgress } from "./format.js";

const HEADINGS = ["Model", "AP", "Size", "Latency"];

function renderScore(score) {
  if (!score) return "–";
  const images = formatCount(score.images, `${score.basis === "controls" ? "validation" : score.basis} image`);
  return [`${score.ap.toFixed(1)} ± ${score.error.toFixed(1)}`, h("small", images)];
}

function renderRow(name, { score, megabytes, latency_ms }) {
  return h(
    "tr",
    h("th", { scope: "row" }, name),
    h("td", renderScore(score)),
    h("td", `${formatNumber(megabytes)} MB`),
    h("td", `${formatNumber(Math.round(latency_ms))} ms`),
  );
}

function renderComparison(compact, projectId) {
  const headings = HEADINGS.map((title) => h("th", { scope: "col" }, title));
  const rows = [
    renderRow("Compact", compact.student),
    renderRow(`Its teacher, version ${compact.teacher_version}`, compact.teacher),
  ];
  const caption =
    `Trained ${formatDateTime(compact.trained_at)} on ${formatCount(compact.labels_used, "labeled task")} and ` +
    `${formatCount(compact.unlabeled_images, "model-labelled image")}. The latency is per new image, in PyTorch. ` +
    `\`boxloop export ${projectId} --compact --out DIR\` writes it as ONNX.`;
  return [h("table", h("thead", h("tr", headings)), h("tbody", rows)), h("p.muted", renderInlineCode(caption))];
}

function renderCard({ compact, job, projectId }) {
  const isTraining = job && !job.error;
  if (!compact && !isTraining) return null;
  const progress = isTraining && [job.stage, job.total > 0 && formatProgress(job)].filter(Boolean).join(", ");
  return createCard(
    "Compact model",
    compact && renderComparison(compact, projectId),
    isTraining && h("p.muted", `It trains while nobody annotates: ${progress}.`),
  );
}

export function createCompactCard() {
  const selectState = ({ status }) => ({
    compact: status.compact,
    job: status.side_jobs.compact,
    projectId: status.project_id,
  });
  const view = createView("", selectState, renderCard);
  view.id = "compact";
  view.style.display = "contents"; // so that the page has no gap while there is no card
  return view;
}
