import os
from types import SimpleNamespace

import pytest

from boxloop.jobs import background
from boxloop.jobs.scheduler import Scheduler
from boxloop.jobs.supervisor import supervise_job
from boxloop.services.status import read_status
from boxloop.settings import read_settings
from boxloop.storage.data_directory import DataDirectory
from boxloop.storage.job_state import BackgroundJob, Trigger
from support.fake_project import create_project_directory


@pytest.fixture
def data():
    for project_id in (1, 2):
        create_project_directory(project_id, task_count=1)
    return DataDirectory(read_settings())


def kill_job(job_state):
    def run():
        job_state.report_progress("training", 0, 1)
        raise SystemExit  # like a kill, it leaves the state as it is

    with pytest.raises(SystemExit):
        supervise_job(job_state, 1, "job", run)


def test_a_killed_background_job_restarts_with_backoff(data, monkeypatch):
    project_directory = data.get_project(1)
    starts = []
    monkeypatch.setattr(background, "start_background_process", lambda *arguments: starts.append(arguments))
    context = SimpleNamespace(directory=project_directory)
    delays = []
    for _ in range(12):
        kill_job(project_directory.get_background_state(BackgroundJob.AUDIT))
        delays.append(project_directory.get_background_state(BackgroundJob.AUDIT).get_restart_delay())
    assert delays == pytest.approx([0, 10, 20, 40, 80, 160, 320, 640, 1280, 1800, 1800, 1800], abs=5)
    background.start_background_jobs(None, context)
    assert starts == []
    assert "killed while training (consecutive kills: 12)" in read_status(data, 1).projects[0].side_jobs["audit"].error

    os.utime(project_directory.get_background_state(BackgroundJob.AUDIT).directory / "state.json", (0, 0))
    background.start_background_jobs(None, context)
    assert len(starts) == 1
    supervise_job(project_directory.get_background_state(BackgroundJob.AUDIT), 1, "audit", lambda: None)
    assert project_directory.get_background_state(BackgroundJob.AUDIT).read_state().kill_count == 0


def test_a_killed_cycle_restarts_with_backoff_or_on_start_training(data):
    for _ in range(8):
        kill_job(data.get_project(1).job_state)
    submitted_ids = []
    scheduler = Scheduler(data, SimpleNamespace(enqueue_cycle=submitted_ids.append), 30, print)
    scheduler.schedule_projects()
    assert submitted_ids == [2]
    data.get_project(1).job_state.add_trigger(Trigger.TRAINING)
    scheduler.schedule_projects()
    assert submitted_ids == [2, 1]
