"""Settings from a .env file and from environment variables."""

from pathlib import Path

import pytest

from boxloop.settings import read_settings
from boxloop_model.errors import BoxloopError


def test_a_dotenv_file_with_a_bom_and_crlf_is_read():
    lines = ['LABEL_STUDIO_URL="http://host:8080/ls/"', "LABEL_STUDIO_API_KEY='abc '", "BOXLOOP_STRATEGY=confidence"]
    Path(".env").write_text("\r\n".join([*lines, "LOG_LEVEL=debug", "BASIC_AUTH_PASS=", "OTHER=1"]), "utf-8-sig")
    settings = read_settings()
    assert settings.label_studio_url == "http://host:8080/ls"
    assert settings.token == "abc"
    assert settings.strategy == "confidence"
    assert (settings.log_level, settings.basic_auth_pass) == ("DEBUG", None)
    assert "abc" not in repr(settings)


@pytest.mark.parametrize(
    ("name", "value"),
    [("LABEL_STUDIO_URL", "localhost:8080"), ("BOXLOOP_STRATEGY", "best"), ("LABEL_STUDIO_API_KEY", "Token s3cr3t")],
)
def test_an_invalid_setting_is_named_without_its_value(name, value, monkeypatch):
    monkeypatch.setenv(name, value)
    with pytest.raises(BoxloopError, match=f"{name} is wrong") as failure:
        read_settings()
    assert "s3cr3t" not in str(failure.value)
