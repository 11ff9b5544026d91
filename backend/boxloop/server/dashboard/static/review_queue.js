// The entries of the review queue, with their filters and the buttons that dismiss and restore them.

import { showAnnotators } from "./agreement.js";
import { createEmptyState, createSwatch, createTaskLink } from "./components.js";
import { createView, h } from "./dom.js";
import { formatCount, formatDateTime, formatNumber } from "./format.js";
import { createBox, createThumbnail } from "./image.js";

const KIND_NAMES = {
  conflict: "Conflict",
  missing: "Missing box",
  class: "Wrong class",
  loose: "Inexact box",
  new_class: "New class",
};
const selectKinds = (kinds) => (review) => review.entries.filter(({ kind }) => kinds.includes(kind));
const FILTERS = {
  All: (review) => review.entries,
  Conflicts: selectKinds(["conflict"]),
  "Label errors": selectKinds(["missing", "class", "loose"]),
  "New classes": selectKinds(["new_class"]),
  Dismissed: (review) => review.dismissed,
};
const LABELED_COLOR = "#22c55e";
const PREDICTED_COLOR = "#f43f5e";
const PAGE_SIZE = 24;

function createTile({ projectPath, sendAction }, entry, isDismissed) {
  const { labeled, suggested, kind, score, task_id: taskId } = entry;
  const taskPath = `${projectPath}/tasks/${taskId}`;
  const focusBox = (labeled ?? suggested)?.xyxy_share;
  const thumbnail = createThumbnail(`${taskPath}/images/${entry.image_index}`, `Task ${taskId}`, focusBox);
  if (labeled) thumbnail.overlay.append(createBox(labeled.xyxy_share, LABELED_COLOR, labeled.label));
  if (suggested) {
    thumbnail.overlay.append(createBox(suggested.xyxy_share, PREDICTED_COLOR, suggested.label, { isDashed: true }));
  }
  const action = isDismissed ? "Restore" : "Dismiss";
  const onclick = () => sendAction("dismissals", { task_id: taskId, kind, is_dismissed: !isDismissed });
  const scoreName = kind === "new_class" ? "confidence" : "issue score";
  return h(
    "li.tile",
    thumbnail,
    h("span.rank"),
    h(".row.spread", createTaskLink(entry), score !== null && h("span.muted", `${scoreName} ${score.toFixed(2)}`)),
    h("p", entry.text),
    kind === "conflict" && showAnnotators(taskPath, thumbnail.overlay),
    h(
      ".row.spread",
      h("span.tag.muted", KIND_NAMES[kind]),
      h("button.small", { onclick, ariaLabel: `${action} task ${taskId}` }, action),
    ),
  );
}

function summarizeReview({ audit, unlisted_conflict_count: unlistedCount }) {
  const sentences = [
    audit
      ? `${formatCount(audit.task_count, "task")} checked on ${formatDateTime(audit.created_at)}.`
      : "No audit yet. It takes a few minutes on a CPU, and labeling goes on meanwhile.",
    audit?.resolved_count && `${formatCount(audit.resolved_count, "listed task")} corrected or deleted since.`,
    unlistedCount && `Conflicts that wait behind these: ${formatNumber(unlistedCount)}.`,
  ];
  return sentences.filter(Boolean).join(" ");
}

export function createReviewQueue(context) {
  const state = { filterName: "All", visibleCount: PAGE_SIZE };
  let latestOverview = null;
  let tiles = new Map(); // by entry, so that a dismissal does not load the other tiles' annotators again

  function updateState(changes) {
    Object.assign(state, changes);
    view.update(latestOverview);
  }

  function renderFilter(review, name, index) {
    const entryCount = FILTERS[name](review).length;
    const isSelected = name === state.filterName;
    const onclick = () => updateState({ filterName: name, visibleCount: PAGE_SIZE });
    const properties = { id: `filter-${index}`, ariaPressed: String(isSelected), onclick };
    const isShown = entryCount > 0 || isSelected || name === "All";
    return isShown && h("button.small", properties, `${name} (${formatNumber(entryCount)})`);
  }

  function renderTiles(entries) {
    const isDismissed = state.filterName === "Dismissed";
    const previousTiles = tiles;
    tiles = new Map();
    entries.forEach((entry, index) => {
      const key = JSON.stringify([entry, isDismissed]);
      const tile = previousTiles.get(key) ?? createTile(context, entry, isDismissed);
      tile.querySelector(".rank").textContent = index + 1;
      tiles.set(key, tile);
    });
    return h("ol.tiles", [...tiles.values()]);
  }

  function render({ review }) {
    if (!review) return createEmptyState("No review queue", "The project's files cannot be read yet.");
    const entries = FILTERS[state.filterName](review);
    const summary = summarizeReview(review);
    const filterButtons = Object.keys(FILTERS).map((name, index) => renderFilter(review, name, index));
    const filters = h(".row.filters", filterButtons);
    if (!entries.length) return [filters, createEmptyState("Nothing to review here", summary)];
    const legend = h(
      ".legend",
      entries.some((entry) => entry.labeled) && h("span", createSwatch(LABELED_COLOR), "As labeled"),
      entries.some((entry) => entry.suggested) && h("span", createSwatch(PREDICTED_COLOR), "Predicted, dashed"),
      h("span", summary),
    );
    const showMore = () => updateState({ visibleCount: state.visibleCount + PAGE_SIZE });
    const moreButton = entries.length > state.visibleCount && h("button", { id: "more", onclick: showMore }, "Show more");
    return [filters, legend, renderTiles(entries.slice(0, state.visibleCount)), moreButton];
  }

  function selectState(overview) {
    latestOverview = overview;
    return { review: overview.review, ...state };
  }

  const view = createView("", selectState, render);
  return view;
}
