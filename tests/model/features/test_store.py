"""An encoder that cannot be used raises an error that names the cause."""

import json
import shutil

import pytest

from boxloop_model.detectors import create_trainer
from boxloop_model.detectors.settings import DetectorSettings
from boxloop_model.errors import WeightsError
from boxloop_model.runtime.weights import find_weights
from boxloop_model.utils.cache import NoCache


def load_encoder(source):
    create_trainer(DetectorSettings(encoder=str(source)), NoCache()).warm_up()


def test_missing_encoder_raises_weights_error(tmp_path):
    with pytest.raises(WeightsError, match="could not be downloaded"):
        load_encoder(tmp_path / "no" / "such" / "directory")


def test_encoder_of_another_model_type_raises_weights_error():
    with pytest.raises(WeightsError, match="is a detr model"):
        load_encoder(DetectorSettings().proposer)


def test_encoder_with_missing_tensors_raises_weights_error(tmp_path):
    weights = find_weights(DetectorSettings().encoder, ("dinov2",))
    config_path = shutil.copytree(weights.directory, tmp_path / "encoder") / "config.json"
    additional_layer = {"num_hidden_layers": 13, "out_features": None, "out_indices": None, "stage_names": None}
    config_path.write_text(json.dumps(json.loads(config_path.read_text()) | additional_layer))
    with pytest.raises(WeightsError, match="lack"):
        load_encoder(config_path.parent)
