import pytest

from boxloop_model.utils.error_causes import format_cause


@pytest.mark.parametrize(
    ("message", "expected"),
    [
        ("Illegal header value b'Bearer secret\\n'", "Illegal header value b'Bearer ***"),
        ("proxy http://user:p@ss@proxy.test:3128 refused", "proxy http://***@proxy.test:3128 refused"),
        ("403 for https://cdn.test/file?Signature=secret again", "403 for https://cdn.test/file?*** again"),
        ("token custom-secret is\ninvalid.", "token *** is invalid"),
        ("Is the disk full? Check it", "Is the disk full? Check it"),
    ],
)
def test_credentials_are_redacted(message, expected, monkeypatch):
    monkeypatch.setenv("HF_TOKEN", "custom-secret")
    assert format_cause(OSError(message)) == f"OSError: {expected}"
