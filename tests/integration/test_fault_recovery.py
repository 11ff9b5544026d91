"""One fault after another, while annotation goes on. benchmarks/kills.py kills the worker in every stage."""

import shutil
import subprocess
from contextlib import suppress

import httpx
import pytest
from redis import Redis
from rq import Queue
from rq.serializers import JSONSerializer

from boxloop.label_studio.client import LabelStudioClient
from support.deployment import Deployment
from support.label_studio import copy_database
from support.processes import invoke_boxloop, list_child_pids, set_boxloop_settings, wait_until


@pytest.fixture
def small_disk(tmp_path, feature_directory):
    """A file system of 400 MB at MODEL_DIR."""
    directory = tmp_path / "data"
    directory.mkdir()
    if subprocess.run(["mount", "-t", "tmpfs", "-o", "size=400m", "none", directory], capture_output=True).returncode:
        pytest.skip("filling a disk requires the permission to mount a tmpfs")
    (directory / "cache").mkdir()
    (directory / "cache" / "features").symlink_to(feature_directory)
    yield directory
    subprocess.run(["umount", "--lazy", directory], check=True)


@pytest.fixture
def deployment(label_studio_server, personal_token, small_disk, tmp_path, monkeypatch):
    """Its Label Studio may be killed. It starts from a copy of the shared one's database, which needs no migration."""
    if not shutil.which("redis-server"):
        pytest.skip("redis-server is not installed")
    set_boxloop_settings(
        monkeypatch, effort=0.05, threshold=0.02, sync_seconds=2, min_labels=2, queue_length=3, shortlist=6, scan=False
    )
    with Deployment(label_studio_server.program, tmp_path, image_count=4) as deployment:
        copy_database(label_studio_server.data_directory, deployment.label_studio_directory)
        # This file holds the key that signs `personal_token`.
        shutil.copy(label_studio_server.data_directory / ".env", deployment.label_studio_directory)
        for name, value in deployment.environment.items():
            monkeypatch.setenv(name, value)
        deployment.client = LabelStudioClient(deployment.client.url, personal_token)
        deployment.start("redis", "label-studio", "server", "worker")
        yield deployment


def wait_for_error(deployment, project, expected_text):
    def describe_errors():
        return " ".join(deployment.list_errors(project))

    wait_until(lambda: expected_text in describe_errors(), 120, describe_errors)


def wait_for_recovery(deployment, project):
    deployment.wait_until_idle(project, 200)
    wait_until(lambda: not deployment.list_errors(project), 60, lambda: deployment.list_errors(project))


def wait_for_training(deployment, project):
    wait_until(lambda: deployment.get_status(project).stage == "training")


def annotate_preannotated_task(deployment, project):
    assert deployment.annotate_task(project)["predictions"][0]["result"]


def check_worker_killed_in_training(deployment, project):
    annotate_preannotated_task(deployment, project)
    wait_for_training(deployment, project)
    deployment.kill("worker")
    wait_for_error(deployment, project, "No worker")
    assert deployment.get_status(project).stage.startswith("stopped while")
    annotate_preannotated_task(deployment, project)
    (queue,) = Queue.all(Redis.from_url(deployment.redis_url), serializer=JSONSerializer)
    # RQ's default timeout would end a training after 180 s.
    assert [job.timeout for job in wait_until(queue.get_jobs)] == [-1]
    deployment.start("worker")
    wait_for_training(deployment, project)
    assert list_child_pids(deployment.processes["worker"]) == []  # a fork would break a CUDA context
    wait_for_recovery(deployment, project)


def check_server_killed(deployment, project):
    deployment.kill("server")
    assert "not running" in invoke_boxloop("status")
    assert deployment.annotate_task(project)["predictions"] == []
    deployment.start("server")
    wait_for_recovery(deployment, project)


def check_redis_killed(deployment, project):
    deployment.kill("redis")
    annotate_preannotated_task(deployment, project)
    wait_for_error(deployment, project, "Redis does not answer")
    deployment.start("redis")
    wait_for_recovery(deployment, project)


