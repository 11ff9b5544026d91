"""The input size of a full detector: the mean aspect ratio of the images, within the architecture's constraints."""

import math
from collections.abc import Sequence
from typing import Any, NamedTuple

import numpy as np

from boxloop_model.data.boxes import Size

MAX_INPUT_ASPECT_RATIO = 4.0
BACKBONE_STRIDE_PX = 32  # of the last level of a convolutional backbone


class SizeConstraint(NamedTuple):
    multiple_px: int = BACKBONE_STRIDE_PX
    """Width and height must be multiples of this."""
    is_square: bool = False


def get_size_constraint(transformers_config: dict[str, Any] | None) -> SizeConstraint:
    """Return the constraint of a transformers model, or of a torchvision detector if the configuration is None."""
    if transformers_config is None:
        return SizeConstraint()
    backbone_config = transformers_config.get("backbone_config") or transformers_config
    patch_sides_px = np.ravel(backbone_config.get("patch_size") or 1).tolist()  # from a number or a pair
    patch_px = math.lcm(*patch_sides_px)
    match backbone_config.get("model_type"):
        case "lw_detr_vit":  # `num_windows` counts all attention windows
            return SizeConstraint(patch_px * math.isqrt(backbone_config["num_windows"]))
        case "rf_detr_dinov2":  # it counts those of one side, and the partition is only correct on a square grid
            return SizeConstraint(patch_px * backbone_config["num_windows"], is_square=True)
    feature_strides_px = transformers_config.get("feat_strides") or ()
    return SizeConstraint(math.lcm(BACKBONE_STRIDE_PX, patch_px, *feature_strides_px))


def choose_input_size(image_sizes: Sequence[Size], side_px: int, constraint: SizeConstraint) -> Size:
    """Return the allowed size that is nearest to an area of `side_px` squared with the images' mean aspect ratio."""
    aspect_ratio = 1.0
    if image_sizes and not constraint.is_square:
        aspect_ratio = math.exp(np.mean([math.log(width / height) for width, height in image_sizes]))
    aspect_ratio = min(max(aspect_ratio, 1 / MAX_INPUT_ASPECT_RATIO), MAX_INPUT_ASPECT_RATIO)
    width_factor = math.sqrt(aspect_ratio)
    width = _round_to_multiple(side_px * width_factor, constraint.multiple_px)
    height = _round_to_multiple(side_px / width_factor, constraint.multiple_px)
    return width, height


def _round_to_multiple(length_px: float, multiple_px: int) -> int:
    return max(1, round(length_px / multiple_px)) * multiple_px
