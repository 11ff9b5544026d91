"""The dashboard in a real browser, on the data directory of release 0.2.2: no Label Studio and no training.

Project 1 has 23 labeled tasks, 1 skipped and 4 unlabeled, version 2 pinned over version 3, a search and an audit.
"""

import json
import math
import shutil
import socket
import sqlite3
import time
from contextlib import closing
from pathlib import Path

import httpx
import pytest
from filelock import FileLock
from playwright.sync_api import expect
from typer.testing import CliRunner

from boxloop import cli
from boxloop.cli.export_predictions import select_confident_tasks
from boxloop.cli.formatting import format_status
from boxloop.label_studio.corrections import CorrectionCounts
from boxloop.label_studio.queue_scores import QueuePrediction
from boxloop.pipeline import audit
from boxloop.pipeline.snapshot import open_snapshot
from boxloop.services.status import read_status
from boxloop.storage.class_history import ClassHistory
from boxloop.storage.compact_store import CompactPlan, CompactRecord, CompactStore, CompactSummary, ModelMeasurements
from boxloop.storage.database import open_database
from boxloop.storage.database.tasks import SyncedTask
from boxloop.storage.job_state import BackgroundJob, Trigger
from boxloop_model.data.boxes import Boxes
from boxloop_model.errors import ImageError, ImageUnavailableError
from boxloop_model.strategies import BUILT_IN_STRATEGIES
from boxloop_model.strategies.interface import Reason
from boxloop_model.strategies.ranking import Explanation
from boxloop_model.utils.progress import ignore_progress
from support.browser import CHROMIUM, open_browser_page
from support.dashboard import (
    LOGIN,
    block_costly_requests,
    expect_heading,
    expect_tasks,
    open_dashboard,
    poll_now,
    record_violations,
)
from support.images import create_shapes_png

RELEASE_DIRECTORY = Path(__file__).parents[1] / "fixtures" / "release-0.2.2"
SIMILARITIES = json.loads((RELEASE_DIRECTORY / "expected.json").read_text())["similarities"]
QUEUE_IDS = [28, 27, 26, 25]
AUDITED_TASK_ID = 13
MARKUP = "<img src=x onerror=alert(1)>"


@pytest.fixture
def label_studio_url(model_dir, monkeypatch):
    """Replace the real Label Studio by a port that refuses connections, and return its URL."""
    shutil.copytree(RELEASE_DIRECTORY / "data", model_dir, dirs_exist_ok=True)
    with socket.socket() as reserved:
        reserved.bind(("127.0.0.1", 0))
        url = f"http://127.0.0.1:{reserved.getsockname()[1]}"
        monkeypatch.setenv("LABEL_STUDIO_URL", url)
        monkeypatch.setenv("LABEL_STUDIO_API_KEY", "unused")
        yield url


@pytest.fixture
def client(label_studio_url):
    """Override the fixture through which `backend` would start a real Label Studio."""


@pytest.fixture(scope="module")
def browser():
    if not CHROMIUM:
        pytest.skip("chromium is not installed")
    with open_browser_page() as page:
        yield page.context.browser


@pytest.fixture
def page(browser, backend):
    with browser.new_page(viewport={"width": 1400, "height": 900}) as page:
        violations = record_violations(page, backend.url)
        block_costly_requests(page)
        yield page
    assert violations == []


@pytest.fixture
def project_directory(backend):
    return backend.data.get_project(1)


def update_tasks(project_directory, task_ids, **fields):
    """Store tasks as a sync does, with other values for `fields`."""
    with open_database(project_directory.database_path) as database:
        for task_id in task_ids:
            task = database.tasks.get(task_id)
            synced_task = SyncedTask(task.id, task.sources, task.results, False, task.queue_prediction)
            database.tasks.upsert([synced_task._replace(**fields)])


def use_newest_version(project_directory):
    project_directory.versions.pin(3)
    project_directory.versions.unpin()
    project_directory.job_state.update(status_message="There is nothing new to train on.")


def get_version_row(page, number):
    return page.locator("tbody tr").filter(has=page.get_by_role("rowheader", name=str(number), exact=True))


