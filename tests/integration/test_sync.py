"""What a cycle reads from Label Studio."""

import time
from datetime import timedelta

import pytest

from boxloop.cli.demo.servers import find_free_port
from boxloop.label_studio import client as client_module
from boxloop.label_studio.client import LabelStudioClient
from boxloop.pipeline import sync
from boxloop.pipeline.dataset import load_dataset
from boxloop.pipeline.snapshot import open_snapshot
from boxloop.storage.database import open_database
from boxloop.storage.database.checkpoints import RESCAN_CURSOR, RescanCursor
from boxloop.storage.job_state import ForcedStep, JobStateStore, Trigger
from boxloop_model.utils.progress import Stage, ignore_progress
from support.label_studio import CLOCK_TICK_SECONDS, LOGIN, STAR_CONFIG, LabelStudioProject


@pytest.fixture
def unlabeled_project(client, backend, monkeypatch):
    """A connected project of four tasks, which trains only on Start Training."""
    monkeypatch.setattr(sync, "OVERLAP", timedelta(0))
    project = LabelStudioProject(client)
    project.add_shapes(range(4))
    backend.update_settings(min_labels=100, queue_length=1, sync_seconds=3600)
    backend.connect(project)
    return project


def sync_after_clock_tick(backend, project):
    """Sync so late that no later sync reads the changes so far again for their `updated_at`."""
    time.sleep(CLOCK_TICK_SECONDS)
    return backend.run_until_idle(project)


def read_dataset(backend, project):
    with open_snapshot(backend.services, project.id, ignore_progress, sync_first=False) as snapshot:
        return load_dataset(snapshot.context, snapshot.images)


def create_region(label):
    value = {"x": 10, "y": 10, "width": 20, "height": 20, "rectanglelabels": [label]}
    return {"id": "a", "from_name": "label", "to_name": "image", "type": "rectanglelabels", "value": value}


def test_a_bulk_rename_is_noticed_with_or_without_a_new_label_config(unlabeled_project, backend, client):
    project = unlabeled_project

    def rename_class(old, new):
        client.call("POST", "/api/labels/bulk", json={"project": project.id, "old_label": [old], "new_label": [new]})

    def get_classes():
        return read_dataset(backend, project).examples[0].boxes.classes.tolist()

    project.submit_annotation(project.task_ids[0], [create_region("circle")])
    sync_after_clock_tick(backend, project)
    rename_class("circle", "star")
    project.update(label_config=STAR_CONFIG)
    backend.run_until_idle(project)
    assert get_classes() == [3]

    rename_class("star", "square")
    with open_database(backend.get_directory(project).database_path) as database:
        database.checkpoints.update(RESCAN_CURSOR, RescanCursor(after_id=0, due_at=0))
    backend.run_until_idle(project)
    assert get_classes() == [1]


def test_annotations_that_remove_duplicates_has_moved_are_read(client, backend, monkeypatch):
    monkeypatch.setattr(sync, "OVERLAP", timedelta(0))
    project = LabelStudioProject(client)
    kept_id, removed_id = project.add_tasks([{"image": "/data/upload/0/same.png"}] * 2)
    project.skip_task(kept_id)
    project.submit_annotation(removed_id, [create_region("circle")])
    backend.update_settings(sync_seconds=3600)
    backend.connect(project)
    sync_after_clock_tick(backend, project)
    project.run_action("remove_duplicates")
    assert backend.run_until_idle(project).tasks == {"open": 0, "labeled": 1, "skipped": 0}
    with open_database(backend.get_directory(project).database_path) as database:
        assert database.tasks.get(kept_id).results[0]["value"]["rectanglelabels"] == ["circle"]


def test_an_annotation_older_than_a_class_is_no_negative_for_it(unlabeled_project, backend, client):
    project = unlabeled_project
    old_id, revised_id, new_id, _ = project.task_ids
    project.annotate_shapes(old_id)
    annotation = project.annotate_shapes(revised_id)
    backend.run_until_idle(project)
    project.update(label_config=STAR_CONFIG)
    project.submit_annotation(new_id, [create_region("star")])  # before any cycle has seen the class
    client.call("PATCH", f"/api/annotations/{annotation['id']}/", json={"result": annotation["result"][:1]})
    backend.run_until_idle(project)
    backend.get_directory(project).database_path.write_bytes(b"damaged" * 100)
    assert not backend.run_until_idle(project).failing
    by_task = read_dataset(backend, project).by_task
    assert {task_id: examples[0].unannotated_classes for task_id, examples in by_task.items()} == {
        old_id: {3},
        revised_id: set(),
        new_id: set(),
    }


