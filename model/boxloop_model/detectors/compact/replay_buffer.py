"""Keeps the frozen backbone's maps of recent augmented views, so that the head trains on each view several times.

A view has about the size of a whole input. The backbone's maps of a small window would differ from those at prediction
time, because of its zero padding. So windows are cropped from the maps, not from the pixels.
"""

import random
from collections import deque
from collections.abc import Sequence
from typing import NamedTuple

import numpy as np
import torch
from torch import Tensor

from boxloop_model.data.boxes import Array, Boxes
from boxloop_model.detectors.compact.backbone import MAP_STRIDES_PX
from boxloop_model.detectors.quick.heads.dense_windows import Region, draw_corner

BUFFER_CAPACITY = 128  # views, of up to 3 MB each at the automatic input sizes


class Targets(NamedTuple):
    """The targets of a batch, with one entry per image."""

    boxes: list[Boxes]
    unannotated_classes: list[frozenset[int]]


class MapBatch(NamedTuple):
    maps: Sequence[Tensor]
    """One for each of `MAP_STRIDES_PX`, of shape (images, channels, rows, columns). The images are square."""
    targets: Targets


class _View(NamedTuple):
    maps: list[Tensor]
    """Each has the shape (rows, columns, channels)."""
    boxes: Boxes
    unannotated_classes: frozenset[int]


class ReplayBuffer:
    def __init__(self) -> None:
        self._views: deque[_View] = deque(maxlen=BUFFER_CAPACITY)

    def __len__(self) -> int:
        return len(self._views)

    def add_views(self, batch: MapBatch) -> None:
        """Add each image of `batch`. A full buffer drops its oldest views."""
        for index, (boxes, unannotated_classes) in enumerate(zip(*batch.targets, strict=True)):
            maps = [feature_map[index].permute(1, 2, 0) for feature_map in batch.maps]
            self._views.append(_View(maps, boxes, unannotated_classes))

    def draw_windows(self, count: int, side_px: int, class_weights: Array, rng: random.Random) -> MapBatch:
        """Return random windows of random views. `side_px` is a multiple of the largest stride, and fits a view."""
        cell_px = MAP_STRIDES_PX[-1]
        wh_px = np.array([side_px, side_px])
        windows_by_map: list[list[Tensor]] = [[] for _ in MAP_STRIDES_PX]
        targets = Targets([], [])
        for view in rng.choices(self._views, k=count):
            view_side_px = len(view.maps[-1]) * cell_px
            exact_corner_px = draw_corner(view.boxes, (view_side_px, view_side_px), wh_px, class_weights, rng)
            corner_px = (exact_corner_px / cell_px).round().astype(int) * cell_px
            for windows, feature_map, stride_px in zip(windows_by_map, view.maps, MAP_STRIDES_PX, strict=True):
                left, top = (corner_px // stride_px).tolist()
                side = side_px // stride_px
                windows.append(feature_map[top : top + side, left : left + side])
            targets.boxes.append(Region(corner_px, wh_px).map_boxes(view.boxes, side_px))
            targets.unannotated_classes.append(view.unannotated_classes)
        return MapBatch([torch.stack(windows).permute(0, 3, 1, 2) for windows in windows_by_map], targets)
