"""Malformed configurations and failed downloads of pretrained weights."""

import shutil
import traceback

import huggingface_hub
import pytest

from boxloop_model.errors import WeightsError
from boxloop_model.runtime.weights import find_weights

TOKEN = "hf_" + "x" * 34


@pytest.mark.parametrize("content", [b"", b'{"model_type": "de', b"[]", b"\xff\x00\xfe", b'{"id2label": {"a": "b"}}'])
def test_malformed_config_raises_weights_error(content, tmp_path):
    (tmp_path / "config.json").write_bytes(content)
    (tmp_path / "model.safetensors").touch()
    with pytest.raises(WeightsError, match=r"config\.json is not a valid configuration"):
        find_weights(str(tmp_path), None)


def test_a_copy_of_cached_weights_has_the_same_fingerprint(tmp_path):
    weights = find_weights("facebook/dinov2-small", None)
    shutil.copytree(weights.directory, tmp_path / "copy")
    assert find_weights(str(tmp_path / "copy"), None).fingerprint == weights.fingerprint


def test_hub_download_error_has_the_root_cause_and_no_token(monkeypatch):
    def fail_download(*_, **__):
        raise RuntimeError(f"request with {TOKEN} failed") from OSError(28, "No space left on device")

    monkeypatch.setattr(huggingface_hub, "snapshot_download", fail_download)
    with pytest.raises(WeightsError, match=r"caused by OSError: \[Errno 28\] No space left on device") as raised:
        find_weights("someone/some-model", None)
    assert TOKEN not in "".join(traceback.format_exception(raised.value))
