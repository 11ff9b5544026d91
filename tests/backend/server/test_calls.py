"""The parsing of Label Studio's request bodies, and its limits."""

import json
from types import SimpleNamespace

import pytest

from boxloop.cli.demo.samples import SAMPLE_SIZE, SHAPES, generate_sample_image
from boxloop.server.bodies import MAX_BODY_BYTES
from boxloop.server.calls import MAX_TASK_DATA_VALUES
from boxloop.services.interactive import NO_SUGGESTIONS
from support.flask_app import SETUP_BODY, assert_status, create_client
from support.label_studio import SHAPES_CONFIG, to_regions


class RecordingPredictor:
    def __init__(self):
        self.calls = []

    def predict(self, project_directory, label_config, tasks, context_regions):
        self.calls.append(SimpleNamespace(label_config=label_config, tasks=tasks, context_regions=context_regions))
        return [[] for _ in tasks]


@pytest.mark.parametrize(
    ("path", "options", "expected_status"),
    [
        ("/setup", {"content_type": "text/plain"}, 415),
        ("/setup", {"json": SETUP_BODY | {"project": "../4"}}, 400),
        ("/setup", {"json": SETUP_BODY | {"schema": '<View><Ü name="a"/></View>'}}, 400),
        ("/setup", {"environ_overrides": {"CONTENT_LENGTH": str(MAX_BODY_BYTES + 1)}}, 413),
        ("/predict", {"json": SETUP_BODY | {"tasks": [{"id": 2**70}]}}, 400),
        ("/predict", {"json": SETUP_BODY | {"tasks": [{"id": 1}, "2"]}}, 400),
        ("/predict", {"json": SETUP_BODY | {"tasks": {"id": 1}}}, 400),
        ("/predict", {"json": None, "data": b'{"tasks": [', "content_type": "application/json"}, 400),
        ("/predict", {"json": None, "data": b"\xff", "content_type": "application/json"}, 400),
        ("/webhook", {"json": None, "data": b'{"a":' + b"[" * 10**6, "content_type": "application/json"}, 400),
    ],
)
def test_an_invalid_body_is_rejected(data, path, options, expected_status):
    client = create_client(data, allows_registration=False)
    assert_status(client.post(path, **{"json": SETUP_BODY} | options), expected_status)


def test_task_data_over_a_limit_is_omitted_and_the_task_is_still_predicted(data):
    data.get_project(4).versions.set_current(1)
    predictor = RecordingPredictor()
    client = create_client(data, predictor=predictor)
    valid_data = {"image": 'ä "\U0001f600".png', "nested": {"values": [1.5, None, True]}}
    wide_data = {"values": [0] * MAX_TASK_DATA_VALUES}
    deep_data = {"values": json.loads("[" * 300 + "]" * 300)}
    values = [valid_data, wide_data, deep_data, "text"]
    tasks = [{"id": task_id, "data": value} for task_id, value in enumerate(values, start=1)]
    body = {"project": "4.1000", "label_config": SHAPES_CONFIG, "tasks": tasks, "params": {"context": None}}
    assert client.post("/predict", json=body).json == {"results": [[]] * 4}
    (call,) = predictor.calls
    assert call.label_config == SHAPES_CONFIG
    assert call.tasks == [(1, valid_data), (2, {}), (3, {}), (4, {})]
    assert call.context_regions is None


def test_an_interactive_call_passes_the_drawn_and_the_stored_regions(data):
    predictor = RecordingPredictor()
    client = create_client(data, predictor=predictor)
    _, boxes = generate_sample_image(0)
    drawn_region, stored_region = to_regions(boxes, SHAPES, SAMPLE_SIZE)[:2]
    task = {"id": 1, "drafts": None, "predictions": [{"id": 1, "result": [stored_region]}]}
    body = {"project": 4, "tasks": [task], "params": {"context": {"result": [drawn_region]}}}
    assert client.post("/predict", json=body).json == {"results": [NO_SUGGESTIONS]}
    (call,) = predictor.calls
    assert [region["id"] for region in call.context_regions] == [drawn_region["id"], stored_region["id"]]
