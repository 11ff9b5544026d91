"""A small network that corrects the segmenter's mask of a box towards the way that a project draws its objects."""

from typing import NamedTuple

import torch
from torch import Tensor, nn
from torch.nn import functional

from boxloop_model.data.boxes import Array, Size
from boxloop_model.data.images import LazyImage
from boxloop_model.data.outlines import Window
from boxloop_model.detectors.segmentation.crops import (
    compute_window,
    crop_image,
    crop_maps,
    get_window_size,
)
from boxloop_model.features.segmenter import Prompt, Segmenter

CROP_SIDE = 32
CROP_SIZE = (CROP_SIDE, CROP_SIDE)
FEATURE_CHANNELS = 32
"""Those of the segmenter's finest map."""
APPEARANCE_CHANNELS = 1 + 3 + FEATURE_CHANNELS
"""The segmenter's logits, the colors and its features. Two channels of coordinates follow."""
HIDDEN_CHANNELS = 24
DILATIONS = (1, 2, 4, 8, 1)
MAX_LOGIT = 4.0
"""The segmenter's logits are clamped to this, so that a correction can overrule them."""
MIN_CONTRAST = 0.02


class PromptedObject(NamedTuple):
    """The segmenter's output for one box."""

    window: Window
    logits: Tensor
    """Over the whole image, shape (rows, columns)."""
    head_input: Tensor
    """Over `window`, shape (APPEARANCE_CHANNELS + 2, CROP_SIDE, CROP_SIDE)."""
    class_index: int
    image_size: Size


class RegionHead(nn.Module):
    """Returns a term that is added to the segmenter's clamped logits. Untrained, it is zero."""

    def __init__(self, class_count: int) -> None:
        super().__init__()
        self.projection = nn.Conv2d(APPEARANCE_CHANNELS + 2, HIDDEN_CHANNELS, 1)
        self.class_biases = nn.Parameter(torch.zeros(class_count, HIDDEN_CHANNELS, 1, 1))
        self.blocks = nn.ModuleList(
            nn.Conv2d(HIDDEN_CHANNELS, HIDDEN_CHANNELS, 3, padding=dilation, dilation=dilation)
            for dilation in DILATIONS
        )
        self.output = nn.Conv2d(HIDDEN_CHANNELS, 1, 1, bias=False)
        nn.init.zeros_(self.output.weight)

    def forward(self, inputs: Tensor, classes: Tensor) -> Tensor:
        """Map a batch of `head_input` and class indices to corrections of shape (objects, CROP_SIDE, CROP_SIDE)."""
        hidden = self.projection(inputs) + self.class_biases[classes]
        for block in self.blocks:
            hidden = hidden + block(functional.relu(hidden))
        return MAX_LOGIT * self.output(functional.relu(hidden))[:, 0]


def prompt_with_box(segmenter: Segmenter, image: LazyImage, xyxy_px: Array, class_index: int) -> PromptedObject:
    window = compute_window(xyxy_px, image.size)
    logits = segmenter.decode(image, Prompt(xyxy_px)).logits
    colors = crop_image(image.get_pixels(), window, CROP_SIZE)
    channels = [
        crop_maps(logits, window, image.size, CROP_SIZE).clamp(-MAX_LOGIT, MAX_LOGIT) / MAX_LOGIT,
        (colors - colors.mean(dim=(1, 2), keepdim=True)) / (colors.std(dim=(1, 2), keepdim=True) + MIN_CONTRAST),
        crop_maps(segmenter.get_feature_maps(image)[0][0], window, image.size, CROP_SIZE),
        _compute_box_coordinates(xyxy_px, window),
    ]
    return PromptedObject(window, logits[0], torch.cat(channels), class_index, image.size)


def _compute_box_coordinates(xyxy_px: Array, window: Window) -> Tensor:
    """Return the x and y of each cell, which are −1 and 1 at the box's sides, shape (2, CROP_SIDE, CROP_SIDE)."""
    fractions = (torch.arange(CROP_SIDE) + 0.5) / CROP_SIDE
    axes = []
    for start, length, low, high in zip(window[:2], get_window_size(window), xyxy_px[:2], xyxy_px[2:], strict=True):
        axes.append((2 * (start + fractions * length) - float(low + high)) / max(float(high - low), 1))
    return torch.stack(torch.meshgrid(*axes, indexing="xy"))
