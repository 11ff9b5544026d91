import numpy as np
import pytest
import torch
from PIL import Image
from transformers import AutoModelForObjectDetection

from boxloop_model.detectors.settings import DetectorSettings
from boxloop_model.features.network_inputs import normalize_pixels
from boxloop_model.features.proposers import Proposer
from boxloop_model.runtime.device import DeviceConfig
from boxloop_model.runtime.weights import find_weights

CPU = torch.device("cpu")


@pytest.mark.parametrize("dtype", [torch.float32, torch.bfloat16])
def test_proposer_agrees_with_the_unmodified_transformers_model(dtype, portrait_path):
    """bfloat16 is forced, with its attention function. A CPU may have to emulate it."""
    weights = find_weights(DetectorSettings().proposer, ("detr",))
    image = Image.open(portrait_path).resize((320, 384))
    pixels = torch.from_numpy(np.array(image))[None]
    with torch.inference_mode():
        proposer = Proposer(weights, DeviceConfig(CPU, dtype))
        actual = proposer(pixels, with_proposals=True).proposals.select_image(0)
        reference_model = weights.load(AutoModelForObjectDetection)
        expected = reference_model(normalize_pixels(pixels, DeviceConfig(CPU, torch.float32)))
    expected_probabilities = expected.logits[0].softmax(-1)[:, :-1]
    is_confident = expected_probabilities.amax(1) > 0.95
    assert is_confident.any()
    assert torch.allclose(actual.class_probabilities[is_confident], expected_probabilities[is_confident], atol=0.03)
    normalized_centers = (actual.xyxy_px[:, :2] + actual.xyxy_px[:, 2:]) / 2 / torch.tensor(image.size)
    assert torch.allclose(normalized_centers[is_confident], expected.pred_boxes[0, is_confident, :2], atol=0.01)