def test_task_counts_add_up_and_ap_is_explained(page, backend, label_studio_url):
    open_dashboard(page, backend)
    expect(page.locator(".figure").first.locator("p")).to_have_text(["23of 28", "4 unlabeled, 1 skipped."])
    expect(page.get_by_text("AP is COCO average precision, from 0 to 100")).to_be_visible()
    expect_tasks(page, QUEUE_IDS)
    expect(page.get_by_role("link", name="Task 28")).to_have_attribute(
        "href", f"{label_studio_url}/projects/1/data?task=28"
    )


def test_every_built_in_strategy_is_explained_and_a_plugin_gets_a_generic_line(page, backend, project_directory):
    open_dashboard(page, backend)
    explanation = page.locator(".strategy-help > p")
    page.get_by_label("Strategy").select_option("uncertainty")
    expect(explanation).to_contain_text("confidence is nearest to 0.4")
    page.get_by_text("Compare all strategies").click()
    expect(page.locator("dt")).to_have_text(list(BUILT_IN_STRATEGIES))
    expect(page.locator("dd", has_text="plugin")).to_have_count(0)
    project_directory.update_settings(strategy="boxloop_model.strategies.entropy:Entropy")
    poll_now(page)
    expect(explanation).to_contain_text("this plugin ranks highest")


def test_up_to_date_is_shown_only_while_idle_with_every_label_trained_on(page, backend, project_directory):
    use_newest_version(project_directory)
    job_state = project_directory.job_state
    open_dashboard(page, backend)
    expect_heading(page, "Up to date")
    job_state.add_trigger(Trigger.RESUME)
    expect_heading(page, "Waiting for the next cycle")
    with FileLock(job_state.lock_path):
        job_state.take_triggers()
        job_state.report_progress("reading tasks", 0, 0)
        expect_heading(page, "Reading tasks")
    expect_heading(page, "Stopped while reading tasks")
    job_state.finish(None, 1)
    update_tasks(project_directory, [25], results=[])
    expect_heading(page, "Version 3 stays in use")


def test_resume_is_not_up_to_date_before_the_next_cycle(page, backend, project_directory):
    use_newest_version(project_directory)
    project_directory.update_settings(paused=True)
    project_directory.job_state.take_triggers()
    project_directory.job_state.update(status_message="Paused: the model and the order stay.")
    open_dashboard(page, backend)
    expect_heading(page, "Paused")
    page.get_by_role("button", name="Resume").click()
    expect(page.locator("h1")).to_have_text("Waiting for the next cycle")
    expect(page.locator(".page-header")).not_to_contain_text("Paused")


def test_only_older_versions_say_roll_back(page, backend):
    open_dashboard(page, backend)
    expect_heading(page, "Pinned to version 2")
    expect(page.locator("tbody button")).to_have_text(["Use this version", "Unpin"])
    page.get_by_role("button", name="Use this version").click()
    expect(page.locator("tbody button")).to_have_text(["Unpin", "Roll back"])
    page.get_by_role("button", name="Roll back").click()
    expect(get_version_row(page, 2)).to_contain_text("Pinned")


def test_unpinning_while_paused_says_which_version_stays_in_use_and_why(page, backend, project_directory):
    open_dashboard(page, backend)
    page.get_by_role("button", name="Pause").click()
    page.get_by_role("button", name="Unpin").click()
    expect(page.locator(".versions .notice")).to_contain_text(
        "Version 2 stays in use, although version 3 is newer. The project is paused"
    )
    expect(get_version_row(page, 2)).to_contain_text("In use")
    project_directory.job_state.take_triggers()
    expect_heading(page, "Paused")
    expect(page.locator(".page-header")).to_contain_text("Version 2 stays in use")


@pytest.mark.parametrize(
    ("setting", "stored", "chosen"), [("Strategy", "blend", "cald"), ("Detector", "auto", "quick")]
)
def test_a_failed_change_leaves_the_menu(page, backend, setting, stored, chosen):
    open_dashboard(page, backend)
    page.route("**/settings", lambda route: route.fulfill(status=502, body="<h1>Bad Gateway</h1>"))
    page.get_by_role("combobox", name=setting).select_option(chosen)
    expect(page.get_by_role("alert")).to_have_text("The request failed with HTTP status 502.")
    expect(page.get_by_role("combobox", name=setting)).to_have_value(stored)


