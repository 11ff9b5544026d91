"""Turns images into a batch on the device, and applies image transforms there."""

from collections.abc import Sequence

import numpy as np
import torch
from PIL import Image
from torch import Tensor
from torch.nn import functional

from boxloop_model.data.boxes import Array, Size
from boxloop_model.data.images import FILL_COLOR, ImageTransform, LazyImage
from boxloop_model.runtime.device import DeviceConfig


def read_resized_pixels(image: LazyImage, size: Size) -> Array:
    """Decode `image` and return it as uint8 RGB values with the shape (height, width, 3) of `size`."""
    return np.asarray(image.read().resize(size, Image.Resampling.BILINEAR))


def upload_images(pixel_arrays: Sequence[Array], device_config: DeviceConfig) -> Tensor:
    """Return results of `read_resized_pixels` as a float32 channels-last tensor of shape (images, 3, height, width)."""
    batch = torch.empty(len(pixel_arrays), *pixel_arrays[0].shape, dtype=torch.uint8, pin_memory=device_config.is_gpu)
    np.stack(pixel_arrays, out=batch.numpy())
    return batch.to(device_config.device, non_blocking=True).permute(0, 3, 1, 2).float()


def apply_transforms(
    pixels: Tensor, transforms: Sequence[ImageTransform], source_sizes: Sequence[Size], device_config: DeviceConfig
) -> Tensor:
    """Apply one transform to each image of `pixels`. The result has the same shape, (images, 3, height, width).

    `source_sizes` are the image sizes for which the transforms were created, before the images were resized.
    """
    height, width = pixels.shape[2:]
    affines = [
        transform.compute_sampling_matrix(size) for transform, size in zip(transforms, source_sizes, strict=True)
    ]
    grid = _create_sampling_grid(device_config.upload(torch.from_numpy(np.array(affines, np.float32))), width, height)
    # grid_sample pads with 0, so the fill color is subtracted before it and added at the end.
    fill_color = device_config.upload(torch.tensor(FILL_COLOR, dtype=torch.float32))[:, None, None]
    transformed = functional.grid_sample(pixels - fill_color, grid, align_corners=False)
    for image_pixels, transform in zip(transformed, transforms, strict=True):
        for cutout_box_px in transform.cutout_boxes_px:
            xyxy_normalized = np.divide(cutout_box_px, transform.size * 2)
            left, top, right, bottom = np.rint(xyxy_normalized * (width, height, width, height)).astype(int)
            image_pixels[:, top:bottom, left:right] = 0
    return (transformed + fill_color).contiguous(memory_format=torch.channels_last)


def _create_sampling_grid(affines: Tensor, width: int, height: int) -> Tensor:
    """Return the source coordinates of each output pixel, shape (images, height, width, 2), from −1 to 1.

    `affines` has the shape (images, 2, 3).
    """
    x_centers = (torch.arange(width, device=affines.device) * 2 + 1) / width - 1
    y_centers = (torch.arange(height, device=affines.device) * 2 + 1) / height - 1
    x_terms = x_centers[:, None] * affines[:, None, :, 0] + affines[:, None, :, 2]
    y_terms = y_centers[:, None] * affines[:, None, :, 1]
    return x_terms[:, None] + y_terms[:, :, None]