def check_redis_flushed(deployment, project):
    annotate_preannotated_task(deployment, project)
    Redis.from_url(deployment.redis_url).flushall()
    wait_for_recovery(deployment, project)


def check_label_studio_killed_and_token_refused(deployment, project):
    def set_legacy_tokens_enabled(is_enabled):
        settings = {"api_tokens_enabled": True, "legacy_api_tokens_enabled": is_enabled}
        deployment.client.call("POST", "/api/jwt/settings", json=settings)

    deployment.kill("label-studio")
    wait_for_error(deployment, project, "Label Studio does not answer")
    deployment.start("label-studio")
    set_legacy_tokens_enabled(False)  # boxloop has a legacy token, and the test a personal one
    wait_for_error(deployment, project, "refused the token")
    annotate_preannotated_task(deployment, project)
    set_legacy_tokens_enabled(True)
    wait_for_recovery(deployment, project)


def check_full_disk_and_corrupt_image_cache(deployment, project, small_disk):
    filler_path = small_disk / "filler"
    with suppress(OSError), filler_path.open("wb", buffering=0) as filler:
        while True:
            filler.write(bytes(2**20))
    wait_for_error(deployment, project, "is full")
    for _ in range(2):
        annotate_preannotated_task(deployment, project)
    filler_path.unlink()

    for path in small_disk.glob("cache/images/*/*"):
        path.write_bytes(path.read_bytes()[:-9] + b"corrupted")
    task_id = min(deployment.labeled_ids_by_project[project.id])
    image_url = f"{deployment.url}/api/projects/{project.id}/tasks/{task_id}/images/0"
    assert httpx.get(image_url, auth=("boxloop", deployment.data.password)).headers["content-type"] == "image/jpeg"
    wait_for_recovery(deployment, project)


def check_project_settings_changed(deployment, project):
    project.update(sampling="Sequential sampling", model_version="")
    wait_until(lambda: project.get_fields()["model_version"] == "boxloop", 60)
    first_id = deployment.wait_until_idle(project).next_tasks[0].task_id
    assert project.fetch_next_task()["id"] == first_id


def check_metrics(deployment, project):
    text = httpx.get(f"{deployment.url}/metrics", auth=("boxloop", deployment.data.password)).text
    values = dict(line.rsplit(" ", 1) for line in text.splitlines() if not line.startswith("#"))
    selector = f'{{project="{project.id}"}}'
    assert float(values[f"boxloop_labels_used{selector}"]) == len(deployment.labeled_ids_by_project[project.id])
    # At least one cycle failed while Label Studio was down, and one while it refused the token.
    assert 2 <= float(values[f"boxloop_cycle_errors_total{selector}"]) <= deployment.get_status(project).failures
    assert 'boxloop_request_seconds_count{endpoint="predict"' in text
    assert "boxloop_waiting_jobs" in text


def check_project_deleted(deployment, project):
    deployment.client.call("DELETE", f"/api/projects/{project.id}/")
    wait_until(lambda: "has no project" in (deployment.get_status(project).note or ""), 60)
    assert deployment.processes["worker"].poll() is None


def test_a_deployment_recovers_from_every_fault(deployment, small_disk):
    """The steps are one test because they share four processes and a trained model, which are slow to set up."""
    project = deployment.create_project(40)
    for _ in range(2):
        deployment.annotate_task(project)
    wait_for_recovery(deployment, project)

    check_worker_killed_in_training(deployment, project)
    check_server_killed(deployment, project)
    check_redis_killed(deployment, project)
    check_redis_flushed(deployment, project)
    check_label_studio_killed_and_token_refused(deployment, project)
    check_full_disk_and_corrupt_image_cache(deployment, project, small_disk)
    check_project_settings_changed(deployment, project)
    check_metrics(deployment, project)
    check_project_deleted(deployment, project)
