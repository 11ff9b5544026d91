// The card that estimates how many unlabeled tasks the model would get wholly right.

import { createCard, createProgressBar, renderInlineCode } from "./components.js";
import { createView, h } from "./dom.js";
import { formatCount, formatNumber, formatPercent } from "./format.js";

const DEFAULT_CONFIDENCE = 0.5;
const DESCRIPTION =
  "An export can add the unlabeled tasks whose boxes all reach a confidence. A task is wholly right if no box is " +
  "missing, false, of the wrong class, or below an IoU of 0.75.";

const formatInterval = ({ low, high }) => `${formatPercent(low)} to ${formatPercent(high)}`;

const formatProportion = (proportion) => `${formatPercent(proportion.fraction)} (${formatInterval(proportion)})`;

function renderRates({ min_confidence: confidence, selected, right, precision }, unlabeledCount, projectId) {
  const [lowCount, highCount] = [right.low, right.high].map((bound) => formatNumber(Math.round(bound * unlabeledCount)));
  const renderLine = (name, text) => h("li", h("span.grow", name), h("b", text));
  const command = `boxloop export ${projectId} --out DIR --include-predictions ${confidence}`;
  return [
    h("p.value", formatPercent(right.fraction), h("small", `added and wholly right, ${formatInterval(right)}`)),
    h(
      "ul.lines",
      renderLine(`Of ${formatCount(unlabeledCount, "unlabeled task")}`, `${lowCount} to ${highCount}`),
      renderLine("Added, right or not", formatProportion(selected)),
      renderLine("Right among the added", precision ? formatProportion(precision) : "–"),
    ),
    h("p.muted", renderInlineCode(`\`${command}\` adds them, marked as model-labelled.`)),
  ];
}

function createResultView() {
  let confidence = DEFAULT_CONFIDENCE;

  function render({ result, unlabeledCount, projectId }) {
    if (!result) return null;
    const output = h("output");
    const figures = h("");
    const value = result.rates.findLastIndex((rates) => rates.min_confidence <= confidence);
    const slider = h("input", { id: "confidence", type: "range", max: result.rates.length - 1, value });
    slider.ariaLabel = "Minimum confidence";
    slider.oninput = () => {
      const rates = result.rates[slider.valueAsNumber];
      confidence = rates.min_confidence;
      output.value = slider.ariaValueText = confidence.toFixed(2);
      figures.replaceChildren(...renderRates(rates, unlabeledCount, projectId));
    };
    slider.oninput();
    return [h(".field", h("span", "Minimum confidence: ", output), h(".row", slider)), figures];
  }

  const selectState = ({ estimate, status }) => ({
    result: estimate?.result,
    unlabeledCount: status.tasks.open ?? 0,
    projectId: status.project_id,
  });
  return createView("", selectState, render);
}

function describeResult({ result, is_outdated: isOutdated }) {
  if (!result) return "Not estimated yet.";
  const sample = formatCount(result.sample_task_ids.length, "random sample");
  const basis = `Version ${result.version}, on ${sample} that it was not trained on, with 95 % intervals.`;
  return isOutdated ? `${basis} The model or its threshold has changed since.` : basis;
}

export function createEstimateCard({ sendAction }) {
  function renderFooter(estimate) {
    if (!estimate) return null;
    const { progress, error, result } = estimate;
    const properties = { id: "estimate", disabled: Boolean(progress), onclick: () => sendAction("estimate") };
    const state = progress ? createProgressBar(progress) : h("span.muted", describeResult(estimate));
    const button = h("button.small", properties, result ? "Estimate again" : "Estimate");
    return [h(".row", h(".grow", state), button), error && h("p.notice", error)];
  }

  const footer = createView("", (overview) => overview.estimate, renderFooter);
  const card = createCard("Leave the rest to the model", h("p.muted", DESCRIPTION), createResultView(), footer);
  card.classList.add("estimate");
  return card;
}
