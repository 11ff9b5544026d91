// A list of task thumbnails with the current model's boxes.

import { enqueueRequest, fetchJson } from "./api.js";
import { createEmptyState, createSwatch, createTaskLink, getLabelColor } from "./components.js";
import { createView, h } from "./dom.js";
import { formatCount } from "./format.js";
import { createBox, createOutline, createThumbnail } from "./image.js";

const MAX_LEGEND_LABELS = 24;

function renderLegend(labels) {
  const renderEntry = (label) => h("span", createSwatch(getLabelColor(labels, label)), label);
  return h(".legend", labels.slice(0, MAX_LEGEND_LABELS).map(renderEntry));
}

function renderBox(box, labels) {
  const color = getLabelColor(labels, box.label);
  const title = `${box.label} ${box.score.toFixed(2)}`;
  return box.outline ? createOutline(box.outline, color, title) : createBox(box.xyxy_share, color, title);
}

/** Apply the first threshold that is set: the label config's, `threshold`, or the one learned for the box's class. */
const isBoxVisible = (box, threshold) => box.score >= (box.fixed ?? threshold ?? box.learned);

function formatTag({ control: isRandomSample, measure, value }) {
  if (isRandomSample) return "random sample";
  return measure ? `${measure} ${value.toFixed(2)}` : null;
}

/**
 * Create the list of `selectTasks(overview)`. For an empty list, `describeEmptyState(overview)` returns the title and
 * text to show. The result's `setThreshold` filters the boxes again without a request.
 */
export function createTaskList(projectPath, selectTasks, describeEmptyState) {
  const previews = new Map(); // promises of one model version's boxes, by task id
  let previewVersion = null;
  let threshold = null;
  let boxRenderers = [];

  function getPreview(versionNumber, taskId) {
    if (!versionNumber) return Promise.resolve([]);
    if (!previews.has(taskId)) {
      const preview = enqueueRequest("model", `${projectPath}/tasks/${taskId}/preview`, fetchJson);
      previews.set(taskId, preview);
      preview.catch(() => {
        if (previews.get(taskId) === preview) previews.delete(taskId);
      });
    }
    return previews.get(taskId);
  }

  function renderTile(task, index, { labels, versionNumber }) {
    const thumbnail = createThumbnail(`${projectPath}/tasks/${task.task_id}/images/0`, `Task ${task.task_id}`);
    const boxLayer = h("");
    const boxCount = h("span.muted");
    const preview = getPreview(versionNumber, task.task_id);
    const showBoxes = (boxes) => {
      const visibleBoxes = boxes.filter((box) => isBoxVisible(box, threshold));
      boxLayer.replaceChildren(...visibleBoxes.map((box) => renderBox(box, labels)));
      boxCount.textContent = versionNumber ? formatCount(visibleBoxes.length, "box", "boxes") : "";
    };
    const showError = (error) => {
      boxCount.textContent = "no preview";
      boxCount.title = error.message;
    };
    const renderBoxes = () => preview.then(showBoxes, showError);
    thumbnail.overlay.append(boxLayer);
    boxRenderers.push(renderBoxes);
    renderBoxes();
    const tag = formatTag(task);
    return h(
      "li.tile",
      thumbnail,
      h("span.rank", String(index + 1)),
      h(".row.spread", createTaskLink(task), boxCount),
      h("p", task.text),
      tag && h("span.tag", tag),
    );
  }

  function selectState(overview) {
    const tasks = selectTasks(overview);
    const emptyState = tasks.length ? null : describeEmptyState(overview);
    return { tasks, emptyState, labels: overview.labels, versionNumber: overview.current };
  }

  function renderList(state) {
    boxRenderers = [];
    if (state.versionNumber !== previewVersion) previews.clear();
    previewVersion = state.versionNumber;
    if (state.emptyState) return createEmptyState(state.emptyState.title, state.emptyState.text);
    const tiles = state.tasks.map((task, index) => renderTile(task, index, state));
    return [renderLegend(state.labels), h("ol.tiles", tiles)];
  }

  function setThreshold(value) {
    threshold = value;
    for (const renderBoxes of boxRenderers) renderBoxes();
  }

  return { view: createView(".task-list", selectState, renderList), setThreshold };
}
