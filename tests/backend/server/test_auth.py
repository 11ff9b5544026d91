"""The credentials that each route requires."""

import pytest

from support.flask_app import ANONYMOUS, SETUP_BODY, assert_status, create_client


@pytest.mark.parametrize(
    ("path", "options", "expected_status"),
    [
        ("/setup", {"headers": ANONYMOUS}, 401),
        ("/setup", {"auth": ("user", "wröng")}, 401),
        ("/setup", {"headers": ANONYMOUS | {"X-Secret": "secret"}}, 401),
        ("/setup", {"headers": {"Host": "boxloop:9090"}}, 200),
        ("/webhook", {"json": {}, "headers": ANONYMOUS}, 401),
        ("/webhook", {"json": {}, "headers": ANONYMOUS | {"X-Secret": "secret"}}, 200),
    ],
)
def test_response_status_with_a_password_set(data, path, options, expected_status):
    client = create_client(data, allows_registration=False)
    assert_status(client.post(path, **{"json": SETUP_BODY} | options), expected_status)


@pytest.mark.parametrize("host", ["localhost", "127.0.0.1:9090", "host.docker.internal", "boxloop.example"])
def test_default_settings_require_a_credential_for_any_host(data, host):
    client = create_client(data)
    client.application.add_url_rule("/new", "new", lambda: "a route without a policy")
    headers = ANONYMOUS | {"Host": host}
    body = {"project": 4, "tasks": [], "action": "START_TRAINING"}
    responses = [client.get(path, headers=headers) for path in ("/versions", "/metrics", "/new")]
    responses += [client.post(path, json=body, headers=headers) for path in ("/predict", "/webhook")]
    assert [response.status_code for response in responses] == [401] * 5
    assert data.get_project(4).job_state.get_triggers() == {}
