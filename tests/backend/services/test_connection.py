"""The explanations of Label Studio's backend errors. Connecting itself needs Label Studio."""

import pytest

from boxloop.label_studio.client import LabelStudioError
from boxloop.services.connection import explain_backend_error, explain_unreachable_backend

URL = "http://127.0.0.1:9090"


@pytest.mark.parametrize(
    ("message", "expected_text"),
    [
        ("URL resolves to a reserved network address", "ML_BLOCK_LOCAL_IP=false"),
        ("Can't connect to ML backend, health check failed.", f"cannot reach boxloop at {URL}"),
        ("401 Client Error: The password is wrong. for url: /setup", "Label Studio's call: The password is wrong."),
        ("Another cause", "Another cause"),
    ],
)
def test_a_rejected_backend_is_explained(message, expected_text):
    assert expected_text in str(explain_backend_error(LabelStudioError(message, 400), URL))


@pytest.mark.parametrize(
    ("message", "expected_text"),
    [
        ("URL resolves to a reserved network address", "ML_BLOCK_LOCAL_IP=false"),
        (None, f"cannot reach boxloop at {URL}"),
    ],
)
def test_an_unreachable_backend_is_explained(message, expected_text):
    assert expected_text in str(explain_unreachable_backend({"url": URL, "error_message": message}))
