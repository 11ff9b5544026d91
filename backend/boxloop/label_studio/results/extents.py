"""The axis-aligned extent of each shape that Label Studio's image editor stores."""

import math
from typing import Any

import numpy as np
from PIL import Image

from boxloop.label_studio.results.masks import decode_bitmask, decode_brush
from boxloop_model.data.boxes import Size, create_rotation_matrix, transform_xyxy
from boxloop_model.data.outlines import Mask

GEOMETRY_KEYS = ("x", "y", "width", "height")
OUTLINE_KEYS = ("rle", "imageDataURL", "points", "vertices", "touches", "maskDataURL")
"""Keys of a result's `value` whose size grows with the shape."""
EXTENT_KEY = "extent_xyxy_pct"
"""The key that replaces OUTLINE_KEYS in stored results."""
EMPTY_EXTENT = [0.0, 0.0, 0.0, 0.0]
READ_ERRORS = (LookupError, TypeError, ValueError, ArithmeticError, OSError, SyntaxError, Image.DecompressionBombError)


def compute_extent(result: dict[str, Any], image_size: Size | None = None) -> list[float] | None:
    """Return the extent of `result` as [left, top, right, bottom] in percent, or None if it cannot be read.

    Rotated shapes and brush masks depend on the image's size. `image_size` defaults to the size that `result` records.
    """
    try:
        with np.errstate(all="ignore"):
            extent = [float(number) for number in _compute_extent(result, image_size)]
    except READ_ERRORS:
        return None
    return extent if len(extent) == 4 and all(map(math.isfinite, extent)) else None


def _compute_extent(result: dict[str, Any], image_size: Size | None) -> list[float]:
    value = result["value"]
    recorded_size = get_recorded_size(result)
    if EXTENT_KEY in value:
        return list(value[EXTENT_KEY])
    if "rle" in value:
        return _compute_mask_extent(decode_brush(value["rle"], recorded_size or image_size))
    if "imageDataURL" in value:
        return _compute_mask_extent(decode_bitmask(value["imageDataURL"], recorded_size))
    if "points" in value or "vertices" in value:
        pairs = value.get("points") or [(vertex["x"], vertex["y"]) for vertex in value["vertices"]]
        points = np.array(pairs, float).reshape(len(pairs), 2)
        return [*points.min(axis=0), *points.max(axis=0)]
    return _compute_rotated_extent(value, image_size or recorded_size or (100, 100))


def _compute_rotated_extent(value: dict[str, Any], image_size: Size) -> list[float]:
    """Return the extent of a rectangle or an ellipse. It is rotated in pixels, around its top-left corner or center."""
    px_per_pct = np.divide(image_size, 100)
    rotation_degrees = float(value.get("rotation") or 0)
    x, y = np.array([value["x"], value["y"]], float) * px_per_pct
    is_ellipse = "radiusX" in value
    side_keys = ("radiusX", "radiusY") if is_ellipse else ("width", "height")
    sides_px = np.array([value[key] for key in side_keys], float) * px_per_pct
    if not sides_px.all():
        return EMPTY_EXTENT
    rotation = create_rotation_matrix(x, y, rotation_degrees)
    if is_ellipse:
        half_width, half_height = np.linalg.norm(rotation[:, :2] * sides_px, axis=1)
        xyxy_px = np.array([x - half_width, y - half_height, x + half_width, y + half_height])
    else:
        xyxy_px = transform_xyxy(np.array([[x, y, x + sides_px[0], y + sides_px[1]]]), rotation)[0]
    return list(xyxy_px / np.tile(px_per_pct, 2))


def get_recorded_size(result: dict[str, Any]) -> Size | None:
    width = result.get("original_width")
    height = result.get("original_height")
    if isinstance(width, int | float) and isinstance(height, int | float) and width >= 1 and height >= 1:
        return int(width), int(height)
    return None


def _compute_mask_extent(mask: Mask) -> list[float]:
    return list(np.divide(mask.extent_px, np.tile(mask.size, 2)) * 100)
