"""The box type, and box geometry in NumPy. `box_batch` has the tensor equivalents."""

from collections.abc import Collection, Sequence
from dataclasses import dataclass, replace
from typing import Any

import numpy as np
from numpy.typing import ArrayLike, NDArray

Array = NDArray[Any]
Size = tuple[int, int]
"""Width and height in pixels."""


@dataclass(frozen=True, eq=False)
class Boxes:
    """The axis-aligned boxes of one image, each with a score per class. Ground truth has one-hot scores."""

    xyxy_px: Array
    """Left, top, right and bottom in pixels, shape (boxes, 4)."""
    class_scores: Array
    """Scores from 0 to 1, shape (boxes, classes)."""

    def __post_init__(self) -> None:
        if self.xyxy_px.ndim != 2 or self.xyxy_px.shape[1] != 4:
            raise ValueError(f"xyxy_px must have the shape (n, 4), not {self.xyxy_px.shape}")
        if self.class_scores.ndim != 2 or len(self.class_scores) != len(self):
            raise ValueError(f"class_scores must have the shape ({len(self)}, classes), not {self.class_scores.shape}")

    @classmethod
    def empty(cls, class_count: int) -> Boxes:
        return cls.from_classes([], [], class_count)

    @classmethod
    def from_classes(cls, xyxy_px: ArrayLike, classes: ArrayLike, class_count: int) -> Boxes:
        """Create boxes with one-hot scores from one class index per box."""
        one_hot = np.asarray(classes, np.int64)[:, None] == np.arange(class_count)
        return cls(np.asarray(xyxy_px, np.float32).reshape(-1, 4), one_hot.astype(np.float32))

    @classmethod
    def join(cls, parts: Sequence[Boxes]) -> Boxes:
        """Concatenate `parts`, which must not be empty."""
        xyxy_px = np.concatenate([part.xyxy_px for part in parts])
        class_scores = np.concatenate([part.class_scores for part in parts])
        return cls(xyxy_px, class_scores)

    def __len__(self) -> int:
        return len(self.xyxy_px)

    def __getitem__(self, selection: Array | slice | list[int]) -> Boxes:
        return Boxes(self.xyxy_px[selection], self.class_scores[selection])

    @property
    def class_count(self) -> int:
        return self.class_scores.shape[1]

    @property
    def classes(self) -> Array:
        """The index of each box's top class, shape (boxes,)."""
        return self.class_scores.argmax(axis=1)

    @property
    def confidences(self) -> Array:
        """The score of each box's top class, shape (boxes,)."""
        return self.class_scores.max(axis=1)

    @property
    def objectness(self) -> Array:
        """The probability that each box contains an object of any class, shape (boxes,)."""
        return self.class_scores.sum(axis=1)

    @property
    def presence(self) -> Array:
        """The public name of `objectness`, which strategies of other packages use."""
        return self.objectness

    @property
    def wh_px(self) -> Array:
        """Width and height in pixels, shape (boxes, 2)."""
        return self.xyxy_px[:, 2:] - self.xyxy_px[:, :2]

    @property
    def areas_px(self) -> Array:
        """Areas in square pixels, shape (boxes,)."""
        return self.wh_px.prod(axis=1)

    def to_normalized_xyxy(self, size: Size) -> Array:
        """Return the coordinates as fractions of the image's `size`, shape (boxes, 4)."""
        return self.xyxy_px / np.tile(size, 2)

    def sort_by_confidence(self) -> Boxes:
        """Return the boxes by descending confidence. Ties keep their order."""
        return self[np.argsort(-self.confidences, kind="stable")]

    def with_coordinates(self, xyxy_px: Array) -> Boxes:
        return Boxes(xyxy_px.astype(np.float32), self.class_scores)

    def resize(self, old_size: Size, new_size: Size) -> Boxes:
        """Return the boxes for an image that was resized from `old_size` to `new_size`."""
        return self.with_coordinates(scale_xyxy(self.xyxy_px, np.divide(new_size, old_size)))

    def scale_scores(self, factors: Array | float) -> Boxes:
        """Multiply the scores by `factors`, which must broadcast to (boxes, classes)."""
        return replace(self, class_scores=(self.class_scores * factors).astype(np.float32))

    def drop_classes(self, classes: Collection[int]) -> Boxes:
        """Remove the boxes whose top class is in `classes`, and zero the other boxes' scores for those classes."""
        if not classes:
            return self
        is_kept = ~np.isin(np.arange(self.class_count), list(classes))
        return self[is_kept[self.classes]].scale_scores(is_kept)

    def clip_to(self, size: Size, min_visible_fraction: float = 0.0) -> Boxes:
        """Clip the boxes to an image of `size`. Drop those that keep at most `min_visible_fraction` of their area."""
        clipped = replace(self, xyxy_px=self.xyxy_px.clip(0, np.tile(size, 2)).astype(np.float32))
        has_area = (clipped.wh_px > 0).all(axis=1)
        return clipped[has_area & (clipped.areas_px > min_visible_fraction * self.areas_px)]


def compute_intersection_matrix(first: Boxes, second: Boxes) -> Array:
    """Return the intersection area of each pair in square pixels, shape (len(first), len(second))."""
    left1, top1, right1, bottom1 = first.xyxy_px.T[:, :, None]
    left2, top2, right2, bottom2 = second.xyxy_px.T[:, None, :]
    width = np.minimum(right1, right2) - np.maximum(left1, left2)
    height = np.minimum(bottom1, bottom2) - np.maximum(top1, top2)
    return np.maximum(width, 0) * np.maximum(height, 0)


def compute_iou_matrix(first: Boxes, second: Boxes) -> Array:
    """Return the intersection over union of each pair, shape (len(first), len(second))."""
    intersections = compute_intersection_matrix(first, second)
    unions = first.areas_px[:, None] + second.areas_px - intersections
    return intersections / np.maximum(unions, 1e-9)


def scale_xyxy(xyxy: ArrayLike, factors_xy: ArrayLike) -> Array:
    """Scale coordinates of shape (..., 4) per axis. With an image size, it converts normalized ones to pixels."""
    return np.multiply(xyxy, np.tile(factors_xy, 2))


def transform_xyxy(xyxy: Array, affine: Array) -> Array:
    """Apply a 2×3 affine matrix to boxes of shape (boxes, 4), and return the axis-aligned extents of the results."""
    corners = xyxy[:, [[0, 1], [2, 1], [2, 3], [0, 3]]]
    transformed = corners @ affine[:, :2].T + affine[:, 2]
    return np.concatenate([transformed.min(axis=1), transformed.max(axis=1)], axis=1)


def create_rotation_matrix(x: float, y: float, degrees_clockwise: float) -> Array:
    """Return the 2×3 affine matrix of a rotation about (x, y), in screen coordinates, where y points down."""
    radians = np.radians(degrees_clockwise)
    cos = np.cos(radians)
    sin = np.sin(radians)
    return np.array([[cos, -sin, x - cos * x + sin * y], [sin, cos, y - sin * x - cos * y]])


def compute_nms_indices(overlap_matrix: Array) -> list[int]:
    """Return the indices that greedy non-maximum suppression keeps of boxes sorted by descending score.

    `overlap_matrix` has the shape (boxes, boxes), and is True where two boxes are duplicates.
    """
    is_suppressed = np.zeros(len(overlap_matrix), bool)
    kept_indices = []
    for index in range(len(overlap_matrix)):
        if not is_suppressed[index]:
            kept_indices.append(index)
            is_suppressed |= overlap_matrix[index]
    return kept_indices