def test_an_unsaved_threshold_survives_other_changes_and_can_then_be_saved(page, backend, project_directory):
    open_dashboard(page, backend)
    slider = page.get_by_label("Threshold")
    slider.press("End")
    page.get_by_label("Strategy").select_option("confidence")
    expect(page.locator(".strategy-help > p")).to_contain_text("quickest to verify")
    project_directory.update_settings(detector="quick")
    poll_now(page)
    expect(page.get_by_role("combobox", name="Detector")).to_have_value("quick")
    expect(slider).to_have_value("0.95")
    slider.press("Tab")
    page.keyboard.press("Enter")
    expect(page.get_by_role("button", name="Save")).to_be_hidden()
    (status,) = read_status(backend.data, 1).projects
    assert (status.threshold, status.strategy) == (0.95, "confidence")
    page.get_by_role("button", name="Reset").click()
    expect(page.locator("output")).to_have_text("0.02")  # BOXLOOP_THRESHOLD, which the page cannot reset
    expect(page.get_by_role("button", name="Reset")).to_be_hidden()
    backend.update_settings(threshold=None)
    poll_now(page)
    expect(page.get_by_text("learned per class")).to_be_visible()


def test_results_of_an_earlier_search_are_not_shown_as_current(page, backend, project_directory):
    open_dashboard(page, backend, "find", 1)
    expect_tasks(page, SIMILARITIES)
    page.get_by_role("button", name="triangle").first.click()
    expect(page.get_by_text("The results for these examples are not ready yet.")).to_be_visible()
    expect_tasks(page, [])
    project_directory.update_settings(paused=True)
    poll_now(page)
    expect(page.get_by_text("The project is paused. Resume it to search.")).to_be_visible()
    page.get_by_role("link", name="Overview").click()
    expect(page.locator(".tile > p")).to_have_text(["From an earlier search"] * len(QUEUE_IDS))


def test_the_table_of_ranked_tasks_sorts_and_shows_reasons_as_text(page, backend, project_directory):
    with open_database(project_directory.database_path) as database:
        scores = {28: 9.0, 27: 10.0, 26: None, 25: -1.0}
        database.rankings.set_explanations({i: Explanation(Reason(MARKUP), "gain", s) for i, s in scores.items()})
    open_dashboard(page, backend)
    page.get_by_text("All ranked tasks").click()
    table = page.locator("#ranking")
    expect(table.locator("tbody a")).to_have_text([f"Task {task_id}" for task_id in QUEUE_IDS])
    expect(table.locator("td:last-child")).to_have_text([MARKUP] * 4)
    for direction, task_ids in {"descending": [27, 28, 25, 26], "ascending": [25, 28, 27, 26]}.items():
        table.get_by_role("button", name="Score").click()
        expect(table.locator("tbody a")).to_have_text([f"Task {task_id}" for task_id in task_ids])
        expect(table.locator("th[aria-sort]")).to_have_attribute("aria-sort", direction)
    update_tasks(project_directory, [28], is_skipped=True)
    poll_now(page)
    expect(table.locator("tbody a")).to_have_text(["Task 25", "Task 27", "Task 26"])


def test_the_scan_and_the_compact_model_are_shown(page, backend, project_directory):
    backend.update_settings(shortlist=2)
    teacher = project_directory.versions.get_current()
    plan = CompactPlan(
        teacher=teacher, config_hash="", task_ids=[], annotation_hash="", box_count=0, unlabeled_task_ids=[]
    )
    summary = CompactSummary(
        teacher_version=2,
        trained_at=teacher.created_at,
        labels_used=23,
        unlabeled_images=4,
        student=ModelMeasurements(score=None, megabytes=8.3, latency_ms=61.2),
        teacher=ModelMeasurements(score=teacher.score, megabytes=260, latency_ms=1900),
    )
    CompactStore(project_directory).finish_plan(CompactRecord(plan=plan, summary=summary))
    project_directory.get_background_state(BackgroundJob.COMPACT).finish("The disk is full.", 1)
    open_dashboard(page, backend)
    expect(page.get_by_text("Scanned for the best candidates: 0 of 4 unlabeled tasks.")).to_be_visible()
    expect(page.locator("#compact td:not(:nth-child(2))")).to_have_text(["8.3 MB", "61 ms", "260 MB", "1,900 ms"])
    expect(page.get_by_text("The compact model's last training failed. The disk is full.")).to_be_visible()


