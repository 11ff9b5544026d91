"""The wait of a new project's first task. The test plays the part of the cycle."""

import time
from concurrent.futures import ThreadPoolExecutor

import pytest

from boxloop.server import first_version
from boxloop.server.first_version import FirstVersionWaiter
from boxloop.storage.database import open_database
from boxloop.storage.database.checkpoints import ORDER_INPUTS, OrderInputs
from boxloop.storage.job_state import Trigger
from support.fake_project import create_project_directory


@pytest.fixture
def directory():
    directory = create_project_directory(1, task_count=1)
    directory.job_state.add_trigger(Trigger.EVENT)
    return directory


def start_ranking(directory):
    with open_database(directory.database_path) as database:
        database.checkpoints.update(ORDER_INPUTS, OrderInputs(0, None))


@pytest.mark.parametrize(
    ("advance_cycle", "expected_number"),
    [
        (lambda directory: directory.versions.set_current(1), 1),
        (start_ranking, 0),
        (lambda directory: directory.job_state.finish("The weights are missing.", 1), 0),
        (lambda directory: directory.job_state.take_triggers(), 0),
    ],
    ids=["a version", "no model without annotations", "a failure", "an idle project"],
)
def test_the_wait_lasts_until_the_first_cycle_has_decided(directory, advance_cycle, expected_number, monkeypatch):
    monkeypatch.setattr(first_version, "MAX_WAIT_SECONDS", 90)
    with ThreadPoolExecutor(1) as executor:
        call = executor.submit(FirstVersionWaiter().wait_for_version, directory)
        time.sleep(0.3)
        assert not call.done()
        advance_cycle(directory)
        assert call.result(timeout=60) == expected_number


def test_a_project_waits_only_once(directory, monkeypatch):
    monkeypatch.setattr(first_version, "MAX_WAIT_SECONDS", 0.2)
    waiter = FirstVersionWaiter()
    assert waiter.wait_for_version(directory) == 0
    monkeypatch.setattr(time, "sleep", None)
    assert waiter.wait_for_version(directory) == 0
