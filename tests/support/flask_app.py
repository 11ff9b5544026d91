"""The server's Flask application with a test client, without Label Studio."""

from unittest.mock import Mock

from werkzeug.datastructures import Authorization

from boxloop.server.app import create_app
from boxloop.server.auth import Authenticator
from boxloop.server.metrics import add_metrics
from support.label_studio import SHAPES_CONFIG

SETUP_BODY = {"project": "4.1000", "schema": SHAPES_CONFIG}
ANONYMOUS = {"Authorization": ""}


def create_authenticator(allows_registration=True):
    return Authenticator("user", "pass", "secret", allows_registration)


def create_client(data, allows_registration=True, predictor=None):
    """Return a client that sends the login, unless a request passes `auth` or `headers=ANONYMOUS`."""
    authenticator = create_authenticator(allows_registration)
    app = create_app(data, authenticator, predictor or Mock())
    add_metrics(app, data, count_waiting_jobs=lambda: 0)
    client = app.test_client()
    login = Authorization("basic", {"username": authenticator.user, "password": authenticator.password})
    client.environ_base["HTTP_AUTHORIZATION"] = login.to_header()
    return client


def assert_status(response, expected_status):
    """Check the status code, that the status line is ASCII, and that only an error has the key `error`."""
    assert response.status_code == expected_status
    assert response.status.isascii()
    assert ("error" in response.json) == (expected_status != 200)
