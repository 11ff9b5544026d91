"""The axis-aligned extents of the other shapes that annotation files hold."""

import math
from collections.abc import Sequence

import numpy as np

from boxloop_model.data.boxes import create_rotation_matrix, transform_xyxy

Xyxy = tuple[float, float, float, float]
"""Left, top, right and bottom."""


def compute_polygon_extent(coordinates: Sequence[float]) -> Xyxy:
    """Return the extent of the points x1, y1, x2, y2, ..."""
    x_values = coordinates[0::2]
    y_values = coordinates[1::2]
    return min(x_values), min(y_values), max(x_values), max(y_values)


def compute_rotated_extent(xyxy_px: Xyxy, degrees_clockwise: float) -> Xyxy | None:
    """Return the extent of a box that is rotated about its center, or None if the angle is not finite."""
    if not math.isfinite(degrees_clockwise):
        return None
    left, top, right, bottom = xyxy_px
    if not degrees_clockwise or right <= left or bottom <= top:
        return xyxy_px
    rotation_matrix = create_rotation_matrix((left + right) / 2, (top + bottom) / 2, degrees_clockwise)
    return tuple(transform_xyxy(np.array([xyxy_px]), rotation_matrix)[0])