def test_a_box_is_picked_once_and_picking_ends_at_twelve(page, backend, project_directory):
    open_dashboard(page, backend, "find", 1)
    boxes = page.locator("button.pick")
    expect(boxes.first).to_be_enabled()
    # In one task of the event backend, so that no response arrives between the clicks.
    boxes.evaluate_all("buttons => [0, 0, 1, 2, 3, 4, 5, 6, 7, 8, 9, 10].forEach(index => buttons[index].click())")
    expect(page.get_by_text("12 of 12 examples. Remove one to add another.")).to_be_visible()
    queries = project_directory.read_settings().similarity_queries
    assert len({query.model_dump_json() for query in queries}) == 12
    expect(page.get_by_role("alert")).to_be_hidden()
    expect(page.locator("button.pick:enabled, #files:enabled")).to_have_count(0)
    page.get_by_role("button", name="Remove").last.click()
    expect(boxes.nth(10)).to_be_enabled()
    expect(boxes.first).to_be_disabled()


def test_a_thirteenth_example_is_refused_with_the_limit(backend):
    references = [{"task_id": task_id} for task_id in range(1, 14)]
    response = httpx.post(f"{backend.url}/api/projects/1/examples", json={"references": references}, auth=LOGIN)
    assert response.json() == {"error": "A search takes at most 12 examples, not 13. Remove some first."}


def test_an_upload_is_added_once_and_deleted_with_its_example(page, backend, project_directory):
    open_dashboard(page, backend, "find", 1)
    for content in (b"no image", create_shapes_png(0), create_shapes_png(0)):
        page.set_input_files("#files", {"name": "a.png", "mimeType": "image/png", "buffer": content})
        expect(page.locator("#files")).to_have_value("")
        if content == b"no image":
            expect(page.get_by_role("alert")).to_contain_text("not an image")
    expect(page.get_by_role("button", name="Remove")).to_have_count(2)
    page.get_by_role("button", name="Remove").last.click()
    expect(page.get_by_role("button", name="Remove")).to_have_count(1)
    assert list(project_directory.uploads_directory.iterdir()) == []


@pytest.mark.parametrize("change", ["corrected", "annotation deleted", "task deleted"])
def test_a_changed_task_leaves_an_audit_of_release_0_2_2(page, backend, project_directory, change):
    open_dashboard(page, backend, "audit", 1)
    expect_tasks(page, [AUDITED_TASK_ID])
    if change == "task deleted":
        with open_database(project_directory.database_path) as database:
            database.tasks.delete([AUDITED_TASK_ID])
    elif change == "corrected":
        update_tasks(project_directory, [AUDITED_TASK_ID], results=[], annotated_at=time.time() + 10**9)
    else:
        update_tasks(project_directory, [AUDITED_TASK_ID], results=None)
    expect_tasks(page, [])
    expect(page.get_by_text("1 listed task corrected or deleted since.")).to_be_visible()


def test_a_dismissal_hides_its_entry_until_it_is_restored_or_the_annotation_changes(page, backend, project_directory):
    update_tasks(project_directory, [3], is_conflict=True)
    open_dashboard(page, backend, "audit", 1)
    expect_tasks(page, [3, AUDITED_TASK_ID])
    expect(page.locator(".tile").first).to_contain_text("Label Studio does not answer")
    for command in ("--dismiss 3 --dismiss 4", "--restore 3"):
        result = CliRunner().invoke(cli.app, ["review", "1", *command.split()])
        assert str(result.exception).startswith(f"Task {command[-1]} ")
    assert not project_directory.dismissals_path.exists()

    command = f"review 1 --json --dismiss 3 --dismiss {AUDITED_TASK_ID}"
    result = CliRunner().invoke(cli.app, command.split(), catch_exceptions=False)
    assert "those of the last cycle" in result.stderr
    assert [entry["task_id"] for entry in json.loads(result.stdout)["dismissed"]] == [3, AUDITED_TASK_ID]
    expect_tasks(page, [])
    page.get_by_role("button", name="Dismissed (2)").click()
    page.get_by_role("button", name=f"Restore task {AUDITED_TASK_ID}").click()
    expect_tasks(page, [3])
    update_tasks(project_directory, [3], is_conflict=True, results=[])
    expect_tasks(page, [])
    page.get_by_role("button", name="Conflicts (1)").click()
    expect_tasks(page, [3])


