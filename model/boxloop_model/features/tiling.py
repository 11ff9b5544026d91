"""The networks' input size and the division of large images into tiles, chosen from the sizes of the labeled boxes.

Every image and every tile is resized to an input of a fixed area. The "side" of a box or an image is the side of a
square with the same area.
"""

import math
from collections.abc import Sequence
from dataclasses import dataclass
from typing import Annotated

import numpy as np
from pydantic import with_config

from boxloop_model.data import transforms
from boxloop_model.data.boxes import Size
from boxloop_model.data.dataset import LabeledImage
from boxloop_model.utils.stored_keys import ALIAS_CONFIG, store_as

DEFAULT_INPUT_SIDE_PX = 554  # the area of 640×480
SMALL_INPUT_SIDE_PX = 444  # the area of 512×384
INPUT_MULTIPLE_PX = 32
MAX_ASPECT_RATIO = 8.0  # a longer image is distorted to this ratio

# Object sides in an input of the default size.
LARGE_OBJECT_PX = 130  # if nearly all objects are larger, the small input size is sufficient
SMALL_OBJECT_PX = 9  # if a third of the objects are smaller, images are tiled
TILED_OBJECT_PX = 13  # the side to which tiling enlarges those objects

MAX_TILE_SCALE = 8.0
MIN_EFFECTIVE_TILE_SCALE = 1.2  # an image whose tiles would be enlarged by less is not tiled
MAX_UPSCALING = 2.0  # resizing a tile by more would add no detail
TILE_OVERLAP = 0.15  # as a fraction of a tile's side


@with_config(ALIAS_CONFIG)
@dataclass(frozen=True)
class TilingConfig:
    input_side_px: Annotated[int, store_as("frame_px")] = DEFAULT_INPUT_SIDE_PX
    tile_scale: Annotated[float, store_as("zoom")] = 1.0
    """How many times larger an object is in a tile's input than in the whole image's. 1 means no tiles."""

    def compute_input_size(self, image_size: Size) -> Size:
        """Return the size to which an image or a tile is resized. Both sides are multiples of `INPUT_MULTIPLE_PX`."""
        width, height = image_size
        aspect_ratio = min(max(width / height, 1 / MAX_ASPECT_RATIO), MAX_ASPECT_RATIO)
        stretch = math.sqrt(aspect_ratio)
        blocks_per_side = self.input_side_px / INPUT_MULTIPLE_PX
        column_count = round(blocks_per_side * stretch)
        row_count = round(blocks_per_side / stretch)
        return column_count * INPUT_MULTIPLE_PX, row_count * INPUT_MULTIPLE_PX

    def create_tiles(self, image_size: Size) -> list[transforms.ImageTransform]:
        """Return overlapping crops that cover the image, row by row, or none if the image needs no tiles."""
        width, height = image_size
        image_side_px = math.sqrt(width * height)
        tile_side_px = max(image_side_px / self.tile_scale, self.input_side_px / MAX_UPSCALING)
        if tile_side_px > image_side_px / MIN_EFFECTIVE_TILE_SCALE:
            return []
        return [
            transforms.create_crop((left, top, right, bottom))
            for top, bottom in _compute_tile_intervals(height, tile_side_px)
            for left, right in _compute_tile_intervals(width, tile_side_px)
        ]


def select_tiling(examples: Sequence[LabeledImage], current: TilingConfig | None = None) -> TilingConfig:
    """Return the configuration that suits the box sizes in `examples`.

    A change requires encoding every image again, so `current` is kept if it suits boxes of 0.8 to 1.25 times the size.
    """
    relative_sides = [
        np.sqrt(example.boxes.areas_px / math.prod(example.image.size)) for example in examples if len(example.boxes)
    ]
    if not relative_sides:
        return TilingConfig()
    sides_px = np.concatenate(relative_sides) * DEFAULT_INPUT_SIDE_PX
    fifth_percentile_px, lower_tercile_px = np.quantile(sides_px, [0.05, 1 / 3]).tolist()

    def select_for_scale(box_scale: float) -> TilingConfig:
        if lower_tercile_px * box_scale < SMALL_OBJECT_PX:
            # Rounded up to a multiple of 0.5.
            tile_scale = math.ceil(2 * TILED_OBJECT_PX / (lower_tercile_px * box_scale)) / 2
            return TilingConfig(DEFAULT_INPUT_SIDE_PX, min(tile_scale, MAX_TILE_SCALE))
        if fifth_percentile_px * box_scale > LARGE_OBJECT_PX:
            return TilingConfig(SMALL_INPUT_SIDE_PX)
        return TilingConfig()

    finest = select_for_scale(0.8)
    coarsest = select_for_scale(1.25)
    if (
        current is not None
        and coarsest.tile_scale <= current.tile_scale <= finest.tile_scale
        and coarsest.input_side_px <= current.input_side_px <= finest.input_side_px
    ):
        return current
    return select_for_scale(1.0)


def _compute_tile_intervals(length_px: int, tile_side_px: float) -> list[tuple[int, int]]:
    """Return the start and end of each tile along one axis. The tiles are resized to cover `length_px` exactly."""
    exact_count = (length_px / tile_side_px - TILE_OVERLAP) / (1 - TILE_OVERLAP)
    tile_count = max(1, math.ceil(exact_count - 0.2))  # a remainder below a fifth of a tile adds no tile
    tile_length_px = math.ceil(length_px / (tile_count - (tile_count - 1) * TILE_OVERLAP))
    starts = np.linspace(0, length_px - tile_length_px, tile_count).round().astype(int).tolist()
    return [(start, start + tile_length_px) for start in starts]
