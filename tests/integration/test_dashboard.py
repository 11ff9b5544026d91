"""The dashboard in a real browser with a real Label Studio, and the calls behind it."""

import json

import httpx
import pytest
from playwright.sync_api import expect
from typer.testing import CliRunner

from boxloop import cli
from boxloop.cli.demo.samples import SHAPES, generate_sample_image
from boxloop.storage.job_state import BackgroundJob, JobStateStore
from boxloop_model.data.images import compute_content_hash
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
from support.label_studio import PASSWORD, LabelStudioProject
from support.processes import invoke_boxloop


@pytest.fixture
def page(page, backend):
    violations = record_violations(page, backend.url)
    block_costly_requests(page)
    yield page
    assert violations == []


def create_project(client, backend, seeds, labeled_count=0):
    project = LabelStudioProject(client)
    project.add_shapes(seeds)
    for task_id in project.task_ids[:labeled_count]:
        project.annotate_shapes(task_id, lead_time=20)
    backend.connect(project)
    return project


def test_a_new_project_appears_after_sign_in_and_train_now_says_that_it_has_no_labels(page, client, backend):
    page.goto(backend.url)
    page.get_by_label("Password").fill(PASSWORD)
    page.keyboard.press("Enter")
    expect(page.get_by_text("No project yet")).to_be_visible()
    project = create_project(client, backend, range(2))
    backend.run_until_idle(project)
    expect(page.locator("h1")).to_have_text("Waiting for labels")
    expect(page.get_by_text("Too early to tell")).to_be_visible()
    notice = page.locator("#training-notice")
    for _ in range(2):
        page.get_by_role("button", name="Train now").click()
        expect(notice).to_have_text("Train now is in progress.")
        status = backend.run_until_idle(project)
        poll_now(page)
        expect(notice).to_contain_text("Train now finished")
        expect(notice).to_contain_text(status.note)
    assert "there are 0" in status.note


def test_train_now_while_paused_shows_each_stage_and_then_its_outcome(page, client, backend, monkeypatch):
    backend.reuses_first_models = False
    project = create_project(client, backend, range(5), labeled_count=2)
    project_directory = backend.get_directory(project)
    project_directory.update_settings(paused=True)
    assert backend.run_until_idle(project).model_version is None
    open_dashboard(page, backend)
    expect_heading(page, "Paused")
    notice = page.locator("#training-notice")
    page.get_by_role("button", name="Train now").click()
    expect(page.locator("h1")).to_have_text("Waiting for the next cycle")
    report_progress = JobStateStore.report_progress
    shown_stages = []

    def report_and_check_page(job_state, stage, done, total):
        report_progress(job_state, stage, done, total)
        if stage in ("training", "ranking", "publishing") and stage not in shown_stages[-1:]:
            expect_heading(page, stage.capitalize())
            expect(page.get_by_role("progressbar")).to_have_attribute("max", str(total))
            expect(notice).to_have_text("Train now is in progress.")
            shown_stages.append(stage)

    monkeypatch.setattr(JobStateStore, "report_progress", report_and_check_page)
    status = backend.run_until_idle(project)
    assert status.last_error is None
    assert shown_stages[-3:] == ["training", "ranking", "publishing"]
    assert (status.paused, status.labels_used, status.ranked) == (True, 2, 3)
    expect_heading(page, "Paused")
    expect(notice).to_contain_text("Train now finished")
    expect(notice).to_contain_text(status.note)


def test_train_now_says_that_a_version_is_pinned(page, client, backend):
    project = create_project(client, backend, range(3), labeled_count=2)
    backend.run_until_idle(project)
    open_dashboard(page, backend)
    expect_heading(page, "Up to date")
    page.get_by_role("button", name="Roll back").click()
    page.get_by_role("button", name="Train now").click()
    expect(page.locator("#training-notice")).to_have_text("Train now is in progress.")
    backend.run_until_idle(project)
    expect_heading(page, "Pinned to version 1")
    expect(page.locator("#training-notice")).to_contain_text("nothing trains until")


def test_the_slider_filters_previews_and_corrections_are_counted(page, client, backend, get_cached_trainer):
    backend.services.models.registry = get_cached_trainer(effort=0.15)
    project = create_project(client, backend, range(8), labeled_count=5)
    status = backend.run_until_idle(project)
    page.unroute("**/preview")
    open_dashboard(page, backend)
    expect_tasks(page, [task.task_id for task in status.next_tasks])
    slider = page.get_by_label("Threshold")
    slider.press("Home")
    expect(page.locator(".tile").last.locator(".box").first).to_be_visible()
    box_count = page.locator(".box").count()
    slider.press("End")
    expect(page.locator(".box")).not_to_have_count(box_count)

    backend.get_directory(project).update_settings(paused=True)  # the correction needs no further training
    task = project.fetch_next_task()
    (prediction,) = task["predictions"]
    project.submit_annotation(task["id"], prediction["result"][1:], parent_prediction=prediction["id"], lead_time=4)
    backend.run_until_idle(project)
    poll_now(page)
    for name, value in {"Accepted": len(prediction["result"]) - 1, "Deleted": 1, "Time per task": "4.0 s"}.items():
        expect(page.locator(".lines li", has_text=name).locator("b")).to_have_text(str(value))


