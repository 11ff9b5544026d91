"""What a project does while its image host is down or slow, and once images are lost."""

import shutil
import threading
import time
from types import SimpleNamespace

import pytest

from boxloop.label_studio import downloads
from boxloop.pipeline import preemption
from boxloop.storage.database import image_status
from boxloop.storage.job_state import Trigger
from boxloop_model.detectors import create_trainer
from boxloop_model.detectors.settings import DetectorSettings
from boxloop_model.utils.cache import Cache
from support.file_server import run_file_server
from support.images import create_shapes_png
from support.label_studio import LabelStudioProject
from support.processes import invoke_boxloop


@pytest.fixture
def hosted_files():
    return {f"/{seed}.png": create_shapes_png(seed) for seed in range(6)}


@pytest.fixture
def project(hosted_files, client, backend, monkeypatch):
    """A connected project of six tasks on an image host that serves `hosted_files`. The first three are labeled."""
    monkeypatch.setattr(downloads, "RETRY_DELAYS_SECONDS", ())
    with run_file_server(hosted_files) as (host_url, _):
        project = LabelStudioProject(client)
        task_ids = project.add_tasks([{"image": host_url + path} for path in hosted_files])
        project.seeds_by_task = {task_id: seed for seed, task_id in enumerate(task_ids)}
        for task_id in task_ids[:3]:
            project.annotate_shapes(task_id)
        backend.connect(project)
        yield project


def test_the_model_survives_an_outage_and_a_loss_of_images(
    project, hosted_files, backend, low_step_trainer, tmp_path, monkeypatch
):
    version = backend.run_until_idle(project).model_version
    original_files = dict(hosted_files)
    shutil.rmtree(backend.data.root / "cache" / "images")
    backend.services.models.registry = create_trainer(
        DetectorSettings(effort=0.05, open_vocabulary=False), Cache(tmp_path / "empty")
    )
    backend.clear_model_cache()

    hosted_files.update(dict.fromkeys(original_files, 503))
    project.annotate_shapes(project.task_ids[3])
    status = backend.run_until_idle(project)
    assert (status.model_version, status.labels_used, status.failing) == (version, 3, True)
    assert "4 of 4 labeled tasks cannot be read" in status.last_error
    assert "answered 503" in status.last_error
    assert (status.image_errors, status.unreadable_labeled_tasks) == ([], 4)

    # The host is back, but without the three images of the model in use. The other two would suffice to train.
    backend.services.models.registry = low_step_trainer
    backend.clear_model_cache()
    hosted_files.update(original_files | dict.fromkeys(list(original_files)[:3], 404))
    project.annotate_shapes(project.task_ids[4])
    after_backoff = SimpleNamespace(time=lambda: time.time() + image_status.MAX_BACKOFF_SECONDS)
    monkeypatch.setattr(image_status, "time", after_backoff)
    status = backend.run_until_idle(project)
    assert (status.model_version, status.failing, status.unavailable_images) == (version, False, [])
    assert [error.task_id for error in status.image_errors] == project.task_ids[:3]
    assert "3 of 5 labeled tasks cannot be read" in status.note
    assert "3 labeled tasks whose image cannot be read" in invoke_boxloop("status")

    backend.get_directory(project).job_state.add_trigger(Trigger.TRAINING)
    status = backend.run_until_idle(project)
    assert status.labels_used == 2
    assert "unreadable image: 3" in status.note
    project.annotate_shapes(project.task_ids[5])
    assert backend.run_until_idle(project).labels_used == 3  # the accepted loss blocks no later training


def test_a_slow_host_frees_the_worker_for_another_project(project, hosted_files, backend, monkeypatch):
    monkeypatch.setattr(preemption, "DOWNLOAD_WAIT_SECONDS", 600)
    response_allowed = threading.Event()
    hosted_files["/1.png"] = lambda: response_allowed.wait(60) and create_shapes_png(1)
    backend.data.get_project(project.id + 1).job_state.add_trigger(Trigger.EVENT)
    backend.run_cycle(project)
    status = backend.get_status(project)
    assert (status.stage, status.failing, status.model_version) == ("waiting", False, None)
    assert status.image_errors == status.unavailable_images == []
    response_allowed.set()
    assert backend.run_until_idle(project).labels_used == 3
