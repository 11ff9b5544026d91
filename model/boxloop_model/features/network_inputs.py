"""Input normalization for the frozen networks."""

import torch
from torch import Tensor

from boxloop_model.runtime.device import DeviceConfig
from boxloop_model.runtime.normalization import IMAGENET_MEAN, IMAGENET_STD

PIXEL_MEAN = torch.tensor(IMAGENET_MEAN) * 255
PIXEL_STD = torch.tensor(IMAGENET_STD) * 255


def normalize_pixels(pixels: Tensor, device_config: DeviceConfig) -> Tensor:
    """Standardize RGB values from 0 to 255, shape (images, height, width, 3).

    The result has shape (images, 3, height, width), and the device and dtype of `device_config`.
    """
    mean = device_config.upload(PIXEL_MEAN)
    std = device_config.upload(PIXEL_STD)
    standardized = (device_config.upload(pixels) - mean) / std
    return standardized.permute(0, 3, 1, 2).to(device_config.dtype)