def test_a_picked_box_puts_tasks_with_its_class_first(page, client, backend):
    project = create_project(client, backend, [16, *range(8)])
    project.annotate_shapes(next(task_id for task_id, seed in project.seeds_by_task.items() if seed == 16))
    backend.run_until_idle(project)
    open_dashboard(page, backend, "find", project.id)
    page.get_by_role("button", name="triangle").click()
    expect(page.get_by_text("The results for these examples are not ready yet.")).to_be_visible()
    first_id = next(task.task_id for task in backend.run_until_idle(project).next_tasks if not task.control)
    assert SHAPES.index("triangle") in project.get_true_boxes(first_id).classes
    poll_now(page)
    expect(page.locator(".task-list .tile a").first).to_have_text(f"Task {first_id}")
    page.get_by_role("link", name="Overview").click()
    expect(page.locator("h1")).to_have_text("Waiting for labels")
    expect(page.get_by_text("Resembles your examples").first).to_be_visible()


@pytest.fixture
def mislabeled_project(client, backend):
    """A paused project of 10 labeled tasks. Each of its two `incomplete_annotations` lacks one box."""
    project = create_project(client, backend, range(10))
    backend.get_directory(project).update_settings(paused=True)
    project.incomplete_annotations = {}
    for task_id, seed in project.seeds_by_task.items():
        if seed in (1, 8):
            project.incomplete_annotations[task_id] = project.submit_annotation(
                task_id, project.get_true_regions(task_id)[1:]
            )
        else:
            project.annotate_shapes(task_id)
    backend.run_until_idle(project)
    return project


@pytest.fixture
def perfect_audit_predictions(monkeypatch):
    """Predict the true boxes: models that are trained on ten images are too weak to find a given mistake."""
    boxes_by_key = {
        compute_content_hash(create_shapes_png(seed)): generate_sample_image(seed)[1].scale_scores(0.9)
        for seed in range(10)
    }

    def predict_out_of_fold(_detector, _labels, examples, _progress):
        return [boxes_by_key[example.image.key] for example in examples]

    monkeypatch.setattr("boxloop.pipeline.audit.predict_out_of_fold", predict_out_of_fold)


def run_audit_from_page(page, backend, project):
    open_dashboard(page, backend, "audit", project.id)
    page.get_by_role("button", name="Run an audit").click()
    expect(page.get_by_role("button", name="Run an audit")).to_be_disabled()
    backend.run_until_idle(project)
    backend.run_background_jobs()
    poll_now(page)


def test_an_audit_with_real_training_runs_from_the_page(page, backend, mislabeled_project):
    run_audit_from_page(page, backend, mislabeled_project)
    expect(page.get_by_text("10 tasks checked")).to_be_visible()
    expect(page.get_by_role("button", name="Run an audit")).to_be_enabled()


@pytest.mark.usefixtures("perfect_audit_predictions")
def test_an_audit_lists_a_missing_box_until_its_task_is_corrected(page, client, backend, mislabeled_project):
    project = mislabeled_project
    corrected_id, resaved_id = project.incomplete_annotations
    run_audit_from_page(page, backend, project)
    expect(page.locator(".tile .tag")).to_have_text(["Missing box"] * 2)
    assert set(page.locator(".tile a").all_inner_texts()) == {f"Task {corrected_id}", f"Task {resaved_id}"}
    check_audit_command(backend, project)
    results = {
        corrected_id: project.get_true_regions(corrected_id),
        resaved_id: [region | {"id": f"new-{region['id']}"} for region in project.get_true_regions(resaved_id)[:0:-1]],
    }
    for task_id, annotation in project.incomplete_annotations.items():
        client.call("PATCH", f"/api/annotations/{annotation['id']}/", json={"result": results[task_id]})
    backend.run_until_idle(project)
    expect_tasks(page, [resaved_id])
    expect(page.get_by_text("1 listed task corrected or deleted since.")).to_be_visible()


