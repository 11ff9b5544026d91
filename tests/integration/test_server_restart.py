"""`boxloop serve` without Redis, when its child processes or the server itself are killed."""

import os
import signal
from pathlib import Path

import pytest

from boxloop.cli.demo.servers import find_free_port
from support.label_studio import LabelStudioProject
from support.processes import (
    invoke_boxloop,
    list_child_pids,
    read_project_status,
    run_server,
    set_boxloop_settings,
    wait_for_status,
    wait_until,
)


def get_version_number(model_version):
    return int(model_version.split("-")[1])


def test_a_model_survives_kills_and_annotations_made_meanwhile_are_trained_on(client, model_dir, monkeypatch):
    if not Path("/proc/self/task").exists():
        pytest.skip("child processes are found through /proc")
    set_boxloop_settings(monkeypatch, effort=0.05, strategy="confidence", threshold=0.02, sync_seconds=2)
    project = LabelStudioProject(client)
    task_ids = project.add_shapes(range(9))
    for task_id in task_ids[:5]:
        project.annotate_shapes(task_id)

    port = find_free_port()
    with run_server(port=port) as (_, server):
        invoke_boxloop("connect", project.id)
        wait_for_status(project.id, stage="training")
        for pid in list_child_pids(server):
            if "spawn_main" in Path(f"/proc/{pid}/cmdline").read_text():
                os.kill(pid, signal.SIGKILL)
        model_version = wait_for_status(project.id, stage="idle", labels_used=5).model_version
        assert project.fetch_next_task()["predictions"][0]["model_version"] == model_version

        child_pids = list_child_pids(server)
        server.kill()
        wait_until(lambda: not any(Path(f"/proc/{pid}/cwd").exists() for pid in child_pids), 30)
    assert "not running" in invoke_boxloop("status")

    for task_id in task_ids[5:7]:
        project.annotate_shapes(task_id)
    with run_server(port=port):
        assert project.list_resources("ml")[0]["model_version"] == model_version
        wait_for_status(project.id, labels_used=7)
        new_version = read_project_status(project.id).model_version
        assert get_version_number(new_version) == get_version_number(model_version) + 1