def test_old_tasks_that_show_a_new_class_are_listed_until_saved_again(page, backend, project_directory, monkeypatch):
    """The model in use searches. The audit's own models, which take long to train, detect nothing here."""
    monkeypatch.setattr(audit, "predict_out_of_fold", lambda _, labels, examples, __: [Boxes.empty(3)] * len(examples))
    monkeypatch.setattr(audit, "collect_second_opinions", lambda *_: [])
    use_newest_version(project_directory)
    backend.update_settings(threshold=None)
    ClassHistory(added_at={"circle": 0, "square": 0, "triangle": 200}).write(project_directory.class_history_path)
    update_tasks(project_directory, range(11, 24), annotated_at=300)
    expected_ids = set()
    for task_id in range(1, 11):  # the validation set, on which the model was not trained
        with open_database(project_directory.database_path) as database:
            results = database.tasks.get(task_id).results
        old_results = [result for result in results if result["value"]["rectanglelabels"] != ["triangle"]]
        update_tasks(project_directory, [task_id], results=old_results, annotated_at=100)
        if old_results != results:
            expected_ids.add(task_id)
    open_dashboard(page, backend, "audit", 1)
    expect(page.locator(".notice")).to_contain_text("Added classes: triangle.")

    with open_snapshot(backend.services, 1, ignore_progress, sync_first=False) as snapshot:
        report = audit.audit_project(snapshot.context, snapshot.images, backend.services.models)
    listed_ids = [issue.task_id for issue in report.new_class_issues]
    assert set(listed_ids) == expected_ids
    assert 1 < len(expected_ids) < 10
    assert not report.issues
    expect_tasks(page, listed_ids)
    expect(page.locator(".tile > p").first).to_have_text("May show triangle, which was added after this annotation")
    expect(page.locator(".notice")).to_have_count(0)
    update_tasks(project_directory, listed_ids[:1], annotated_at=400)
    expect_tasks(page, listed_ids[1:])


def test_the_estimate_uses_unseen_tasks_and_agrees_with_the_export(page, backend, project_directory, monkeypatch):
    use_newest_version(project_directory)
    backend.update_settings(threshold=None)
    monkeypatch.delenv("BOXLOOP_THRESHOLD")
    monkeypatch.setattr("boxloop_model.detectors.auto.AutoTrainer", lambda *_: backend.services.models.registry)
    update_tasks(project_directory, [1], results=[])  # so that its boxes are wrong
    open_dashboard(page, backend)
    card = page.locator(".estimate")
    card.get_by_role("button", name="Estimate").click()
    expect(card).to_contain_text("Version 3, on 10 random samples")
    card.get_by_label("Minimum confidence").press("Home")
    [rates] = run_estimate("--confidence", "0")["rates"]
    assert rates["selected"] == {"count": 10, "fraction": 1, "low": pytest.approx(0.025**0.1, abs=1e-4), "high": 1}
    assert 0 < rates["right"]["count"] < 10
    expect(card.locator(".value")).to_contain_text(f"{10 * rates['right']['count']} %added and wholly right")

    estimate = run_estimate()
    assert estimate["sample_task_ids"] == project_directory.versions.get(3).validation_task_ids
    rates = next(each for each in estimate["rates"] if each["selected"]["count"] < 10)
    update_tasks(project_directory, QUEUE_IDS, is_skipped=True)
    update_tasks(project_directory, estimate["sample_task_ids"], results=None)
    model = backend.services.models.load_current(project_directory.versions).model
    with open_snapshot(backend.services, 1, ignore_progress, sync_first=False) as snapshot:
        exported_ids = {task.task_id for task in select_confident_tasks(snapshot, model, rates["min_confidence"]).tasks}
    assert 0 < len(exported_ids) == rates["selected"]["count"]

    project_directory.versions.pin(2)
    card.get_by_role("button", name="Estimate again").click()
    expect(card.locator(".notice")).to_contain_text("that version 2 was not trained on, but found 0.")
    expect(card).to_contain_text("The model or its threshold has changed since.")


