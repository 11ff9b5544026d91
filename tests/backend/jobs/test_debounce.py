"""The scheduler merges bursts of events into single cycles."""

import time
from types import SimpleNamespace

from filelock import FileLock

from boxloop.jobs import scheduler as scheduler_module
from boxloop.settings import read_settings
from boxloop.storage.data_directory import DataDirectory
from boxloop.storage.job_state import Trigger
from boxloop.storage.project_directory import ProjectRecord


class FakeClock:
    """Replaces the `time` module, and is `offset_seconds` ahead of the trigger files' modification times."""

    offset_seconds = 0.0

    def time(self):
        return time.time() + self.offset_seconds

    def monotonic(self):
        return self.offset_seconds


def test_a_burst_of_events_starts_one_cycle_and_a_burst_during_it_one_more(monkeypatch):
    data = DataDirectory(read_settings())
    record = ProjectRecord(created=1000, title="", label_config="", connected=True, replaced_settings={})
    data.get_project(4).write_record(record)
    job_state = data.get_project(4).job_state
    clock = FakeClock()
    monkeypatch.setattr(scheduler_module, "time", clock)
    monkeypatch.setattr(scheduler_module, "DEBOUNCE_SECONDS", 100)
    monkeypatch.setattr(scheduler_module, "MAX_DEBOUNCE_SECONDS", 1000)
    cycle_triggers = []

    def enqueue_cycle(project_id):
        cycle_triggers.append(job_state.take_triggers())

    queue = SimpleNamespace(enqueue_cycle=enqueue_cycle, enqueue_helper_job=print)
    scheduler = scheduler_module.Scheduler(data, queue, sync_seconds=10_000, on_error_change=print)

    def send_event_burst():
        clock.offset_seconds = 0
        for _ in range(5):
            job_state.add_trigger(Trigger.EVENT)
            scheduler.schedule_projects()
        clock.offset_seconds = 200

    send_event_burst()
    assert cycle_triggers == []
    scheduler.schedule_projects()
    scheduler.schedule_projects()
    assert cycle_triggers == [{Trigger.EVENT}]
    with FileLock(job_state.lock_path):
        send_event_burst()
        scheduler.schedule_projects()
    assert len(cycle_triggers) == 1
    scheduler.schedule_projects()
    scheduler.schedule_projects()
    assert len(cycle_triggers) == 2
    clock.offset_seconds = 20_000
    scheduler.schedule_projects()
    assert cycle_triggers[2:] == [set()]  # the periodic sync
