"""A damaged file affects one project, is named in its status, and is rebuilt."""

import json
import subprocess

import pytest

from boxloop.services.status import read_status
from boxloop.settings import read_settings
from boxloop.storage.data_directory import DataDirectory
from boxloop.storage.database import open_database
from boxloop.storage.database.checkpoints import REVISION
from boxloop.storage.job_state import Trigger
from support.fake_project import create_project_directory
from support.processes import run_boxloop


def create_projects():
    for project_id in (1, 2):
        create_project_directory(project_id, task_count=2000)
    return DataDirectory(read_settings())


@pytest.fixture
def data():
    return create_projects()


@pytest.mark.parametrize(
    "damage",
    [
        lambda content: content[: len(content) // 2],
        lambda content: b"text" * 100,
        lambda content: content[:8192] + bytes(len(content) - 8192),
    ],
    ids=["truncated", "overwritten", "zeroed"],
)
def test_a_damaged_database_is_renamed_and_rebuilt(data, damage):
    path = data.get_project(1).database_path
    path.write_bytes(damaged_content := damage(path.read_bytes()))
    assert read_status(data, None).projects[1].tasks["open"] == 2000
    damaged, intact = read_status(data, None).projects
    assert (damaged.failing, intact.warnings) == (False, [])
    assert "tasks.sqlite3.damaged" in damaged.warnings[0]
    assert path.with_name("tasks.sqlite3.damaged").read_bytes() == damaged_content
    with open_database(path) as database:
        assert database.checkpoints.get(REVISION) is None
        assert database.tasks.count_all() == 0


def test_a_damaged_project_record_fails_only_its_project(data):
    (data.get_project(1).path / "project.json").write_text("{")
    damaged, intact = read_status(data, None).projects
    assert damaged.failing and "project.json is damaged" in damaged.last_error
    assert (damaged.tasks["open"], intact.failing) == (2000, False)


def test_damaged_project_settings_are_named_and_can_be_reset(data):
    data.get_project(1).settings_path.write_text("{")
    assert "choices.json is damaged" in read_status(data, 1).projects[0].warnings[0]
    assert "Warning" not in run_boxloop("set", 1, "--reset")


def test_status_reads_a_read_only_data_directory(tmp_path):
    (root := tmp_path / "data").mkdir()
    if subprocess.run(["mount", "-t", "tmpfs", "none", root], capture_output=True).returncode:
        pytest.skip("a directory that even root cannot write needs the right to mount one")
    try:
        data = create_projects()
        data.get_project(1).job_state.add_trigger(Trigger.EVENT)
        data.get_project(1).job_state.lock_path.touch()
        data.server_lock_path.touch()
        subprocess.run(["mount", "-o", "remount,ro", root], check=True)
        projects = json.loads(run_boxloop("status", "--json"))["projects"]
    finally:
        subprocess.run(["umount", "--lazy", root], check=True)
    assert [(project["tasks"]["open"], project["failing"]) for project in projects] == [(2000, False)] * 2