def test_start_training_survives_an_outage_of_label_studio_and_finishes_while_paused(
    unlabeled_project, backend, client
):
    project = unlabeled_project
    for task_id in project.task_ids[:2]:
        project.annotate_shapes(task_id)
    project_directory = backend.get_directory(project)
    project_directory.update_settings(paused=True)
    project_directory.job_state.add_trigger(Trigger.TRAINING)
    backend.services.client = LabelStudioClient(f"http://127.0.0.1:{find_free_port()}", LOGIN.token)
    assert "does not answer" in backend.run_until_idle(project).last_error
    assert project_directory.job_state.read_state().forced_step == ForcedStep.SYNC
    backend.services.client = client
    status = backend.run_until_idle(project)
    assert (status.labels_used, status.ranked, status.failing, status.paused) == (2, 2, False, True)
    assert project_directory.job_state.read_state().forced_step is None


def test_one_annotation_causes_no_full_listing_and_one_load_of_each_new_model(project, backend, monkeypatch):
    monkeypatch.setattr(sync, "OVERLAP", timedelta(0))
    project.add_tasks_without_images(200)
    backend.update_settings(queue_length=2, shortlist=2)
    sync_after_clock_tick(backend, project)
    listed_tasks = []
    progress_reports = []
    iterate_task_pages = backend.services.client.iterate_task_pages
    report_progress = JobStateStore.report_progress

    def iterate_and_record_pages(*arguments):
        for page in iterate_task_pages(*arguments):
            listed_tasks.extend(page[0])
            yield page

    def report_and_record_progress(job_state, *progress):
        progress_reports.append(progress)
        report_progress(job_state, *progress)

    def count_model_loads():
        return backend.services.models._load_cached.cache_info().misses

    monkeypatch.setattr(backend.services.client, "iterate_task_pages", iterate_and_record_pages)
    monkeypatch.setattr(JobStateStore, "report_progress", report_and_record_progress)
    versions = backend.get_directory(project).versions
    previous_number = versions.get_current_number()
    previous_load_count = count_model_loads()
    project.annotate_shapes(project.task_ids[2])
    assert backend.run_until_idle(project).labels_used == 3
    assert 0 < len(listed_tasks) < 50
    assert (Stage.ENCODING, 0, 1) in progress_reports
    assert project.fetch_next_task()
    new_versions = [version for version in versions.list_newest_first() if version.number > previous_number]
    assert [version.is_preliminary for version in new_versions] == [False, True]
    assert count_model_loads() == previous_load_count + len(new_versions)


def test_a_long_first_sync_is_not_repeated_and_misses_no_concurrent_change(client, backend, monkeypatch):
    project = LabelStudioProject(client)
    backend.update_settings(queue_length=2)
    backend.connect(project)
    task_ids = project.add_tasks_without_images(40)
    time.sleep(CLOCK_TICK_SECONDS)
    monkeypatch.setattr(client_module, "PAGE_SIZE", 10)
    monkeypatch.setattr(sync, "OVERLAP", timedelta(seconds=3))
    listed_ids = []
    iterate_task_pages = backend.services.client.iterate_task_pages

    def iterate_slowly_and_skip_tasks(*arguments):
        for page in iterate_task_pages(*arguments):
            listed_ids.extend(task["id"] for task in page[0])
            if len(listed_ids) == 20:
                time.sleep(sync.OVERLAP.total_seconds() + 0.1)
            if len(listed_ids) == 40:
                project.skip_task(task_ids[0])
                project.skip_task(task_ids[30])
            yield page

    monkeypatch.setattr(backend.services.client, "iterate_task_pages", iterate_slowly_and_skip_tasks)
    backend.run_cycle(project)
    assert backend.get_status(project).tasks["skipped"] == 2
    assert listed_ids[:40] == task_ids
    assert len(set(listed_ids[40:]) & set(task_ids[20:])) <= 3
