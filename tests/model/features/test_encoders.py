import numpy as np
import torch

from boxloop_model.detectors.settings import DetectorSettings
from boxloop_model.features.encoders import Encoder
from boxloop_model.features.types import VIT_LAST
from boxloop_model.runtime.device import DeviceConfig
from boxloop_model.runtime.weights import find_weights
from support.images import create_shapes_example


def test_encoder_in_bfloat16_agrees_with_float32():
    weights = find_weights(DetectorSettings().encoder, ("dinov2",))
    image = create_shapes_example(100).image.get_pixels().resize((84, 56))
    pixels = torch.from_numpy(np.array(image))[None]
    with torch.inference_mode():
        expected = Encoder(weights, DeviceConfig(torch.device("cpu"), torch.float32))(pixels)[VIT_LAST]
        actual = Encoder(weights, DeviceConfig(torch.device("cpu"), torch.bfloat16))(pixels)[VIT_LAST]
    assert actual.dtype == torch.bfloat16
    assert torch.cosine_similarity(actual.float(), expected, dim=-1).min() > 0.98
