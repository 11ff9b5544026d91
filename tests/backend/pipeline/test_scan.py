"""The scan with real downloads, storage and network. The strategy's model is fake, since real ones take seconds."""

import math
import sqlite3
import threading
import time
from contextlib import closing
from dataclasses import replace
from types import SimpleNamespace

import numpy as np
import pytest

from boxloop.cli.formatting import format_status
from boxloop.jobs.scan_job import run_supervised_scan
from boxloop.jobs.scheduler import Scheduler
from boxloop.label_studio import downloads
from boxloop.label_studio.label_config import ImageSource, parse_config
from boxloop.pipeline.context import ProjectContext
from boxloop.pipeline.preemption import TimeBudget
from boxloop.pipeline.rank import Ranker
from boxloop.pipeline.scan import chunks, job
from boxloop.pipeline.scan.plan import INITIAL_ROUND_COUNT, discard_unused_selection, request_scan_if_due
from boxloop.services.container import Services
from boxloop.services.models import CurrentModel
from boxloop.services.status import read_status
from boxloop.settings import read_settings
from boxloop.storage.database import DamagedDatabaseError, open_database
from boxloop.storage.database.tasks import SyncedTask
from boxloop.storage.job_state import Trigger
from boxloop.storage.scan_embeddings import FILE_NAME
from boxloop.storage.scan_state import get_scan_state
from boxloop_model.analysis.pool_scan import embedder
from support.fake_model import NoisyModel
from support.fake_project import CONFIG, FakeImages, create_project_directory
from support.file_server import run_file_server
from support.images import create_shapes_png

TASK_COUNT = 24
SHORTLIST = 8


class ScannedProject:
    def __init__(self, services, database, url, requests, files):
        self.services = services
        self.database = database
        self.requests = requests
        self.files = files
        self.directory = services.data.get_project(1)
        self.context = ProjectContext(self.directory, database, parse_config(CONFIG), services.settings)
        self._url = url
        for task_id in range(1, TASK_COUNT + 1):
            self.set_task(task_id, f"/{task_id}.png")

    def set_task(self, task_id, path, results=None):
        sources = [ImageSource("image", None, self._url + path)]
        self.database.tasks.upsert([SyncedTask(task_id, sources, results, False, None)])

    def update_settings(self, **changes):
        self.context = replace(self.context, settings=self.context.settings.model_copy(update=changes))

    def is_scan_requested(self):
        request_scan_if_due(self.context)
        return bool(get_scan_state(self.directory).get_triggers())

    def scan(self):
        """Run what a cycle and a worker do, and return the status."""
        self.directory.job_state.take_triggers()
        if self.is_scan_requested():
            run_supervised_scan(self.services, 1)
        return read_status(self.services.data, 1)

    def rank(self):
        model = NoisyModel(0.9)
        model.feature_space = "fake"
        model.thresholds = np.full(3, 0.3)
        ranker = Ranker(self.context, FakeImages(), TimeBudget(self.directory.job_state), CurrentModel(1, model))
        ranker.update_features(math.inf)
        queue = ranker.create_queue([])
        ranker.explain_remaining_tasks()
        return queue

    def get_shortlist(self):
        return set(self.database.acquisition.get_shortlist(SHORTLIST))


@pytest.fixture(scope="module")
def image_files():
    return {f"/{task_id}.png": create_shapes_png(task_id) for task_id in range(1, TASK_COUNT + 1)}


@pytest.fixture
def project(image_files, monkeypatch):
    monkeypatch.setattr(embedder, "THUMBNAIL_SIDE_PX", 64)
    monkeypatch.setenv("LABEL_STUDIO_API_KEY", "unused")
    services = Services(read_settings(shortlist=SHORTLIST, strategy="confidence"))
    files = dict(image_files)
    database_path = create_project_directory(1, task_count=0).database_path
    with run_file_server(files) as (url, requests), open_database(database_path) as database:
        yield ScannedProject(services, database, url, requests, files)


@pytest.mark.parametrize("changes", [{"shortlist": TASK_COUNT}, {"scan": False}, {"strategy": "random"}])
def test_a_project_that_gains_nothing_from_a_scan_requests_none(project, changes):
    project.update_settings(**changes)
    assert not project.is_scan_requested()
    assert not (project.directory.path / FILE_NAME).exists()


