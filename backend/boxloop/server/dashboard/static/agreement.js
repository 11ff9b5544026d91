// The agreement between annotators, on one conflict and over the project. The server reads it from Label Studio.

import { enqueueRequest, fetchJson } from "./api.js";
import { createCard, createSwatch } from "./components.js";
import { h } from "./dom.js";
import { formatCount, formatNumber, formatPercent } from "./format.js";
import { createBox } from "./image.js";

const ANNOTATOR_COLORS = ["#06b6d4", "#f59e0b", "#a78bfa", "#a3e635", "#ec4899"];
const DEFINITION = "Agreement is the F1 score of two annotators' boxes, matched at the same class and an IoU of 0.3.";

/** Create an element whose children are `render` of the response for `path`, or else the error. */
function createLoadingElement(path, render) {
  const element = h("", h("p.muted", "Reading the annotations…"));
  const showError = (error) => h("p.muted", error.message);
  enqueueRequest("annotations", path, fetchJson)
    .then(render, showError)
    .then((content) => element.replaceChildren(content));
  return element;
}

/** Draw each annotator's boxes on the `overlay` of the task's first image. Return the legend and the pairs. */
export function showAnnotators(taskPath, overlay) {
  return createLoadingElement(`${taskPath}/agreement`, ({ annotators, pairs }) => {
    const legend = annotators.map(({ name, boxes }, index) => {
      const color = ANNOTATOR_COLORS[index % ANNOTATOR_COLORS.length];
      overlay.append(...(boxes[0] ?? []).map((box) => createBox(box.xyxy_share, color, `${name}: ${box.label}`)));
      return h("span", createSwatch(color), `${name}: ${formatCount(boxes.flat().length, "box", "boxes")}`);
    });
    const renderPair = (pair) => h("li", h("b", formatPercent(pair.agreement)), ` ${pair.annotators.join(" and ")}`);
    return h("", h(".legend", legend), h("ul.pairs", pairs.map(renderPair)));
  });
}

function renderProjectAgreement({ pairs, task_count: taskCount, total_task_count: totalCount }) {
  if (!pairs.length) return h("p.muted", "No task has annotations of two users.");
  const headings = ["Annotators", "Mean agreement", "Tasks", "Below 50 %"].map((text) => h("th", text));
  const renderRow = (pair) => {
    const counts = [pair.task_count, pair.disagreement_count].map(formatNumber);
    const cells = [pair.annotators.join(" and "), formatPercent(pair.agreement), ...counts];
    return h("tr", cells.map((text) => h("td", text)));
  };
  const caption = `On ${formatNumber(taskCount)} of ${formatCount(totalCount, "task")} with several annotations.`;
  const table = h("table.pairs", h("thead", h("tr", headings)), h("tbody", pairs.map(renderRow)));
  return h("", table, h("p.muted", caption));
}

/** The annotations are read only when the user opens the card, since that takes seconds in a large project. */
export function createAgreementCard({ projectPath }) {
  const summary = h("summary", "Compare each pair over the project");
  const details = h("details", summary);
  details.ontoggle = () => {
    details.querySelector("div")?.remove();
    if (details.open) details.append(createLoadingElement(`${projectPath}/agreement`, renderProjectAgreement));
  };
  return createCard("Agreement between annotators", h("p.muted", DEFINITION), details);
}