def check_audit_command(backend, mislabeled_project):
    """It prints the documented keys, and clears a stored error."""
    job_state = backend.data.get_project(mislabeled_project.id).get_background_state(BackgroundJob.AUDIT)
    job_state.finish("The weights cannot be loaded.", 1)
    result = CliRunner().invoke(cli.app, ["audit", str(mislabeled_project.id), "--json"], catch_exceptions=False)
    issues = json.loads(result.stdout)
    assert {issue["task_id"] for issue in issues} == set(mislabeled_project.incomplete_annotations)
    for issue in issues:
        assert set(issue) == {"task_id", "item", "kind", "suspicion", "text", "labeled", "suggested", "url"}
        assert (issue["kind"], issue["labeled"], set(issue["suggested"])) == ("missing", None, {"label", "xyxy_share"})
    assert not job_state.read_state().failing


def test_the_api_requires_the_login_a_json_body_and_valid_settings(client, backend):
    project = create_project(client, backend, range(2))
    backend.run_until_idle(project)
    path_values = {"project_id": project.id, "task_id": project.task_ids[0], "image_index": 0, "content_hash": "0" * 32}
    url_map = backend.http_server.app.url_map
    api_rules = [rule for rule in url_map.iter_rules() if rule.endpoint.startswith("api.")]
    assert len(api_rules) > 8
    for rule in api_rules:
        url = backend.url + url_map.bind("").build(rule.endpoint, path_values)
        method = "POST" if "POST" in rule.methods else "GET"
        assert httpx.request(method, url, json={}).status_code == 401
        if method == "POST":  # all that a form on another site can send, should the browser add a stored login
            assert httpx.post(url, data={"a": "b"}, auth=LOGIN).status_code == 415
    settings_url = f"{backend.url}/api/projects/{project.id}/settings"
    for change in ({"strategy": "os:system"}, {"detector": "someone/model"}, {"threshold": 2}, {"encoder": "a/b"}):
        assert httpx.post(settings_url, json=change, auth=LOGIN).status_code == 400


def test_a_conflict_is_listed_with_each_pair_until_it_is_dismissed_or_resolved(page, client, backend):
    project = create_project(client, backend, [1, 8])
    backend.get_directory(project).update_settings(paused=True)
    conflict_id, agreed_id = sorted(project.task_ids, key=lambda task_id: -len(project.get_true_boxes(task_id)))
    emails = [f"{name}-{project.id}@example.com" for name in ("ann", "bob", "cy")]
    user_ids = [client.call("POST", "/api/users/", json={"email": each, "username": each})["id"] for each in emails]
    regions = project.get_true_regions(conflict_id)
    elsewhere = [region | {"value": region["value"] | {"x": 0, "y": 0, "width": 1}} for region in regions]
    project.submit_annotation(conflict_id, regions, completed_by=user_ids[2])  # replaced by this user's newer one
    for user_id, result in zip(user_ids, [regions, regions[:1] + elsewhere * 2, []], strict=True):
        annotation = project.submit_annotation(conflict_id, result, completed_by=user_id)
    for user_id in user_ids[:2]:
        project.annotate_shapes(agreed_id, completed_by=user_id)
    backend.run_until_idle(project)
    f1 = 2 / (3 * len(regions) + 1)

    def run_review(*options):
        return invoke_boxloop("review", project.id, *options)

    report = json.loads(run_review("--json"))
    [entry] = report["entries"]
    assert (entry["kind"], entry["url"]) == ("conflict", f"{client.url}/projects/{project.id}/data?task={conflict_id}")
    pairs = [(pair["annotators"], pair["agreement"]) for pair in report["conflicts"][0]["pairs"]]
    assert pairs == [(emails[:2], round(f1, 3)), (emails[::2], 0), (emails[1:], 0)]
    best_pair = report["agreement"]["pairs"][-1]
    assert best_pair["agreement"] == pytest.approx((1 + f1) / 2, abs=0.001)
    assert (best_pair["annotators"], best_pair["task_count"], best_pair["disagreement_count"]) == (emails[:2], 2, 1)
    assert f"{emails[0]} and {emails[1]}: {f1:.0%}\n" in run_review()

    open_dashboard(page, backend, "audit", project.id)
    expect(page.locator(".tile .pairs b")).to_have_text([f"{100 * f1:.0f} %", "0 %", "0 %"])
    expect(page.locator(".tile .box")).to_have_count(3 * len(regions) + 1)
    page.get_by_text("Compare each pair over the project").click()
    expect(page.locator("table.pairs tbody tr").last).to_contain_text(f"{emails[0]} and {emails[1]}")
    page.get_by_role("button", name=f"Dismiss task {conflict_id}").click()
    expect_tasks(page, [])
    assert f"Dismissed tasks: {conflict_id}." in run_review()
    run_review("--restore", conflict_id)
    expect_tasks(page, [conflict_id])
    client.call("PATCH", f"/api/annotations/{annotation['id']}/", json={"result": regions})
    assert run_review().startswith("Nothing to review.")
    backend.run_until_idle(project)
    expect_tasks(page, [])
