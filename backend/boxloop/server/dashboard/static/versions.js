// The table of model versions, with the buttons that pin and unpin one.

import { createCard, createEmptyState } from "./components.js";
import { createView, h } from "./dom.js";
import { capitalize, formatDateTime, formatNumber } from "./format.js";

const MAX_LISTED_VERSIONS = 12; // older versions are listed only if their files are kept
const COLUMNS = [
  { title: "Version", selector: "th" },
  { title: "State", selector: "th" },
  { title: "AP", selector: "th" },
  { title: "Labels", selector: "th" },
  { title: "Detector", selector: "th.wide" },
  { title: "Training", selector: "th.wide" },
  { title: "Created", selector: "th.wide" },
  { title: "Action", selector: "th.end" },
];

/** Return why the version in use is pinned or is not the newest accepted one, else null. */
function explainVersionInUse({ versions, currentNumber, isPinned, isPaused }) {
  if (isPinned) {
    return (
      `Version ${currentNumber} is pinned, so nothing trains. ` +
      "Once unpinned, it stays in use until a new model replaces it."
    );
  }
  const newerVersion = versions.findLast((version) => version.number > currentNumber && !version.refusal);
  if (!currentNumber || !newerVersion) return null;
  const reason = isPaused
    ? "The project is paused, so no new model replaces it. Click Resume or Train now."
    : "Unpinning does not switch versions; the next model that is accepted replaces it.";
  return `Version ${currentNumber} stays in use, although version ${newerVersion.number} is newer. ${reason}`;
}

function renderTags({ number, refusal: rejectionReason }, { currentNumber, isPinned }) {
  return [
    number === currentNumber && h("span.tag.good", isPinned ? "Pinned" : "In use"),
    rejectionReason && [h("span.tag.bad", "Rejected"), h("small", capitalize(rejectionReason))],
  ];
}

/** Return the button that pins or unpins `version`, or null if neither is possible. */
function renderButton(version, { currentNumber, isPinned }, sendAction) {
  const createButton = (text, numberToPin) => {
    const onclick = () => sendAction("rollback", { version: numberToPin });
    return h("button.small", { id: `version-${version.number}`, onclick }, text);
  };
  if (version.number === currentNumber) return isPinned ? createButton("Unpin", null) : null;
  if (!version.kept) return null;
  if (version.refusal) return createButton("Use anyway", version.number);
  return createButton(version.number < currentNumber ? "Roll back" : "Use this version", version.number);
}

function renderRow(version, state, sendAction) {
  return h(
    "tr",
    h("th", { scope: "row" }, String(version.number)),
    h("td", renderTags(version, state)),
    h("td", version.score ? version.score.ap.toFixed(1) : "–"),
    h("td", formatNumber(version.labels_used)),
    h("td.wide", version.detector),
    h("td.wide", `${Math.round(version.training_seconds)} s`),
    h("td.wide", formatDateTime(version.created_at)),
    h("td.end", renderButton(version, state, sendAction)),
  );
}

function renderVersions(state, sendAction) {
  const { versions } = state;
  if (!versions.length) {
    return createEmptyState("No model yet", "Each retraining adds a version that you can return to.");
  }
  const firstRecentIndex = versions.length - MAX_LISTED_VERSIONS;
  const listedVersions = versions.filter((version, index) => version.kept || index >= firstRecentIndex);
  const rows = listedVersions.toReversed().map((version) => renderRow(version, state, sendAction));
  const headings = COLUMNS.map(({ title, selector }) => h(selector, { scope: "col" }, title));
  const table = h("table", h("thead", h("tr", headings)), h("tbody", rows));
  const explanation = explainVersionInUse(state);
  return [explanation && h("p.notice", explanation), table];
}

function selectState({ versions, current, status }) {
  return { versions, currentNumber: current, isPinned: status.held, isPaused: status.paused };
}

export function createVersionsCard({ sendAction }) {
  const view = createView(".versions", selectState, (state) => renderVersions(state, sendAction));
  return createCard("Versions", view);
}
