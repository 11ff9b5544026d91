"""Resamples maps between a whole image and the window around one object."""

import numpy as np
import torch
from PIL import Image
from torch import Tensor
from torch.nn import functional
from torchvision.ops import roi_align

from boxloop_model.data.boxes import Array, Size
from boxloop_model.data.outlines import Window

MARGIN_FRACTION = 0.15
MARGIN_PX = 2
MAX_SAMPLED_SIDE = 512


def compute_window(xyxy_px: Array, size: Size) -> Window:
    """Return a box with a margin, in whole pixels inside the image. Its mask is confined to that."""
    margins = MARGIN_FRACTION * (xyxy_px[2:] - xyxy_px[:2]) + MARGIN_PX
    start = np.clip(np.floor(xyxy_px[:2] - margins), 0, np.subtract(size, 1))
    stop = np.clip(np.ceil(xyxy_px[2:] + margins), start + 1, size)
    return int(start[0]), int(start[1]), int(stop[0]), int(stop[1])


def crop_maps(maps: Tensor, window: Window, image_size: Size, crop_size: Size) -> Tensor:
    """Sample `window` from maps of shape (channels, rows, columns) that stretch over the image."""
    scale = np.divide([maps.shape[2], maps.shape[1]], image_size)
    box = torch.tensor(window * np.tile(scale, 2), dtype=maps.dtype, device=maps.device)
    return roi_align(maps[None], [box[None]], crop_size[::-1], aligned=True)[0].cpu()


def crop_image(image: Image.Image, window: Window, crop_size: Size) -> Tensor:
    """Return the values from 0 to 1, shape (channels, rows, columns)."""
    pixels = np.atleast_3d(np.asarray(image.resize(crop_size, Image.Resampling.BILINEAR, window)))
    return torch.tensor(pixels, dtype=torch.float32).permute(2, 0, 1) / 255


def sample_window(logits: Tensor, window: Window, image_size: Size) -> Tensor:
    """Return a value for each pixel of `window`, from a map of shape (rows, columns) that stretches over the image."""
    width, height = get_window_size(window)
    crop_size = min(width, MAX_SAMPLED_SIDE), min(height, MAX_SAMPLED_SIDE)
    return resize_to_window(crop_maps(logits[None], window, image_size, crop_size)[0], window)


def resize_to_window(crop: Tensor, window: Window) -> Tensor:
    """Resize a map of shape (rows, columns) to one value per pixel of `window`."""
    return functional.interpolate(crop[None, None], get_window_size(window)[::-1], mode="bilinear")[0, 0]


def get_window_size(window: Window) -> Size:
    left, top, right, bottom = window
    return right - left, bottom - top
