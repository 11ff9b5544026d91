"""The real waitress server under large bodies and blocked predictions. Label Studio gives /health one second."""

import json
import os
import re
import threading
from concurrent.futures import ThreadPoolExecutor
from contextlib import contextmanager
from pathlib import Path
from types import SimpleNamespace
from unittest.mock import Mock

import httpx
import pytest

from boxloop.server.app import create_app
from boxloop.server.auth import Authenticator
from boxloop.server.bodies import MAX_BODY_BYTES
from boxloop.server.calls import MAX_TASK_COUNT
from boxloop.server.predictor import MAX_WAITING_REQUESTS
from boxloop.server.run import create_http_server
from support.deployment import run_periodically
from support.label_studio import SHAPES_CONFIG
from support.processes import run_server, wait_until

LOGIN = ("boxloop", "password")
MAX_MEMORY_GROWTH_MB = 250
SERIALIZED_TASK = {
    "data": {"image": "/data/upload/4/072de5ab-image.jpg"},
    "meta": {},
    "created_at": "2027-01-04T21:56:00.000000Z",
    "updated_at": "2027-01-04T21:56:00.000000Z",
    "is_labeled": False,
    "project": 4,
    "annotations": [],
    "predictions": [{"result": [{"value": {"x": 1.25, "y": 2.5, "width": 30.75, "height": 40.0}}] * 11}],
}


def create_http_client(url):
    return httpx.Client(base_url=url, auth=LOGIN, headers={"Content-Type": "application/json"}, timeout=120)


def build_body(template, item, size_bytes=MAX_BODY_BYTES - 1000):
    """Return `template` with its `%s` replaced by about `size_bytes` of comma-separated copies of `item`."""
    item_count = size_bytes // (len(item) + 1) + 1
    return template % (item + (b"," + item) * (item_count - 1))


def read_peak_memory_mb(process):
    status = Path(f"/proc/{process.pid}/status").read_text()
    peak_kilobytes = int(re.search(r"VmHWM:\s*(\d+)", status)[1])
    return peak_kilobytes / 1024


def read_cpu_seconds(process):
    fields = Path(f"/proc/{process.pid}/stat").read_text().rpartition(")")[2].split()
    user_ticks, system_ticks = map(int, fields[11:13])
    return (user_ticks + system_ticks) / os.sysconf("SC_CLK_TCK")


@contextmanager
def measure_health_latencies(url, process):
    """Yield the CPU seconds that the server spends during each /health call: its latency on an idle machine."""
    latencies = []
    with create_http_client(url) as client:

        def measure_latency():
            start_seconds = read_cpu_seconds(process)
            client.get("/health").raise_for_status()
            latencies.append(read_cpu_seconds(process) - start_seconds)

        with run_periodically(measure_latency, lambda: 0.05):
            yield latencies


def test_large_bodies_take_bounded_memory_and_do_not_block_health(monkeypatch):
    monkeypatch.setenv("LABEL_STUDIO_API_KEY", "token")
    monkeypatch.setenv("BASIC_AUTH_PASS", LOGIN[1])
    monkeypatch.setenv("BOXLOOP_ENCODER", str(Path.cwd()))  # no weights are loaded
    with (
        run_server() as (url, process),
        create_http_client(url) as client,
        measure_health_latencies(url, process) as latencies,
    ):
        initial_memory_mb = read_peak_memory_mb(process)

        response = client.post("/predict", content=build_body(b'{"project":4,"tasks":[%s]}', b'{"id":1}'))
        assert response.status_code == 413
        assert f"more than {MAX_TASK_COUNT:,} tasks" in response.json()["error"]

        wide_task = build_body(b'{"project":4,"tasks":[{"id":1,"data":{"values":[%s]}}]}', b"[]")
        assert client.post("/predict", content=wide_task).json() == {"results": [[]]}

        event = build_body(b'{"action":"TASKS_CREATED","tasks":[%s],"project":{"id":4}}', b"{}")
        assert client.post("/webhook", content=event).status_code == 200

        setup = b'{"project":4,"schema":' + json.dumps(SHAPES_CONFIG).encode() + b',"extra_params":[%s]}'
        assert client.post("/setup", content=build_body(setup, b"{}", 15 * 2**20)).status_code == 200
        assert client.post("/setup", content=build_body(setup, b"{}", 17 * 2**20)).status_code == 413

        task = json.dumps(SERIALIZED_TASK | {"id": 1}).encode()
        response = client.post("/predict", content=b'{"project":4,"tasks":[%s]}' % b",".join([task] * 50_000))
        assert response.json() == {"results": [[]] * 50_000}

        memory_growth_mb = read_peak_memory_mb(process) - initial_memory_mb
    assert memory_growth_mb < MAX_MEMORY_GROWTH_MB
    assert max(latencies) < 1


@pytest.fixture
def blocked_server(data):
    """A server whose predictor blocks every call until `is_released` is set."""
    data.get_project(4).versions.set_current(1)
    state = SimpleNamespace(calls=[], is_released=threading.Event())

    def predict(*arguments):
        state.calls.append(arguments)
        state.is_released.wait(120)
        return [{"result": []}]

    app = create_app(data, Authenticator(*LOGIN, "secret"), Mock(predict=predict))
    http_server = create_http_server(app, "127.0.0.1", 0)
    state.url = f"http://127.0.0.1:{http_server.effective_port}"
    threading.Thread(target=http_server.run, daemon=True).start()
    yield state
    state.is_released.set()
    http_server.task_dispatcher.shutdown()
    http_server.trigger.pull_trigger(http_server.close)  # in the server's own thread


def test_health_and_setup_get_a_thread_while_all_prediction_slots_wait(blocked_server):
    body = {"project": 4, "tasks": [{"id": 1}]}
    with create_http_client(blocked_server.url) as client, ThreadPoolExecutor(MAX_WAITING_REQUESTS) as callers:
        responses = [callers.submit(client.post, "/predict", json=body) for _ in range(MAX_WAITING_REQUESTS)]
        try:
            wait_until(lambda: len(blocked_server.calls) == MAX_WAITING_REQUESTS, 60)
            assert client.get("/health", timeout=20).status_code == 200
            assert client.post("/setup", json={"project": 4, "schema": SHAPES_CONFIG}, timeout=20).status_code == 200
            assert not any(response.done() for response in responses)
        finally:
            blocked_server.is_released.set()
    assert [response.result().json() for response in responses] == [
        {"results": [{"result": []}]}
    ] * MAX_WAITING_REQUESTS
