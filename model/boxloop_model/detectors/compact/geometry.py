"""Selects the size to which every image is resized, and its tiles, from the sizes of the images and their boxes."""

import math
from collections.abc import Sequence
from typing import NamedTuple

import numpy as np

from boxloop_model.data.boxes import Size
from boxloop_model.data.dataset import LabeledImage
from boxloop_model.detectors.full.input_size import SizeConstraint, choose_input_size
from boxloop_model.features.tiling import DEFAULT_INPUT_SIDE_PX, TilingConfig, select_tiling

MIN_INPUT_SIDE_PX = 352
SMALL_OBJECT_QUANTILE = 0.1
SMALL_OBJECT_SIDE_PX = 16  # the input is only as large as it must be for the object at that quantile to have this side


class Geometry(NamedTuple):
    size: Size
    """Every image is resized to it. Without tiles, it is the backbone's input size."""
    tiling: TilingConfig
    """It applies to the resized image, so all images have the same tiles."""


def select_geometry(examples: Sequence[LabeledImage], input_side_px: int | None) -> Geometry:
    """Return the cheapest geometry that resolves the boxes. An explicit `input_side_px` is used without tiles."""
    image_sizes = [example.image.size for example in examples]
    tiling = select_tiling(examples)
    if input_side_px is None and tiling.tile_scale > 1:
        image_side_px = np.median([math.sqrt(width * height) for width, height in image_sizes])
        side_px = round(min(image_side_px, tiling.input_side_px * tiling.tile_scale))
        size = choose_input_size(image_sizes, side_px, SizeConstraint())
        if tiling.create_tiles(size):
            return Geometry(size, tiling)
    side_px = input_side_px or _select_input_side(examples)
    return Geometry(choose_input_size(image_sizes, side_px, SizeConstraint()), TilingConfig(side_px))


def _select_input_side(examples: Sequence[LabeledImage]) -> int:
    relative_areas = [
        area_px / math.prod(example.image.size) for example in examples for area_px in example.boxes.areas_px
    ]
    if not relative_areas:
        return DEFAULT_INPUT_SIDE_PX
    relative_side = math.sqrt(np.quantile(relative_areas, SMALL_OBJECT_QUANTILE))
    return round(min(max(SMALL_OBJECT_SIDE_PX / relative_side, MIN_INPUT_SIDE_PX), DEFAULT_INPUT_SIDE_PX))
