// The Overview page.

import { createCompactCard } from "./compact.js";
import { createCard, createEmptyState, createSwatch } from "./components.js";
import { createCurveCard } from "./curve.js";
import { createView, h } from "./dom.js";
import { createEstimateCard } from "./estimate.js";
import { capitalize, formatCount, formatNumber, formatPercent, formatSigned } from "./format.js";
import { createHeader } from "./header.js";
import { createOrderComparisonCard } from "./order_comparison.js";
import { createProblemList } from "./problems.js";
import { createQueueCard } from "./queue.js";
import { createVersionsCard } from "./versions.js";

const CORRECTION_COLORS = {
  accepted: "#16a34a",
  moved: "#0ea5e9",
  relabeled: "#8b5cf6",
  deleted: "#ef4444",
  drawn: "#f59e0b",
};
const MIN_USEFUL_AP_GAIN = 1;
const MIN_UPPER_AP_GAIN = 2.5; // stopping is suggested if the gain's upper bound is below this
const AP_DEFINITION =
  "AP is COCO average precision, from 0 to 100: how well the model finds the objects, fits their boxes " +
  "and avoids false ones, averaged over the classes and over IoU thresholds from 0.5 to 0.95. ± is one standard error.";

function createFigure(title, value, unit, caption) {
  return h(".card.figure", h("h2", title), h("p.value", value, unit && h("small", unit)), h("p.muted", caption));
}

function renderTaskCounts({ labeled = 0, open: unlabeled = 0, skipped = 0 }) {
  const total = labeled + unlabeled + skipped;
  const caption = `${formatNumber(unlabeled)} unlabeled, ${formatNumber(skipped)} skipped.`;
  return createFigure("Labeled", formatNumber(labeled), `of ${formatNumber(total)}`, caption);
}

function describeBasis({ basis, images: imageCount }) {
  if (basis === "test") return `your test set of ${formatCount(imageCount, "image")}`;
  if (basis === "controls") return `a validation set of ${formatCount(imageCount, "image")}`;
  return `${formatCount(imageCount, "recent image")}, before training on them`;
}

function renderScore(score) {
  const title = "Model quality";
  if (!score) return createFigure(title, "–", "", "Shown once a model has been evaluated on five new images.");
  const caption = `Average precision on ${describeBasis(score)}.`;
  return createFigure(title, score.ap.toFixed(1), `± ${score.error.toFixed(1)} AP`, caption);
}

function renderSavedFraction(savedFraction) {
  const title = "Effort saved";
  if (savedFraction === null) return createFigure(title, "–", "", "Shown once a pre-annotated task is submitted.");
  return createFigure(title, formatPercent(savedFraction), "", "Of the actions needed to draw every box.");
}

function getRecommendation(gain) {
  if (gain.high < MIN_UPPER_AP_GAIN) return "You could stop.";
  return gain.likely > MIN_USEFUL_AP_GAIN ? "Keep going." : "Gains are getting small.";
}

function renderExpectedGain(gain) {
  const title = "Next 100 labels";
  if (!gain) return createFigure(title, "Too early to tell", "", "The curve needs a few more points.");
  const caption = `Likely ${formatSigned(gain.low)} to ${formatSigned(gain.high)}. ${getRecommendation(gain)}`;
  return createFigure(title, formatSigned(gain.likely), "AP", caption);
}

function selectFigures({ status, effort: corrections, advice: gain }) {
  return { taskCounts: status.tasks, score: status.score, savedFraction: corrections.saved, gain };
}

function renderFigures({ taskCounts, score, savedFraction, gain }) {
  return [
    renderTaskCounts(taskCounts),
    renderScore(score),
    renderSavedFraction(savedFraction),
    renderExpectedGain(gain),
  ];
}

function formatSeconds(seconds) {
  if (seconds === null) return "–";
  const decimalCount = seconds < 10 ? 1 : 0;
  return `${seconds.toFixed(decimalCount)} s`;
}

const createLine = (name, value, color) => h("li", color && createSwatch(color), h("span.grow", name), h("b", value));

function renderCorrections(counts) {
  if (!counts.tasks) {
    return createEmptyState("No corrections yet", "What annotators do with the pre-annotations is counted here.");
  }
  const kinds = Object.entries(CORRECTION_COLORS);
  const barSegments = kinds.map(([kind, color]) => h("span", { style: { flexGrow: counts[kind], background: color } }));
  const countLines = kinds.map(([kind, color]) => createLine(capitalize(kind), formatNumber(counts[kind]), color));
  const timeLines = [
    createLine("Time per task, with pre-annotations", formatSeconds(counts.seconds)),
    createLine("Without", formatSeconds(counts.unaided_seconds)),
  ];
  const caption =
    `Over ${formatCount(counts.tasks, "pre-annotated task")}. ` +
    "Annotators tend to accept what they are shown, so this overrates the model.";
  return [
    h(".bar", { ariaHidden: "true" }, barSegments),
    h("ul.lines", countLines),
    h("ul.lines", timeLines),
    h("p.muted", caption),
  ];
}

export function createOverviewPage(context) {
  const corrections = createView("", (overview) => overview.effort, renderCorrections);
  return [
    createHeader(context),
    createProblemList(),
    createView(".figures", selectFigures, renderFigures),
    h("p.muted", { id: "ap-definition" }, AP_DEFINITION),
    h(".columns", createCurveCard(), createCard("Corrections of pre-annotations", corrections)),
    createQueueCard(context),
    h(".columns.equal", createOrderComparisonCard(), createEstimateCard(context)),
    createVersionsCard(context),
    createCompactCard(),
  ];
}