def run_estimate(*options):
    return json.loads(CliRunner().invoke(cli.app, ["estimate", "1", "--json", *options], catch_exceptions=False).stdout)


def test_ordered_tasks_are_compared_with_random_ones_once_there_are_enough(page, backend, project_directory):
    first_model_time = project_directory.versions.read_history()[0].created_at.timestamp()

    def serve_tasks(task_ids, start_time, is_queued=True):
        """Store tasks of four boxes. An ordered task had two missed, and every fifth random sample one moved."""
        with open_database(project_directory.database_path) as database:
            sources = database.tasks.get(1).sources
            database.tasks.upsert(SyncedTask(task_id, sources, None, False, None) for task_id in task_ids)
            for task_id in task_ids[9::10]:
                database.queue.set_prediction(task_id, QueuePrediction(task_id, 1, 0), 3, is_random_sample=True)
            labeled_tasks = []
            for task_id in task_ids:
                moved = int(task_id % 50 == 9)
                drawn = 0 if task_id % 10 == 9 else 2
                counts = CorrectionCounts(4 - drawn - moved, moved, 0, 0, drawn, 4, 4 - drawn, None)
                prediction = QueuePrediction(task_id, 1, 0) if is_queued else None
                labeled_tasks.append(SyncedTask(task_id, sources, [], False, prediction, counts, start_time + task_id))
            database.tasks.upsert(labeled_tasks)

    serve_tasks(range(100, 110), first_model_time - 1000)
    serve_tasks(range(110, 120), first_model_time, is_queued=False)
    serve_tasks(range(200, 250), first_model_time)
    open_dashboard(page, backend)
    card = page.locator(".order-comparison")
    expect(card.locator(".value")).to_have_text("Too early to tell")
    expect(card.locator("td")).to_have_text(["Ordered", "45", "2.0", "7.0", "Random", "5", "0.2", "5.2"])
    serve_tasks(range(250, 400), first_model_time)
    poll_now(page)
    expect(card.locator(".value")).to_have_text(f"More informative per action{math.log2(3) / 7 / (0.2 / 5.2):.2f} ×")


def test_an_early_audit_is_refused_at_once_and_leaves_no_error(page, backend, project_directory):
    with open_database(project_directory.database_path) as database:
        results = database.tasks.get(10).results
    update_tasks(project_directory, range(10, 24), results=[])
    open_dashboard(page, backend, "audit", 1)
    expect(page.locator(".notice")).to_contain_text("but found 9 distinct ones. Label 1 more.")
    expect(page.get_by_role("button", name="Run an audit")).to_be_disabled()
    assert httpx.post(f"{backend.url}/api/projects/1/audit", json={}, auth=LOGIN).status_code == 400
    assert read_status(backend.data, 1).projects[0].side_jobs == {}
    update_tasks(project_directory, [10], results=results)
    poll_now(page)
    expect(page.get_by_role("button", name="Run an audit")).to_be_enabled()
    expect(page.locator(".notice, .problems p")).to_have_count(0)


@pytest.mark.parametrize(
    ("error", "empty_task_ids", "is_cleared"),
    [
        ("An audit needs 10 labeled images with boxes. Label more first.", [], True),
        ("An audit needs 10 labeled images with boxes. Label more first.", range(10, 24), False),
        ("The weights cannot be loaded.", [], False),
    ],
)
def test_a_stored_audit_error_is_cleared_once_it_no_longer_holds(
    backend, project_directory, error, empty_task_ids, is_cleared
):
    update_tasks(project_directory, empty_task_ids, results=[])
    project_directory.get_background_state(BackgroundJob.AUDIT).finish(error, 1)
    with open_snapshot(backend.services, 1, ignore_progress, sync_first=False) as snapshot:
        audit.clear_outdated_audit_error(snapshot.context)
    problems = httpx.get(f"{backend.url}/api/projects/1", auth=LOGIN).json()["problems"]
    assert [problem["text"] for problem in problems] == ([] if is_cleared else [f"The last audit failed. {error}"])
    assert (error not in "".join(format_status(read_status(backend.data, 1)))) == is_cleared


