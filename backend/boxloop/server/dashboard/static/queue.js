// The Up next card: the project's settings and the head of the queue. Each control is a separate view, so that a change
// of one setting keeps unsaved input in the others.

import { createCard } from "./components.js";
import { createView, h } from "./dom.js";
import { formatCount, formatNumber } from "./format.js";
import { createRankingTable } from "./ranking_table.js";
import { createStrategyHelp } from "./strategies.js";
import { createTaskList } from "./tasks.js";

const SLIDER_RANGE = { min: 0.05, max: 0.95, step: 0.01 };
const DEFAULT_SLIDER_VALUE = 0.4; // while the thresholds are learned per class

function createSettingMenu(title, name, sendAction) {
  const onchange = async ({ target }) => {
    const { status } = await sendAction("settings", { [name]: target.value });
    target.value = status[name]; // the stored value, which is the old one if the change failed
  };
  const selectSetting = ({ options, status }) => ({ options: options[name], value: status[name] });
  return createView("label", selectSetting, ({ options, value }) => {
    const values = [...new Set([...options, value])]; // `boxloop set` can store a value that is not an option
    const optionElements = values.map((option) => h("option", { selected: option === value }, option));
    return [title, h("select", { id: name, onchange }, optionElements)];
  });
}

function createThresholdField(sendAction, previewThreshold) {
  const saveThreshold = (threshold) => sendAction("settings", { threshold });
  const selectThreshold = ({ status, has_project_threshold }) => ({
    threshold: status.threshold,
    canReset: has_project_threshold,
  });
  return createView(".field.grow", selectThreshold, ({ threshold, canReset }) => {
    const output = h("output", threshold === null ? "learned per class" : threshold.toFixed(2));
    const slider = h("input", {
      id: "threshold",
      type: "range",
      ...SLIDER_RANGE,
      value: threshold ?? DEFAULT_SLIDER_VALUE,
      ariaLabel: "Threshold",
    });
    const saveButton = h("button.primary.small", { id: "save", hidden: true }, "Save");
    const resetButton = h("button.small", { id: "reset" }, "Reset");
    saveButton.onclick = () => saveThreshold(slider.valueAsNumber);
    resetButton.onclick = () => saveThreshold(null);
    slider.oninput = () => {
      output.value = slider.valueAsNumber.toFixed(2);
      saveButton.hidden = slider.valueAsNumber === threshold;
      previewThreshold(slider.valueAsNumber);
    };
    previewThreshold(threshold);
    return [
      h("span", "Show boxes from a confidence of: ", output),
      h(".row", slider, saveButton, canReset && resetButton),
    ];
  });
}

function describeEmptyQueue({ status }) {
  if (status.tasks.open === 0) return { title: "No unlabeled tasks", text: "Import images into Label Studio." };
  const text = status.paused ? "The project is paused." : "The first one takes a few seconds.";
  return { title: "No ranking yet", text };
}

function describeScan(scan) {
  if (!scan) return null;
  const progress = `${formatNumber(scan.scanned)} of ${formatCount(scan.total, "unlabeled task")}`;
  const failures = scan.unreadable ? ` ${formatNumber(scan.unreadable)} cannot be read.` : "";
  return `Scanned for the best candidates: ${progress}.${failures}`;
}

export function createQueueCard({ projectPath, sendAction }) {
  const taskList = createTaskList(projectPath, (overview) => overview.next, describeEmptyQueue);
  const controls = h(
    ".controls",
    createSettingMenu("Strategy", "strategy", sendAction),
    createSettingMenu("Detector", "detector", sendAction),
    createThresholdField(sendAction, taskList.setThreshold),
    createStrategyHelp(),
  );
  const scanProgress = createView("p.muted", ({ status }) => status.scan, describeScan);
  return createCard("Up next", controls, taskList.view, createRankingTable(projectPath), scanProgress);
}
