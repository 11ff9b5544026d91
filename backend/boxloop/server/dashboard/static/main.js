// The entry point: login, routing by the URL fragment, and polling of the selected project's overview.

import { UnauthorizedError, fetchJson, hasLogin, signIn } from "./api.js";
import { createCard, createEmptyState, renderInlineCode, setAlert } from "./components.js";
import { h, updateViews } from "./dom.js";
import { createFindPage } from "./find.js";
import { createOverviewPage } from "./overview.js";
import { createReviewPage } from "./review.js";

const PAGES = {
  overview: { title: "Overview", create: createOverviewPage },
  audit: { title: "Review", create: createReviewPage }, // the key is in bookmarked links
  find: { title: "Find similar", create: createFindPage },
};
const POLL_INTERVAL_MS = 2000;

const page = document.getElementById("page");
const tabs = document.getElementById("tabs");
const projectMenu = document.getElementById("project");
let navigationCount = 0;

function showLoginForm(wasRejected) {
  const user = h("input", { value: "boxloop", autocomplete: "username" });
  const password = h("input", { type: "password", autocomplete: "current-password", required: true });
  const onsubmit = (event) => {
    event.preventDefault();
    signIn(user.value, password.value);
    navigate();
  };
  const hint = h("p.muted", renderInlineCode("`boxloop dashboard` prints a link that signs you in."));
  const fields = [h("label", "User", user), h("label", "Password", password), h("button.primary", "Sign in")];
  const card = createCard("Sign in", hint, wasRejected && h("p.bad", "That login is wrong."), fields);
  page.replaceChildren(h("form.login", { onsubmit }, card));
  password.focus();
}

function showNavigation(projects, project, pageName) {
  const formatHash = (id, name) => `#project=${id}&page=${name}`;
  const getTitle = ({ id, title }) => title || `Project ${id}`;
  document.title = `${getTitle(project)} · boxloop`;
  projectMenu.replaceChildren(...projects.map((entry) => h("option", { value: entry.id }, getTitle(entry))));
  projectMenu.value = project.id;
  projectMenu.hidden = false;
  projectMenu.onchange = () => {
    location.hash = formatHash(projectMenu.value, pageName);
  };
  if (!tabs.children.length) tabs.append(...Object.values(PAGES).map(({ title }) => h("a", title)));
  Object.keys(PAGES).forEach((name, index) => {
    const tab = tabs.children[index];
    tab.href = formatHash(project.id, name);
    tab.ariaCurrent = name === pageName ? "page" : null;
  });
}

/** Resolve after the poll interval, or at once when the user returns to this tab. */
function waitForNextPoll() {
  return new Promise((resolve) => {
    setTimeout(resolve, POLL_INTERVAL_MS);
    document.onvisibilitychange = resolve;
  });
}

/** Show a project's page, and poll its overview until `isActive` returns false. */
async function showProject(projectPath, createPage, isActive) {
  let latestOverview = null;
  let actionQueue = Promise.resolve();
  let startedActionCount = 0;
  let finishedActionCount = 0;
  const render = (overview) => {
    if (!isActive()) return;
    if (!latestOverview) page.replaceChildren(...createPage({ projectPath, sendAction }));
    latestOverview = overview;
    updateViews(page, overview);
  };

  /** Queue a POST request. `body` may be a function of the latest overview. Resolve to the resulting overview. */
  function sendAction(action, body = {}) {
    setAlert(null);
    actionQueue = actionQueue.then(async () => {
      startedActionCount += 1;
      const requestBody = body instanceof Function ? body(latestOverview) : body;
      await fetchJson(`${projectPath}/${action}`, requestBody).then(render, (error) => setAlert(error.message));
      finishedActionCount += 1;
      return latestOverview;
    });
    return actionQueue;
  }

  let hasPollError = false;
  while (isActive()) {
    const nextPoll = waitForNextPoll();
    const finishedBeforePoll = finishedActionCount;
    if (!document.hidden || !latestOverview) {
      try {
        const overview = await fetchJson(projectPath);
        if (hasPollError) setAlert(null);
        hasPollError = false;
        // A response that overlaps an action may be from before it, and would undo it on the page.
        if (finishedBeforePoll === startedActionCount) render(overview);
      } catch (error) {
        if (!isActive()) return;
        if (error instanceof UnauthorizedError) throw error;
        if (!latestOverview) page.replaceChildren();
        hasPollError = true;
        setAlert(error.message);
      }
    }
    await nextPoll;
  }
}

async function showRoute(isActive) {
  const parameters = new URLSearchParams(location.hash.slice(1));
  if (parameters.has("password")) {
    signIn(parameters.get("user"), parameters.get("password"));
    history.replaceState(null, "", location.pathname);
  }
  if (!hasLogin()) return showLoginForm(false);
  const projects = await fetchJson("projects");
  if (!isActive()) return;
  if (!projects.length) {
    page.replaceChildren(createEmptyState("No project yet", "Run `boxloop connect PROJECT_ID`, and it appears here."));
    await waitForNextPoll();
    if (isActive()) navigate();
    return;
  }
  const project = projects.find(({ id }) => String(id) === parameters.get("project")) ?? projects[0];
  const pageName = Object.hasOwn(PAGES, parameters.get("page")) ? parameters.get("page") : "overview";
  showNavigation(projects, project, pageName);
  await showProject(`projects/${project.id}`, PAGES[pageName].create, isActive);
}

function navigate() {
  navigationCount += 1;
  const navigationId = navigationCount;
  const isActive = () => navigationId === navigationCount; // false once another navigation has started
  setAlert(null);
  showRoute(isActive).catch((error) => {
    if (error instanceof UnauthorizedError) showLoginForm(true);
    else setAlert(error.message);
  });
}

addEventListener("hashchange", navigate);
navigate();
