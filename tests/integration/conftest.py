"""Fixtures for a real Label Studio, a backend in the test's process, and Chromium."""

import os
from pathlib import Path
from typing import NamedTuple
from urllib.parse import urlsplit

import pytest

from boxloop.cli.demo.servers import LABEL_STUDIO_VERSION, find_free_port, install_label_studio, run_label_studio
from boxloop.jobs import background
from boxloop.label_studio.client import LabelStudioClient
from boxloop.pipeline import cycle
from boxloop_model.errors import BoxloopError
from support.browser import CHROMIUM, open_browser_page
from support.in_process_backend import InProcessBackend
from support.label_studio import LOGIN, LabelStudioProject, copy_migrated_database
from support.processes import set_boxloop_settings


class LabelStudioServer(NamedTuple):
    url: str
    program: Path
    data_directory: Path
    local_files_directory: Path


def get_postgres_settings():
    """Return Label Studio's settings for the database at TEST_POSTGRES_URL, or none if that is not set."""
    if not os.environ.get("TEST_POSTGRES_URL"):
        return {}
    url = urlsplit(os.environ["TEST_POSTGRES_URL"])
    return {
        "DJANGO_DB": "default",
        "POSTGRE_HOST": str(url.hostname),
        "POSTGRE_PORT": str(url.port),
        "POSTGRE_USER": str(url.username),
        "POSTGRE_PASSWORD": str(url.password),
        "POSTGRE_NAME": url.path[1:],
    }


@pytest.fixture(scope="session")
def label_studio_program():
    try:
        return install_label_studio(print, os.environ.get("TEST_LABEL_STUDIO_VERSION", LABEL_STUDIO_VERSION))
    except BoxloopError as error:
        pytest.skip(str(error))


@pytest.fixture(scope="session")
def label_studio_server(label_studio_program, tmp_path_factory):
    data_directory = tmp_path_factory.mktemp("label-studio")
    files_directory = tmp_path_factory.mktemp("files")
    port = find_free_port()
    postgres_settings = get_postgres_settings()
    if not postgres_settings:
        copy_migrated_database(label_studio_program, data_directory)
    with run_label_studio(label_studio_program, data_directory, port, LOGIN, files_directory, **postgres_settings):
        yield LabelStudioServer(f"http://127.0.0.1:{port}", label_studio_program, data_directory, files_directory)


@pytest.fixture(scope="session")
def personal_token(label_studio_server):
    return LabelStudioClient(label_studio_server.url, LOGIN.token).call("POST", "/api/token/")["token"]


@pytest.fixture
def client(label_studio_server, monkeypatch):
    """A client of the shared Label Studio, which the environment then also names."""
    monkeypatch.setenv("LABEL_STUDIO_URL", label_studio_server.url + "/")
    monkeypatch.setenv("LABEL_STUDIO_API_KEY", LOGIN.token)
    return LabelStudioClient(label_studio_server.url, LOGIN.token)


@pytest.fixture
def backend(client, model_dir, low_step_trainer, monkeypatch):
    # The threshold is low because models with few training steps give low scores.
    set_boxloop_settings(monkeypatch, strategy="confidence", min_labels=2, threshold=0.02)
    backend = InProcessBackend(low_step_trainer)
    monkeypatch.setattr(background, "start_background_process", backend.defer_background_job)
    monkeypatch.setattr(cycle, "train_candidate", backend.train_candidate)
    yield backend
    backend.stop_http_server()


@pytest.fixture
def project(client, backend):
    """A connected project of six tasks, before its first cycle. The first two are labeled, with `annotations`."""
    project = LabelStudioProject(client)
    project.add_shapes(range(6))
    project.annotations = [project.annotate_shapes(task_id) for task_id in project.task_ids[:2]]
    backend.connect(project)
    return project


@pytest.fixture
def page():
    if not CHROMIUM:
        pytest.skip("chromium is not installed")
    with open_browser_page() as page:
        yield page
