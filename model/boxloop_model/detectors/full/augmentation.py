"""Training augmentation for the full detectors: random scale, translation, horizontal flip and saturation."""

import math
import random
from collections.abc import Sequence
from typing import NamedTuple

import numpy as np
import torch
from torch import Tensor

from boxloop_model.data.boxes import Array, Size
from boxloop_model.data.dataset import LabeledImage
from boxloop_model.data.transforms import ImageTransform, create_crop
from boxloop_model.detectors.full.network import Network, Target
from boxloop_model.detectors.full.preprocessing import apply_transforms, upload_images
from boxloop_model.runtime.device import DeviceConfig

MIN_VISIBLE_AREA_FRACTION = 0.3  # of a box that the crop truncates
MIN_TARGET_SIDE_PX = 1.0
SATURATION_RANGE = (0.5, 1.5)


class DecodedExample(NamedTuple):
    example: LabeledImage
    pixels: Array
    """The image at the network's input size, shape (height, width, 3)."""


class TrainingBatch(NamedTuple):
    inputs: Tensor
    """Normalized pixels, shape (images, 3, height, width)."""
    targets: list[Target]


def create_augmented_batch(network: Network, decoded: Sequence[DecodedExample], rng: random.Random) -> TrainingBatch:
    device_config = network.device_config
    size = network.config.size
    crops = [create_random_crop(size, network.training_config.max_log_scale, rng) for _ in decoded]
    targets = [
        _create_target(item.example, crop, size, device_config) for item, crop in zip(decoded, crops, strict=True)
    ]
    pixels = upload_images([item.pixels for item in decoded], device_config)
    pixels = apply_transforms(pixels, crops, [size] * len(crops), device_config)
    pixels = _jitter_saturation(pixels, rng, device_config)
    inputs = network.normalize(pixels).contiguous(memory_format=torch.channels_last)
    return TrainingBatch(inputs, targets)


def create_random_crop(size: Size, max_log_scale: float, rng: random.Random) -> ImageTransform:
    """Return a randomly flipped crop with the aspect ratio of `size`. A crop larger than the image is padded."""
    width, height = size
    scale = math.exp(rng.uniform(-max_log_scale, max_log_scale))
    crop_width = round(width * scale)
    crop_height = round(height * scale)
    left = round(rng.random() * (width - crop_width))
    top = round(rng.random() * (height - crop_height))
    return create_crop((left, top, left + crop_width, top + crop_height), flipped=rng.random() < 0.5)


def _create_target(example: LabeledImage, crop: ImageTransform, size: Size, device_config: DeviceConfig) -> Target:
    boxes = example.boxes.resize(example.image.size, size)
    boxes = crop.map_boxes(boxes, MIN_VISIBLE_AREA_FRACTION).resize(crop.size, size)
    top_left_px = boxes.xyxy_px[:, :2]
    xyxy_px = np.hstack([top_left_px, top_left_px + np.maximum(boxes.wh_px, MIN_TARGET_SIDE_PX)])
    return Target(
        xyxy_px=device_config.upload(torch.from_numpy(xyxy_px)),
        classes=device_config.upload(torch.from_numpy(boxes.classes)),
        unannotated_classes=example.unannotated_classes,
    )


def _jitter_saturation(pixels: Tensor, rng: random.Random, device_config: DeviceConfig) -> Tensor:
    factors = torch.tensor([rng.uniform(*SATURATION_RANGE) for _ in range(len(pixels))])
    grayscale = pixels.mean(1, keepdim=True)
    return torch.lerp(grayscale, pixels, device_config.upload(factors)[:, None, None, None]).clamp(0, 255)
