// The Find similar page. An example is a similarity query: a labeled box or an uploaded image.

import { fetchJson } from "./api.js";
import { createCard, createEmptyState, createProgressBar, getLabelColor, setAlert } from "./components.js";
import { createView, h } from "./dom.js";
import { formatProgress } from "./format.js";
import { createBox, createThumbnail } from "./image.js";
import { createProblemList } from "./problems.js";
import { isCycleActive } from "./status.js";
import { createTaskList } from "./tasks.js";

const EXAMPLE_COLOR = "#f59e0b";
const DESCRIPTION =
  "Give examples of an object, and the most similar tasks go to the front of the queue until you stop the search.";

const getExampleKey = ({ upload, task_id, item, xyxy_share }) => upload ?? JSON.stringify([task_id, item, xyxy_share]);

const isAtLimit = (overview) => overview.references.length >= overview.max_references;

/** Resolve to the content of `file` in Base64, or to an empty string if it cannot be read. */
function readAsBase64(file) {
  return new Promise((resolve) => {
    const reader = new FileReader();
    reader.onloadend = () => resolve(reader.result?.split(",")[1] ?? "");
    reader.readAsDataURL(file);
  });
}

function renderExample(projectPath, example, color = EXAMPLE_COLOR) {
  const { upload, label, task_id: taskId, item: imageIndex, xyxy_share: xyxyNormalized } = example;
  if (upload) return createThumbnail(`${projectPath}/uploads/${upload}`, "Your image");
  const imagePath = `${projectPath}/tasks/${taskId}/images/${imageIndex}`;
  const thumbnail = createThumbnail(imagePath, `${label ?? "A box"} in task ${taskId}`, xyxyNormalized);
  thumbnail.overlay.append(createBox(xyxyNormalized, color, label ?? ""));
  return thumbnail;
}

function selectProgress({ status }) {
  return status.stage === "searching" ? { done: status.done, total: status.total } : null;
}

function renderHeading(progress) {
  const title = h("h1", "Find similar");
  if (!progress) return [title, h("p.muted", DESCRIPTION)];
  return [title, h("p.muted", `Searching, ${formatProgress(progress)}`), createProgressBar(progress)];
}

function createHeader(updateExamples) {
  const onchange = async ({ target }) => {
    const files = await Promise.all([...target.files].map(readAsBase64));
    await updateExamples((examples) => examples, files);
    target.value = "";
  };
  const renderUploadButton = (disabled) => [
    "Add images",
    h("input", { id: "files", type: "file", accept: "image/*", multiple: true, disabled, onchange }),
  ];
  const heading = createView(".grow", selectProgress, renderHeading);
  const uploadButton = createView("label.button.primary", isAtLimit, renderUploadButton);
  return h("section.page-header", heading, uploadButton);
}

function createExampleList(projectPath, updateExamples) {
  function renderTile(example, index) {
    const isOtherExample = (other) => getExampleKey(other) !== getExampleKey(example);
    const onclick = () => updateExamples((examples) => examples.filter(isOtherExample));
    const removeButton = h("button.small", { id: `remove-${index}`, onclick }, "Remove");
    return h("li.tile", renderExample(projectPath, example), removeButton);
  }

  function renderList({ examples, maxCount }) {
    if (!examples.length) {
      return createEmptyState("Not searching", "Pick a labeled box below, or add close-up images of a new concept.");
    }
    const limitHint = examples.length >= maxCount ? " Remove one to add another." : "";
    const caption = h("span.muted", `${examples.length} of ${maxCount} examples.${limitHint}`);
    const stopButton = h("button", { id: "stop", onclick: () => updateExamples(() => []) }, "Stop searching");
    return [h("ul.tiles.small", examples.map(renderTile)), h(".row", stopButton, caption)];
  }

  const selectExamples = (overview) => ({ examples: overview.references, maxCount: overview.max_references });
  return createView(".examples", selectExamples, renderList);
}

/** Create the buttons of the labeled boxes. Those that are selected, and all at the limit, are disabled. */
function createBoxPicker(projectPath, updateExamples) {
  const buttonsByKey = new Map();
  let selection = { keys: [], isFull: false };

  function updateButtons() {
    for (const [key, button] of buttonsByKey) {
      const isSelected = selection.keys.includes(key);
      button.disabled = isSelected || selection.isFull;
      button.ariaPressed = String(isSelected);
    }
  }

  function renderTile(box, labels) {
    const onclick = () => updateExamples((examples) => [...examples, box]);
    const thumbnail = renderExample(projectPath, box, getLabelColor(labels, box.label));
    const button = h("button.pick", { onclick }, thumbnail, h("span", box.label));
    buttonsByKey.set(getExampleKey(box), button);
    return h("li.tile", button);
  }

  function renderBoxes(boxes, labels) {
    if (!boxes.length) return createEmptyState("No labeled boxes yet", "Submitted boxes can be picked here.");
    const sortedBoxes = boxes.toSorted((first, second) => labels.indexOf(first.label) - labels.indexOf(second.label));
    const tiles = sortedBoxes.map((box) => renderTile(box, labels));
    return h("ul.tiles.small", tiles);
  }

  function loadBoxes({ labels }) {
    const container = h("");
    const showBoxes = (boxes) => {
      container.append(renderBoxes(boxes, labels));
      updateButtons();
    };
    fetchJson(`${projectPath}/boxes`).then(showBoxes, (error) => setAlert(error.message));
    return container;
  }

  // The boxes are not reloaded for each new labeled task, which would move the buttons while the user selects.
  const selectListState = ({ labels, status }) => ({
    labels,
    hasLabeledTasks: status.tasks.labeled > 0,
    hasTrained: status.labels_used > 0,
  });
  const selectSelection = (overview) => ({ keys: overview.references.map(getExampleKey), isFull: isAtLimit(overview) });
  const list = createView("", selectListState, loadBoxes);
  const selectionObserver = createView("", selectSelection, (state) => {
    selection = state;
    updateButtons();
  });
  return [list, selectionObserver];
}

function describeMissingResults({ references: examples, status }) {
  if (!examples.length) return { title: "No results", text: "They appear here once you give an example." };
  if (status.paused) return { title: "The search has not run", text: "The project is paused. Resume it to search." };
  if (status.failing) return { title: "The search has not run", text: "It starts once the problem above is solved." };
  if (isCycleActive(status)) return { title: "Searching", text: "The results for these examples are not ready yet." };
  return { title: "No results", text: "There is no unlabeled task to compare, or no example can be read." };
}

export function createFindPage({ projectPath, sendAction }) {
  // `change` receives the examples at the time the request is sent, so that rapid clicks do not undo each other.
  const updateExamples = (change, files = []) =>
    sendAction("examples", (overview) => ({ references: change(overview.references), files }));
  const results = createTaskList(projectPath, (overview) => overview.search_results, describeMissingResults);
  const thresholdObserver = createView("", (overview) => overview.status.threshold, results.setThreshold);
  return [
    createHeader(updateExamples),
    createProblemList(),
    createCard("Your examples", createExampleList(projectPath, updateExamples)),
    createCard("Pick a labeled box", createBoxPicker(projectPath, updateExamples)),
    createCard("Most similar tasks", thresholdObserver, results.view),
  ];
}
