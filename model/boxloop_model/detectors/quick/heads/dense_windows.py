"""The dense head's augmentation: randomly placed and scaled square windows, cropped from cached feature maps."""

import random
from dataclasses import replace
from typing import NamedTuple

import numpy as np
from torch import Tensor
from torch.nn import functional

from boxloop_model.data.boxes import Array, Boxes, Size
from boxloop_model.detectors.quick.samples import TrainingSample
from boxloop_model.features.types import CELL_PX, MAP_STRIDES_PX, FeatureMap
from boxloop_model.runtime.device import DeviceConfig

MIN_WINDOW_SIDE_PX = 192
MAX_WINDOW_SIDE_PX = 512
SCALE_JITTER_PROBABILITY = 0.7
MAX_LOG_SCALE = 0.5
RELATIVE_ASPECT_JITTER = 0.4  # as a fraction of MAX_LOG_SCALE
OBJECT_CENTERED_PROBABILITY = 0.7
MAX_CENTER_OFFSET = 0.3  # from the chosen object, as a fraction of the window's size
MIN_VISIBLE_FRACTION = 0.25  # of a box's area; a box that the window truncates further is dropped


class Window(NamedTuple):
    maps: dict[str, FeatureMap]
    boxes: Boxes
    """The ground truth, in the window's pixels."""


class Region(NamedTuple):
    """A rectangle in an input's pixels, which may extend beyond the input. Each array holds x and y."""

    corner_px: Array
    wh_px: Array

    def map_boxes(self, boxes: Boxes, side_px: int) -> Boxes:
        """Return the visible `boxes` after this region is resized to a square of `side_px`."""
        xyxy_px = (boxes.xyxy_px - np.tile(self.corner_px, 2)) * np.tile(side_px / self.wh_px, 2)
        return boxes.with_coordinates(xyxy_px).clip_to((side_px, side_px), MIN_VISIBLE_FRACTION)


def select_window_side(boxes: Boxes) -> int:
    """Return a side in pixels that holds nearly every one of `boxes` with some context.

    Smaller windows give a more varied batch at the same cost.
    """
    large_side_px = np.quantile(boxes.wh_px.max(axis=1), 0.9) if len(boxes) else 0
    return int(np.clip(round(2 * large_side_px / 64) * 64, MIN_WINDOW_SIDE_PX, MAX_WINDOW_SIDE_PX))


def sample_window(
    sample: TrainingSample, side_px: int, class_weights: Array, device_config: DeviceConfig, rng: random.Random
) -> Window:
    """Crop a random region of `sample` and resize it to a square of `side_px`."""
    features = sample.get_features()
    region = draw_region(sample.boxes, features.size, side_px, class_weights, rng)
    maps = {}
    for name, stride_px in MAP_STRIDES_PX.items():
        feature_map = features.maps[name]
        codes = _crop_and_resize(
            feature_map.codes,
            region.corner_px // stride_px,
            region.wh_px // stride_px,
            side_px // stride_px,
            device_config,
        )
        maps[name] = replace(feature_map, codes=codes)
    return Window(maps, region.map_boxes(sample.boxes, side_px))


def draw_region(boxes: Boxes, input_size: Size, side_px: int, class_weights: Array, rng: random.Random) -> Region:
    """Return a random region of about `side_px` squared, aligned to the cells of an input with `boxes`."""
    region_wh_px = _round_to_cells(side_px / _draw_scale_factors(rng))
    corner_px = draw_corner(boxes, input_size, region_wh_px, class_weights, rng)
    return Region(_round_to_cells(corner_px), region_wh_px)


def draw_corner(boxes: Boxes, input_size: Size, region_wh_px: Array, class_weights: Array, rng: random.Random) -> Array:
    """Return the left and top in pixels of a random region that overlaps the input as far as possible.

    Most regions surround a box, which is drawn with the weight of its class.
    """
    if len(boxes) and rng.random() < OBJECT_CENTERED_PROBABILITY:
        [box_xyxy_px] = rng.choices(boxes.xyxy_px, class_weights[boxes.classes].tolist())
        offset = [rng.uniform(-MAX_CENTER_OFFSET, MAX_CENTER_OFFSET) for _ in range(2)]
        center_px = (box_xyxy_px[:2] + box_xyxy_px[2:]) / 2 + region_wh_px * offset
    else:
        center_px = np.multiply(input_size, [rng.random(), rng.random()])
    # The margin is negative along an axis on which the region is larger than the input.
    margin_px = input_size - region_wh_px
    return (center_px - region_wh_px / 2).clip(margin_px.clip(max=0), margin_px.clip(min=0))


def _draw_scale_factors(rng: random.Random) -> Array:
    """Return the magnification along x and y."""
    log_scale = rng.uniform(-1, 1) * MAX_LOG_SCALE
    log_stretch = rng.uniform(-1, 1) * MAX_LOG_SCALE * RELATIVE_ASPECT_JITTER
    if rng.random() < SCALE_JITTER_PROBABILITY:
        return np.exp([log_scale + log_stretch, log_scale - log_stretch])
    return np.ones(2)


def _round_to_cells(lengths_px: Array) -> Array:
    return (lengths_px / CELL_PX).round().astype(int) * CELL_PX


def _crop_and_resize(
    codes: Tensor, corner_xy: Array, region_wh: Array, output_side: int, device_config: DeviceConfig
) -> Tensor:
    """Crop a region from `codes`, with zeros outside the map, and resize it to (output_side, output_side, rank).

    `codes` has shape (rows, columns, rank). All lengths are in its cells.
    """
    left, top = corner_xy.tolist()
    width, height = region_wh.tolist()
    region = codes[max(top, 0) : top + height, max(left, 0) : left + width]
    region = device_config.upload(region).to(device_config.dtype)
    left_padding = max(-left, 0)
    top_padding = max(-top, 0)
    right_padding = width - left_padding - region.shape[1]
    bottom_padding = height - top_padding - region.shape[0]
    padding = (0, 0, left_padding, right_padding, top_padding, bottom_padding)
    if any(padding):
        region = functional.pad(region, padding)
    if width == height == output_side:
        return region
    resized = functional.interpolate(region[None].permute(0, 3, 1, 2), (output_side, output_side), mode="bilinear")
    return resized[0].permute(1, 2, 0)
