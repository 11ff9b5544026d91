// The Review page: the review queue, the button that runs an audit, and the annotators' agreement.

import { createAgreementCard } from "./agreement.js";
import { createCard, createProgressBar } from "./components.js";
import { createView, h } from "./dom.js";
import { capitalize } from "./format.js";
import { createProblemList } from "./problems.js";
import { createReviewQueue } from "./review_queue.js";

const DESCRIPTION =
  "Conflicts between annotators, and what the last audit found: likely label errors, and old tasks that may show a " +
  "new class. An entry leaves when you correct its task or dismiss it. boxloop changes no annotation.";

function selectJobState({ status, audit_requirement, review }) {
  const job = status.side_jobs.audit;
  return {
    runningJob: job && !job.error ? job : null,
    requirement: audit_requirement,
    unsearchedClasses: review?.unsearched_classes ?? [],
  };
}

function isAuditBlocked(overview) {
  const { runningJob, requirement } = selectJobState(overview);
  return Boolean(runningJob || requirement);
}

function renderHeading({ runningJob, requirement, unsearchedClasses }) {
  const title = h("h1", "Review");
  if (runningJob) return [title, h("p.muted", `${capitalize(runningJob.stage)}…`), createProgressBar(runningJob)];
  const classHint = `Added classes: ${unsearchedClasses.join(", ")}. Run an audit to search older tasks for them.`;
  const notice = requirement ?? (unsearchedClasses.length ? classHint : null);
  return [title, h("p.muted", DESCRIPTION), notice && h("p.notice", notice)];
}

export function createReviewPage(context) {
  const onclick = () => context.sendAction("audit");
  const renderButton = (disabled) => h("button.primary", { id: "audit", disabled, onclick }, "Run an audit");
  const heading = createView(".grow", selectJobState, renderHeading);
  const button = createView("", isAuditBlocked, renderButton);
  return [
    h("section.page-header", heading, button),
    createProblemList(),
    createCard("Review queue", createReviewQueue(context)),
    createAgreementCard(context),
  ];
}