def test_conflicts_image_errors_warnings_and_polling_are_shown(page, backend, project_directory, label_studio_url):
    update_tasks(project_directory, [3, 4], is_conflict=True)
    with open_database(project_directory.database_path) as database:
        database.images.set_error(database.tasks.get(5), ImageError("the host answered 404"))
        database.images.set_error(database.tasks.get(6), ImageUnavailableError("the host answered 503"))
    (project_directory.versions.get_directory(3) / "version.json").write_text("{")
    project_directory.write_record(
        project_directory.read_record().model_copy(update={"webhook_error": "Enter a valid URL."})
    )
    open_dashboard(page, backend)
    expect(page.locator(".problems .warning")).to_contain_text(
        [
            "Task 5 is excluded for a bad image: the host answered 404.",
            "Task 6 has an unavailable image, which is retried: the host answered 503.",
            "because their image cannot be read: 2.",
            "because their annotators disagree: 2.",
            "Version 3 is skipped",
        ]
    )
    conflict_links = page.locator(".problems p", has_text="disagree").get_by_role("link")
    expect(conflict_links).to_have_text(["Task 3", "Task 4"])
    expect(conflict_links.last).to_have_attribute("href", f"{label_studio_url}/projects/1/data?task=4")
    expect(page.locator(".problems .info")).to_contain_text("Enter a valid URL. boxloop polls")
    expect(page.locator(".problems .error")).to_have_count(0)


def damage_label_config(project_directory):
    project_directory.write_record(project_directory.read_record().model_copy(update={"label_config": "<View>"}))


def drop_table(project_directory):
    with closing(sqlite3.connect(project_directory.database_path)) as database:
        database.execute("DROP TABLE efforts")


@pytest.mark.parametrize(
    ("damage", "expected_text"),
    [
        ("audit.json", "audit.json is damaged"),
        ("dismissals.json", "dismissals.json is damaged"),
        ("choices.json", "choices.json is damaged"),
        ("project.json", "project.json is damaged"),
        ("tasks.sqlite3", "database was damaged"),
        (damage_label_config, "not valid XML"),
        (drop_table, "no such table: efforts"),
    ],
)
def test_a_damaged_file_is_named_on_its_project_and_hides_no_other(
    page, backend, project_directory, damage, expected_text
):
    shutil.copytree(project_directory.path, backend.data.get_project(2).path)
    if callable(damage):
        damage(project_directory)
    else:
        (project_directory.path / damage).write_text("{" * 200)
    status_codes = set()
    page.on("response", lambda response: status_codes.add(response.status))
    open_dashboard(page, backend)
    expect(page.locator(".problems p", has_text=expected_text)).to_have_count(1)
    expect(get_version_row(page, 2)).to_contain_text("Pinned")
    for tab in ("Review", "Find similar"):
        page.get_by_role("link", name=tab).click()
        expect(page.locator("h1")).to_have_text(tab)
    page.get_by_label("Project").select_option("2")
    expect(page.locator(".problems p")).to_have_count(0)
    expect_tasks(page, SIMILARITIES)
    assert max(status_codes) < 500


def test_labels_stay_text_in_the_chart_and_the_page_fits_a_dark_phone(page, backend, project_directory):
    history_path = project_directory.path / "history.json"
    history_path.write_text(history_path.read_text().replace("circle", MARKUP))
    record = project_directory.read_record()
    escaped_markup = MARKUP.replace("<", "&lt;").replace(">", "&gt;")
    project_directory.write_record(
        record.model_copy(update={"label_config": record.label_config.replace("circle", escaped_markup)})
    )
    page.unroute("**/charts.js")
    page.set_viewport_size({"width": 360, "height": 700})
    page.emulate_media(color_scheme="dark")
    open_dashboard(page, backend)
    page.get_by_label("Per class").check()
    page.get_by_text("Compare all strategies").click()
    expect(page.locator(".plot .legend").get_by_text(MARKUP)).to_be_visible()
    expect(page.locator(".task-list .legend").get_by_text(MARKUP)).to_be_visible()
    assert page.evaluate("document.documentElement.scrollWidth") == 360
    expect(page.locator("body")).to_have_css("background-color", "rgb(14, 16, 23)")
    assert LOGIN[1] not in page.url
