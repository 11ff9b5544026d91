"""Loading damaged saved models."""

import json
import shutil
from pathlib import Path

import pytest
import safetensors.torch
import torch

from boxloop_model.errors import WeightsError

FIXTURES = Path(__file__).parents[2] / "fixtures" / "release-0.2.2"
MODEL_DIRECTORIES = {"quick": FIXTURES / "data/projects/1/versions/3", "full": FIXTURES / "full-model"}


@pytest.fixture
def copy_model(tmp_path):
    return lambda kind: shutil.copytree(MODEL_DIRECTORIES[kind], tmp_path / "model")


@pytest.mark.parametrize("kind", MODEL_DIRECTORIES)
@pytest.mark.parametrize("file_name", ["model.json", "weights.safetensors"])
@pytest.mark.parametrize("fraction", [0, 0.001, 0.9])
def test_truncated_file_raises_weights_error(kind, file_name, fraction, copy_model, low_step_trainer):
    path = copy_model(kind) / file_name
    path.write_bytes(path.read_bytes()[: int(path.stat().st_size * fraction)])
    with pytest.raises(WeightsError, match="train again"):
        low_step_trainer.load(path.parent)


@pytest.mark.parametrize(
    ("kind", "changes", "message"),
    [
        ("quick", {"thresholds": [0.3]}, "thresholds has 1 entries"),
        ("quick", {"pretrained_shares": []}, "pretrained_shares has 0 entries"),
        ("quick", {"labels": [{"name": "a"}], "thresholds": [0.3], "pretrained_shares": [0]}, "size mismatch"),
        ("quick", {"trial_count": 99}, "is missing"),
        ("quick", {"trial_count": 0}, "more trials"),
        ("quick", {"channels": None}, "describes no heads"),
        ("quick", {"channels": {"fine": 8}}, "KeyError"),
        ("quick", {"layout": {"frame_px": 0, "zoom": 1}}, "layout needs"),
        ("quick", {"detector": "retinanet"}, "class_count"),
        ("full", {"known": []}, "known has 0 entries"),
        ("full", {"size": [0, 0]}, "size must be positive"),
        ("full", {"config": None}, "model_type"),
        ("full", {"config": {"model_type": "unknown"}}, "unknown"),
    ],
)
def test_mismatched_metadata_raises_weights_error(kind, changes, message, copy_model, low_step_trainer):
    path = copy_model(kind) / "model.json"
    path.write_text(json.dumps(json.loads(path.read_text()) | changes))
    with pytest.raises(WeightsError, match=message):
        low_step_trainer.load(path.parent)


@pytest.mark.parametrize(("kind", "prefix"), [("quick", "heads."), ("quick", "trials."), ("full", "")])
@pytest.mark.parametrize("replacement", [None, torch.zeros(2, 5)], ids=["missing", "reshaped"])
def test_wrong_tensor_raises_weights_error_with_its_name(kind, prefix, replacement, copy_model, low_step_trainer):
    path = copy_model(kind) / "weights.safetensors"
    tensors = safetensors.torch.load(path.read_bytes())
    name = min(name for name in tensors if name.startswith(prefix))
    del tensors[name]
    safetensors.torch.save_file(tensors if replacement is None else tensors | {name: replacement}, path)
    with pytest.raises(WeightsError, match=name.removeprefix("heads.")):
        low_step_trainer.load(path.parent)