def test_an_event_interrupts_the_scan_and_it_resumes_without_filling_the_image_cache(project, monkeypatch):
    monkeypatch.setattr(job, "CHECK_SECONDS", 0)
    monkeypatch.setattr(chunks, "MAX_CONCURRENT_DOWNLOADS", 1)
    path = "/11.png"
    content = project.files[path]
    may_respond = threading.Event()

    def respond_late():
        get_scan_state(project.directory).take_triggers()  # as a second worker does that finds every task claimed
        project.directory.job_state.add_trigger(Trigger.EVENT)
        may_respond.wait(60)
        return content

    project.files[path] = respond_late
    status = project.scan()
    assert "Scanned     10 of 24 unlabeled tasks (41 %)" in "\n".join(format_status(status))
    assert get_scan_state(project.directory).get_triggers()
    may_respond.set()

    project.files[path] = content
    assert project.scan().projects[0].scan.scanned == TASK_COUNT
    assert len(project.requests) == TASK_COUNT + 1
    assert not project.is_scan_requested()
    assert not list(project.services.data.root.glob("cache/images/*"))


def test_workers_claim_different_tasks_and_those_of_a_killed_one_become_free(project, monkeypatch):
    with open_database(project.directory.database_path) as other_database:
        claims = [database.scan.claim_tasks(16) for database in (project.database, other_database, project.database)]
    assert (list(map(len, claims)), len({*claims[0], *claims[1]})) == ([16, 8, 0], TASK_COUNT)
    later = time.time() + 601
    monkeypatch.setattr(time, "time", lambda: later)
    assert len(project.database.scan.claim_tasks(100)) == TASK_COUNT


def test_downloads_are_paced_while_annotators_work(project, monkeypatch):
    monkeypatch.setattr(job, "TIME_SLICE_SECONDS", 1.5)
    project.directory.job_state.record_activity()
    project.scan()
    assert len(project.requests) <= 1.5 * job.BUSY_TASKS_PER_SECOND


def test_a_bad_image_is_counted_and_a_changed_one_is_scanned_again(project):
    project.files["/3.png"] = b"no image"
    (status,) = project.scan().projects
    assert (status.scan.scanned, status.scan.unreadable, status.image_errors) == (TASK_COUNT - 1, 1, [])
    project.requests.clear()
    project.set_task(3, "/4.png")
    project.set_task(5, "/6.png")
    assert project.scan().projects[0].scan.scanned == TASK_COUNT
    assert sorted(request.path for request in project.requests) == ["/4.png", "/6.png"]


def test_an_outage_of_the_image_host_stops_the_scan_with_a_warning(project, monkeypatch):
    monkeypatch.setattr(downloads, "RETRY_DELAYS_SECONDS", ())
    project.files.update(dict.fromkeys(project.files, 503))
    (status,) = project.scan().projects
    assert "answered 503" in status.warnings[0]
    assert (status.failing, status.scan.unreadable, project.is_scan_requested()) == (False, 10, False)


def test_a_damaged_embedding_file_is_rebuilt(project):
    project.scan()
    path = project.directory.path / FILE_NAME
    path.write_bytes(b"damaged" * 1000)
    with pytest.raises(DamagedDatabaseError):
        project.scan()
    project.scan()
    with closing(sqlite3.connect(path)) as connection:
        assert connection.execute("SELECT count(*) FROM embeddings").fetchone() == (TASK_COUNT,)


def test_rounds_replace_the_weakest_candidates_and_end_and_random_samples_stay_uniform(project):
    shuffled_ids = list(project.database.acquisition.get_candidates(TASK_COUNT))
    project.scan()
    assert not project.is_scan_requested()  # the strategy has ranked nothing yet
    seen_ids = project.get_shortlist()
    for _ in range(INITIAL_ROUND_COUNT):
        best_id = project.rank()[0].id
        project.scan()
        assert len(project.get_shortlist()) == SHORTLIST
        assert project.get_shortlist() >= {best_id, *shuffled_ids[:2]}
        assert len(project.get_shortlist() - seen_ids) == 2
        assert Trigger.RESUME in project.directory.job_state.get_triggers()
        seen_ids |= project.get_shortlist()
    project.rank()
    assert project.database.acquisition.count_with_features(1) == SHORTLIST
    assert not project.is_scan_requested()

    project.database.queue.count_served = lambda: (100, 0)
    assert [entry.id for entry in project.rank() if entry.is_random_sample] == shuffled_ids[:5]
    project.update_settings(strategy="random")
    discard_unused_selection(project.context)
    assert project.get_shortlist() == set(shuffled_ids[:SHORTLIST])


def test_the_scheduler_starts_a_scan_only_while_no_cycle_waits(project):
    assert project.is_scan_requested()
    jobs = []
    queue = SimpleNamespace(
        enqueue_cycle=lambda _: jobs.append("cycle"), enqueue_scan_job=lambda _: jobs.append("scan")
    )
    scheduler = Scheduler(project.services.data, queue, sync_seconds=1000, on_error_change=print)
    scheduler.schedule_projects()
    scheduler.schedule_projects()
    assert jobs == ["cycle"]  # a periodic one, which has no trigger
    project.directory.job_state.take_triggers()
    scheduler.schedule_projects()
    assert jobs == ["cycle", "scan"]
