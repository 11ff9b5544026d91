"""Which events interrupt a training that runs in idle time."""

from contextlib import suppress

import pytest

from boxloop.pipeline import preemption
from boxloop.settings import read_settings
from boxloop.storage.data_directory import DataDirectory
from boxloop.storage.job_state import Trigger
from boxloop_model.utils.progress import Stage
from support.fake_project import create_project_directory


@pytest.mark.parametrize(
    ("project_id", "trigger", "expected_step_count"),
    [(1, Trigger.EVENT, 0), (2, Trigger.EVENT, 1), (1, Trigger.RESUME, 5), (2, Trigger.RESUME, 5)],
)
def test_only_an_event_interrupts_the_training(project_id, trigger, expected_step_count, monkeypatch):
    monkeypatch.setattr(preemption, "OTHER_PROJECTS_CHECK_SECONDS", 0)
    directories = {each: create_project_directory(each, task_count=1) for each in (1, 2)}
    guard = preemption.IdleGuard(DataDirectory(read_settings()), directories[1])
    directories[project_id].job_state.add_trigger(trigger)
    step_count = 0
    with suppress(preemption.PreemptedError):
        while step_count < 5:
            guard(Stage.TRAINING, step_count, 5)
            step_count += 1
    assert step_count == expected_step_count
