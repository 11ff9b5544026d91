// Interprets a project's status.

import { capitalize, formatCount, formatNumber, formatProgress } from "./format.js";

const STAGE_TITLES = { waiting: "Waiting for the next cycle", starting: "Starting a cycle" };

/** Return whether a cycle is running or waiting. The stages are those of `JobProgress.format_stage`. */
export const isCycleActive = ({ stage }) => !["idle", "unknown"].includes(stage) && !stage.startsWith("stopped");

/** `tone` is the CSS class of the status indicator: busy, good, bad or off. */
const createState = (tone, title, detail) => ({ tone, title, detail });

/** Return the tone, title and detail of the project's state. It is "Up to date" only if no other state applies. */
export function describeState({ status, current: versionNumber, min_labels, is_training_requested }) {
  if (isCycleActive(status) && (!status.failing || status.total || is_training_requested)) {
    const title = STAGE_TITLES[status.stage] ?? capitalize(status.stage);
    return createState("busy", title, status.total ? formatProgress(status) : "");
  }
  if (status.failing) {
    return createState("bad", "The last cycle failed", "It is retried until the problem below is solved.");
  }
  if (status.stage !== "idle") return createState("bad", capitalize(status.stage), "The cycle restarts automatically.");
  if (!status.connected) return createState("off", "Not connected", "");
  if (status.paused) {
    const detail = versionNumber
      ? `Version ${versionNumber} stays in use, because a paused project trains no new model.`
      : "A paused project trains no model.";
    return createState("off", "Paused", detail);
  }
  if (status.held) {
    return createState(
      "off",
      `Pinned to version ${versionNumber}`,
      "Nothing trains until you unpin it under Versions.",
    );
  }
  if (!status.labels_used) {
    const detail = status.note ?? `Training starts at ${formatCount(min_labels, "labeled task")}.`;
    return createState("off", "Waiting for labels", detail);
  }
  const trainableCount = status.tasks.labeled - status.conflict_task_ids.length - status.unreadable_labeled_tasks;
  if (status.refusal || status.labels_used !== trainableCount) {
    const usedTasks = formatCount(status.labels_used, "labeled task");
    const detail = status.note ?? `It has ${usedTasks}; the project has ${formatNumber(trainableCount)} usable ones.`;
    return createState("off", `Version ${versionNumber} stays in use`, detail);
  }
  if (status.unavailable_images.length) {
    return createState("off", "Waiting for images", "The downloads below are retried.");
  }
  return createState("good", "Up to date", status.note);
}
