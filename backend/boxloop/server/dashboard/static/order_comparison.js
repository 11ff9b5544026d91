// The card that says whether the ordered tasks have been more informative per action than the random samples.

import { createCard } from "./components.js";
import { createView, h } from "./dom.js";
import { formatNumber } from "./format.js";

const VERDICTS = {
  more: { selector: "p.value.good", text: "More informative per action" },
  less: { selector: "p.value.bad", text: "Less informative per action" },
  too_early: { selector: "p.value", text: "Too early to tell" },
};
const DEFINITION =
  "A task is informative if the model had boxes wrong; further errors in one image count less. " +
  "Actions are checking each box, correcting, and submitting. This does not measure AP.";

function renderGroup(name, { task_count: taskCount, errors_per_task: errors, actions_per_task: actions }) {
  const cells = [formatNumber(taskCount), errors.toFixed(1), actions.toFixed(1)];
  return h("tr", h("td", name), cells.map((text) => h("td", text)));
}

function renderComparison(comparison) {
  if (!comparison) return h("p.muted", "Shown once a random sample has been labeled with a model in use.");
  const { verdict, ratio, ordered, random } = comparison;
  const { selector, text } = VERDICTS[verdict];
  const isRatioShown = verdict !== "too_early" && ratio !== null;
  const headings = ["", "Tasks", "Errors each", "Actions each"].map((heading) => h("th", heading));
  const rows = [renderGroup("Ordered", ordered), renderGroup("Random", random)];
  return [
    h(selector, text, isRatioShown && h("small", `${ratio.toFixed(2)} ×`)),
    h("table", h("thead", h("tr", headings)), h("tbody", rows)),
    h("p.muted", DEFINITION),
  ];
}

export function createOrderComparisonCard() {
  const view = createView(".order-comparison", (overview) => overview.order_comparison, renderComparison);
  return createCard("Ordered tasks against random ones", view);
}
