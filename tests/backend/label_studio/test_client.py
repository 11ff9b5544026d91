"""Retries of Label Studio's API. A stub server sends the statuses that a rate limiter or a gateway would."""

import threading
from datetime import UTC, datetime, timedelta
from email.utils import format_datetime
from types import SimpleNamespace

import pytest
from werkzeug import Request, Response
from werkzeug.serving import make_server

from boxloop.label_studio import client
from boxloop.label_studio.client import LabelStudioClient, LabelStudioError


@pytest.fixture
def api(monkeypatch):
    """A server that responds with the (status, Retry-After) pairs in `responses`, and then with status 200."""
    stub = SimpleNamespace(responses=[], delays=[])

    @Request.application
    def respond(_):
        status, retry_after = stub.responses.pop(0) if stub.responses else (200, "")
        return Response('{"access": "token"}', status, {"Retry-After": retry_after})

    monkeypatch.setattr(client, "time", SimpleNamespace(sleep=stub.delays.append, monotonic=lambda: 1.0))
    server = make_server("127.0.0.1", 0, respond)
    threading.Thread(target=server.serve_forever, args=(0.01,), daemon=True).start()
    stub.client = LabelStudioClient(f"http://127.0.0.1:{server.port}", "token")
    yield stub
    server.shutdown()
    server.server_close()


@pytest.mark.parametrize(
    ("method", "responses", "expected_delays"),
    [
        ("POST", [(429, "3"), (429, "soon"), (429, "-1")], [3, 1, 2]),
        ("GET", [(502, ""), (503, "7"), (504, "")], [0.5, 7, 2]),
        ("DELETE", [(504, ""), (404, "")], [0.5]),
    ],
)
def test_transient_statuses_are_retried(api, method, responses, expected_delays):
    api.responses = list(responses)
    assert api.client.call(method, "/api/x") == {"access": "token"}
    assert api.delays == expected_delays


@pytest.mark.parametrize(
    ("method", "responses", "expected_delays"),
    [
        ("POST", [(503, "")], []),
        ("GET", [(500, "")], []),
        ("DELETE", [(404, "")], []),
        ("GET", [(429, "3600")], []),
        ("GET", [(429, "30")] * 3, [30, 30]),
        ("GET", [(429, "")] * 6, [0.5, 1, 2, 4, 8]),
    ],
)
def test_retries_are_bounded(api, method, responses, expected_delays):
    api.responses = list(responses)
    with pytest.raises(LabelStudioError) as failure:
        api.client.call(method, "/api/x")
    assert (failure.value.status, api.delays) == (responses[-1][0], expected_delays)


def test_a_rate_limited_token_refresh_waits_until_the_retry_after_date(api):
    api.responses = [(429, format_datetime(datetime.now(UTC) + timedelta(seconds=60), usegmt=True))]
    assert LabelStudioClient(api.client.url, "a.personal.token").call("POST", "/api/x") == {"access": "token"}
    assert api.delays == [pytest.approx(50, abs=10)]


def test_streams_are_not_retried(api):
    api.responses = [(429, "1")]
    with api.client.stream("GET", "/data/x") as response:
        assert (response.status_code, api.delays) == (429, [])
