"""Helpers that drive the dashboard in a browser."""

from playwright.sync_api import expect

from boxloop.server.auth import create_dashboard_link
from support.label_studio import PASSWORD

expect.set_options(timeout=60_000)
LOGIN = ("boxloop", PASSWORD)


def open_dashboard(page, backend, page_name="overview", project_id=""):
    page.goto(f"{create_dashboard_link(backend.url, *LOGIN)}&page={page_name}&project={project_id}")
    expect(page.locator("h1")).to_be_visible()


def poll_now(page):
    """Make the page poll at once, as it does when the user returns to its tab."""
    page.evaluate("document.dispatchEvent(new Event('visibilitychange'))")


def expect_heading(page, text):
    poll_now(page)
    expect(page.locator("h1")).to_have_text(text)


def expect_tasks(page, task_ids):
    poll_now(page)
    expect(page.locator("ol.tiles .tile a")).to_have_text([f"Task {task_id}" for task_id in task_ids])


def block_costly_requests(page):
    """Skip Plotly and the model's previews, which take seconds of CPU time, in tests that look at neither."""
    page.route("**/charts.js", lambda route: route.abort())
    page.route("**/preview", lambda route: route.abort())


def record_violations(page, origin):
    """Return a list that collects script errors, dialogs and requests to other origins."""
    violations = []
    page.on("pageerror", lambda error: violations.append(error))
    page.on("dialog", lambda dialog: violations.append(dialog.message))
    allowed_prefixes = (origin, f"blob:{origin}", "data:")
    page.on("request", lambda request: request.url.startswith(allowed_prefixes) or violations.append(request.url))
    return violations
