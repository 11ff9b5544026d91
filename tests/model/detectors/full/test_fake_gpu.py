"""Runs the batched code on fake CUDA tensors, which need no GPU.

They raise an error if devices are mixed, if a value is read on the host, or if a shape depends on values.
"""

import pytest
import torch
from torch._subclasses.fake_tensor import FakeTensorMode
from torch.fx.experimental.symbolic_shapes import ShapeEnv

from boxloop_model.data.box_batch import BoxBatch
from boxloop_model.detectors import create_trainer
from boxloop_model.detectors.full.preprocessing import apply_transforms
from boxloop_model.detectors.settings import DetectorSettings
from boxloop_model.runtime.device import DeviceConfig
from boxloop_model.strategies.cald import Cald
from boxloop_model.strategies.cald.consistency import compute_stage_one
from boxloop_model.utils.cache import NoCache
from support.images import SHAPE_LABELS, create_shapes_example
from support.random_weights import write_random_backbone, write_random_detr

GPU = DeviceConfig(torch.device("cuda:0"), torch.float32)
EXAMPLE = create_shapes_example(0)
IMAGE = EXAMPLE.image
AUGMENTATIONS = Cald().create_augmentations(IMAGE, EXAMPLE.boxes)


@pytest.fixture(autouse=True)
def upload_without_pinning(monkeypatch):
    """Pinned memory needs a real GPU."""
    monkeypatch.setattr(DeviceConfig, "upload", lambda self, tensor: torch.empty_like(tensor, device=self.device))


def create_network(detector_name, directory):
    if detector_name == "detr":
        settings = DetectorSettings(detector=write_random_detr(directory), image_size=128, device="cpu")
    else:
        checkpoint = write_random_backbone(detector_name, directory / "backbone.safetensors")
        settings = DetectorSettings(detector=detector_name, checkpoint=checkpoint, image_size=128, device="cpu")
    return create_trainer(settings, NoCache()).train(SHAPE_LABELS, []).network


def create_fake_copies(named_tensors):
    return {name: torch.empty(tensor.shape, dtype=tensor.dtype, device=GPU.device) for name, tensor in named_tensors}


@pytest.mark.parametrize("detector_name", ["faster-rcnn", "retinanet", "ssd", "detr"])
def test_augmentation_and_prediction_stay_on_the_gpu(detector_name, tmp_path):
    network = create_network(detector_name, tmp_path)
    network.device_config = GPU
    width, height = network.config.size
    # torchvision's MultiScaleRoIAlign splits the proposals by level, so Faster R-CNN has shapes that depend on values.
    shape_env = ShapeEnv() if detector_name == "faster-rcnn" else None
    with FakeTensorMode(allow_non_fake_inputs=True, shape_env=shape_env, static_shapes=True):
        tensors = create_fake_copies([*network.named_parameters(), *network.named_buffers()])
        pixels = torch.empty(len(AUGMENTATIONS), 3, height, width, device=GPU.device)
        pixels = apply_transforms(pixels, AUGMENTATIONS, [IMAGE.size] * len(AUGMENTATIONS), GPU)
        class_mask = torch.ones(len(SHAPE_LABELS), device=GPU.device)
        boxes = torch.func.functional_call(network, tensors, (pixels, class_mask)).boxes
    assert (boxes.xyxy_px.device, len(boxes.xyxy_px)) == (GPU.device, len(AUGMENTATIONS))


def test_cald_scoring_stays_on_the_gpu():
    def create_predictions(row_count):
        return BoxBatch(*(torch.empty(row_count, 100, columns, device=GPU.device) for columns in (4, 3)))

    with FakeTensorMode(allow_non_fake_inputs=True):
        augmented = create_predictions(2 * len(AUGMENTATIONS))
        result = compute_stage_one(create_predictions(2), augmented, [AUGMENTATIONS] * 2, beta=1.3)
    assert (result.metrics.device, result.metrics.shape, result.peak_scores.shape) == (GPU.device, (2,), (2, 3))
