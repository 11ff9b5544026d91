// The header of the Overview page: the project's state, and the Pause and Train now buttons.

import { createExternalLink, createProgressBar, renderInlineCode } from "./components.js";
import { createView, h } from "./dom.js";
import { describeState, isCycleActive } from "./status.js";

function describeTrainingOutcome(status) {
  const time = new Date().toLocaleTimeString("en");
  return status.failing ? `Train now failed at ${time}.` : `Train now finished at ${time}. ${status.note ?? ""}`;
}

/** Create the response to Train now: that it is pending, and then its outcome, which later cycles do not overwrite. */
function createTrainingNotice() {
  let wasRequested = false;
  let outcome = null;

  function selectText({ status, is_training_requested }) {
    if (is_training_requested) {
      wasRequested = true;
      const isBlocked = status.failing && !isCycleActive(status);
      return isBlocked ? "Train now is waiting for the problem below to be solved." : "Train now is in progress.";
    }
    // The outcome applies to these inputs, and is removed when they change.
    const inputs = JSON.stringify([
      status.model_version,
      status.held,
      status.paused,
      status.failing,
      status.tasks.labeled,
    ]);
    if (wasRequested) {
      outcome = { text: describeTrainingOutcome(status), inputs };
      wasRequested = false;
    }
    if (outcome?.inputs !== inputs) outcome = null;
    return outcome?.text ?? null;
  }

  const view = createView("", selectText, (text) => text && h("p.notice", renderInlineCode(text)));
  view.id = "training-notice";
  view.ariaLive = "polite";
  return view;
}

const selectSummary = (overview) => ({ ...describeState(overview), status: overview.status });

function renderSummary({ tone, title, detail, status }) {
  const { challenger } = status.side_jobs;
  const isBusy = tone === "busy";
  const isChallengerTraining = challenger && !challenger.error;
  const details = [detail, isBusy && status.paused && "The project stays paused afterwards."].filter(Boolean);
  return [
    h("h1", h(`span.dot.${tone}`), title),
    h("p.muted", renderInlineCode(details.join(" · "))),
    isBusy && createProgressBar(status),
    isChallengerTraining && h("p.muted", `Another detector is training in the background: ${challenger.stage}.`),
  ];
}

function renderButtons({ isPaused, url }, sendAction) {
  const togglePause = () => sendAction("settings", { paused: !isPaused });
  const link = createExternalLink(url, "Open Label Studio");
  link.className = "button primary";
  return [
    h("button", { id: "pause", onclick: togglePause }, isPaused ? "Resume" : "Pause"),
    h("button", { id: "train", onclick: () => sendAction("train") }, "Train now"),
    link,
  ];
}

export function createHeader({ sendAction }) {
  const summary = createView("", selectSummary, renderSummary);
  const selectButtonState = ({ status, url }) => ({ isPaused: status.paused, url });
  const buttons = createView(".row", selectButtonState, (state) => renderButtons(state, sendAction));
  return h("section.page-header", h(".grow", summary, createTrainingNotice()), buttons);
}
