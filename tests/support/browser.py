"""Chromium with access to loopback only, and steps on Label Studio's pages."""

import re
import shutil
from contextlib import contextmanager

from playwright.sync_api import sync_playwright

CHROMIUM = shutil.which("chromium") or shutil.which("google-chrome")
OFFLINE_FLAGS = ["--disable-background-networking", "--disable-component-update", "--disable-sync"]
EXTERNAL_URL_PATTERN = re.compile(r"^https?://(?!127\.0\.0\.1)")


@contextmanager
def open_browser_page():
    with sync_playwright() as playwright:
        browser = playwright.chromium.launch(executable_path=CHROMIUM, args=OFFLINE_FLAGS)
        page = browser.new_page(viewport={"width": 1400, "height": 900})
        page.route(EXTERNAL_URL_PATTERN, lambda route: route.abort())
        page.set_default_timeout(120_000)
        yield page


def log_in_to_label_studio(page, url, email, password):
    """`url` is the login page, or a page that redirects to it."""
    page.goto(url)
    page.fill("#email", email)
    page.fill("#password", password)
    page.click("button[type=submit]")
    page.wait_for_url(lambda current_url: "login" not in current_url)


def submit_in_editor(page):
    """Click Submit, and return the annotation that Label Studio saved."""

    def is_annotation_response(response):
        return response.request.method == "POST" and "/annotations" in response.url

    with page.expect_response(is_annotation_response) as response_info:
        page.get_by_test_id("bottombar-submit-button").click()
    assert response_info.value.status == 201
    return response_info.value.json()
