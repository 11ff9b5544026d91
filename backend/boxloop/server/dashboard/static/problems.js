// The errors, warnings and notices at the top of every page.

import { createTaskLink, renderInlineCode } from "./components.js";
import { createView, h } from "./dom.js";

function renderProblem({ severity, text, tasks }) {
  const links = tasks.map((task) => [" ", createTaskLink(task)]);
  return h(`p.${severity}`, { role: "status" }, renderInlineCode(text), links);
}

export function createProblemList() {
  const renderProblems = (problems) => problems.map(renderProblem);
  return createView(".problems", (overview) => overview.problems, renderProblems);
}
