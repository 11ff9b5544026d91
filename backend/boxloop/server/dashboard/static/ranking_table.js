// The sortable table of all ranked tasks. It is fetched only while it is open, because it has thousands of rows.

import { fetchJson } from "./api.js";
import { createTaskLink } from "./components.js";
import { createView, h } from "./dom.js";
import { formatCount, formatNumber } from "./format.js";

const PAGE_LENGTH = 100;
const MISSING_VALUE = "–";
const CAPTION =
  "The score is the strategy's, and a task that resembles an earlier one may follow lower scores. " +
  "The confidence is the mean of the predicted boxes. " +
  "A task without a position is ranked, but is not in Label Studio's queue yet.";

const renderScore = ({ score, measure }) => [score.toFixed(3), " ", h("span.muted", measure)];

/** `direction` is that of the first click on the heading: 1 for ascending, -1 for descending. */
const COLUMNS = [
  { key: "position", title: "Position", direction: 1, render: ({ position }) => formatNumber(position) },
  { key: "task_id", title: "Task", direction: 1, render: createTaskLink },
  { key: "score", title: "Score", direction: -1, render: renderScore },
  { key: "confidence", title: "Confidence", direction: 1, render: ({ confidence }) => confidence.toFixed(2) },
  { key: "reason", title: "Reason", direction: 1, render: ({ reason }) => reason },
];

/** Tasks without a value come last in both directions. */
function sortTasks(tasks, { key, direction }) {
  return tasks.toSorted(({ [key]: first }, { [key]: second }) => {
    if (first === null || second === null) return (first === null) - (second === null);
    return direction * (typeof first === "string" ? first.localeCompare(second) : first - second);
  });
}

function renderRow(task) {
  const cells = COLUMNS.map(({ key, render }) => h("td", task[key] === null ? MISSING_VALUE : render(task)));
  return h("tr", cells);
}

function renderHeading(column, sorting, setSorting) {
  const isSorted = column.key === sorting.key;
  const onclick = () => setSorting({ key: column.key, direction: isSorted ? -sorting.direction : column.direction });
  const [ariaSort, arrow] = sorting.direction > 0 ? ["ascending", " ↑"] : ["descending", " ↓"];
  const marker = isSorted && h("span", { ariaHidden: "true" }, arrow);
  const button = h("button.small", { id: `sort-${column.key}`, onclick }, column.title, marker);
  return h("th", { scope: "col" }, isSorted && { ariaSort }, button);
}

function renderTable({ tasks, error, sorting, rowCount }, updateState) {
  if (error) return h("p.bad", error);
  if (!tasks?.length) return h("p.muted", tasks ? "No task is ranked." : "Loading…");
  const headings = COLUMNS.map((column) => renderHeading(column, sorting, (value) => updateState({ sorting: value })));
  const rows = sortTasks(tasks, sorting).slice(0, rowCount).map(renderRow);
  const showMore = () => updateState({ rowCount: rowCount + PAGE_LENGTH });
  return [
    h("p.muted", `${formatCount(tasks.length, "task")}. ${CAPTION}`),
    h("", { style: { overflowX: "auto" } }, h("table", h("thead", h("tr", headings)), h("tbody", rows))),
    tasks.length > rowCount && h("button.small", { id: "show-more", onclick: showMore }, "Show more"),
  ];
}

export function createRankingTable(projectPath) {
  const state = { tasks: null, error: null, sorting: { key: "position", direction: 1 }, rowCount: PAGE_LENGTH };
  const view = createView("", () => state, () => renderTable(state, updateState));
  const details = h("details", { id: "ranking", style: { marginTop: "16px" } }, h("summary", "All ranked tasks"), view);
  let requestCount = 0;

  function updateState(changes) {
    Object.assign(state, changes);
    view.update();
  }

  async function loadTasks() {
    if (!details.open) return;
    const requestId = ++requestCount;
    const changes = await fetchJson(`${projectPath}/queue`).then(
      (tasks) => ({ tasks, error: null }),
      ({ message }) => ({ error: message }),
    );
    if (requestId === requestCount) updateState(changes);
  }

  // This view has no content. It reloads the table when a cycle has ended or the head of the queue has changed.
  const selectRevision = ({ status, next }) => [status.cycles, next];
  details.append(createView("", selectRevision, () => void loadTasks()));
  details.ontoggle = loadTasks;
  return details;
}
