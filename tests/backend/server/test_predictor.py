"""/predict under pressure. A thread stands in for the child process, so that the test decides when a model answers."""

import base64
import threading
from concurrent.futures import ThreadPoolExecutor

import pytest
from PIL import Image

from boxloop.label_studio.client import LabelStudioClient
from boxloop.label_studio.label_config import ImageSource, parse_config
from boxloop.server import predictor
from boxloop.settings import read_settings
from boxloop.storage.data_directory import DataDirectory
from boxloop.storage.database import open_database
from boxloop.storage.input_hashes import compute_display_hash, compute_preannotation_hash
from boxloop.storage.job_state import Trigger
from support.fake_project import create_project_directory
from support.file_server import run_file_server
from support.images import encode_image
from support.label_studio import SHAPES_CONFIG
from support.processes import wait_until

PNG = encode_image(Image.new("RGB", (8, 8)))
URL = f"data:image/png;base64,{base64.b64encode(PNG).decode()}"
DISPLAY_HASH = compute_display_hash(parse_config(SHAPES_CONFIG), None)
SOURCES = [ImageSource("image", None, URL)]


@pytest.fixture
def weights_loaded(monkeypatch):
    """Set once the weights have loaded."""
    loaded = threading.Event()
    monkeypatch.setenv("LABEL_STUDIO_API_KEY", "unused")
    monkeypatch.setattr(predictor, "_warm_up", lambda _: loaded.wait())
    monkeypatch.setattr(predictor, "_preannotate", lambda *_, **__: [])
    yield loaded
    loaded.set()


def create_project(project_id, url, task_count):
    project_directory = create_project_directory(project_id, task_count, SHAPES_CONFIG, url)
    project_directory.versions.set_current(1)
    return project_directory


@pytest.fixture
def project_directory():
    return create_project(4, URL, 5000)


@pytest.fixture
def predict(weights_loaded, project_directory):
    thread = ThreadPoolExecutor(1)
    settings = read_settings()
    instance = predictor.Predictor(settings, submit=lambda job, *arguments: thread.submit(job, None, *arguments))

    def predict(task_ids, url=URL, project_id=4):
        tasks = [(task_id, {"image": url}) for task_id in task_ids]
        return instance.predict(DataDirectory(settings).get_project(project_id), SHAPES_CONFIG, tasks)

    return predict


def test_while_weights_load_only_a_bounded_number_of_calls_wait(predict, weights_loaded, monkeypatch):
    monkeypatch.setattr(predictor, "MAX_WAITING_FOR_DOWNLOADS", predictor.MAX_WAITING_REQUESTS)
    with ThreadPoolExecutor(40) as callers:
        calls = [callers.submit(predict, [task_id]) for task_id in range(1, predictor.MAX_WAITING_REQUESTS + 7)]
        wait_until(lambda: sum(call.done() for call in calls) == 6, 60)
        weights_loaded.set()
    assert sum(call.result() != [[]] for call in calls) == predictor.MAX_WAITING_REQUESTS


def test_a_slow_image_host_blocks_neither_the_prediction_process_nor_all_request_slots(
    predict, weights_loaded, monkeypatch
):
    monkeypatch.setattr(predictor, "DOWNLOAD_WAIT_SECONDS", 600)
    weights_loaded.set()
    host_answers = threading.Event()
    with (
        run_file_server({"/a.png": lambda: host_answers.wait() and PNG}) as (web, _),
        ThreadPoolExecutor(40) as callers,
    ):
        try:
            create_project(5, f"{web}/a.png", 30)
            calls = [callers.submit(predict, [task_id], f"{web}/a.png", 5) for task_id in range(1, 31)]
            wait_until(lambda: sum(not call.done() for call in calls) == predictor.MAX_WAITING_FOR_DOWNLOADS, 60)
            assert predict([1])[0]["result"] == []
        finally:
            host_answers.set()
    assert sum(call.result() != [[]] for call in calls) == predictor.MAX_WAITING_FOR_DOWNLOADS


def test_stored_boxes_need_no_model_and_what_misses_the_deadline_goes_to_the_cycle(
    predict, project_directory, monkeypatch
):
    monkeypatch.setattr(predictor, "DEADLINE_SECONDS", 1)
    with open_database(project_directory.database_path) as database:
        database.queue.set_preannotations(1, compute_preannotation_hash(1, DISPLAY_HASH, SOURCES), [{"score": 0.5}])
        first, *rest = predict(range(1, 5001))
        assert (first["result"], rest) == ([{"score": 0.5}], [[]] * 4999)
        assert (
            len(database.queue.list_outdated_ids(0)) == 4999
            and Trigger.RESUME in project_directory.job_state.get_triggers()
        )
    project_directory.update_settings(threshold=0.9)
    assert predict([1]) == [[]]


def test_stored_boxes_are_not_served_for_another_image(predict, project_directory, monkeypatch):
    monkeypatch.setattr(LabelStudioClient, "iterate_task_pages", lambda *_: [])
    with open_database(project_directory.database_path) as database:
        database.queue.set_preannotations(1, compute_preannotation_hash(1, DISPLAY_HASH, SOURCES), [{"score": 0.5}])
    assert predict([1], "/other.png") == [[]]
