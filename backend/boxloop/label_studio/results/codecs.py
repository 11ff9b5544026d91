"""One codec per drawing tool, which reads, writes and compares the geometry in the `value` of its results."""

from typing import Any, Protocol

import numpy as np

from boxloop.label_studio.results.extents import GEOMETRY_KEYS, READ_ERRORS, get_recorded_size
from boxloop.label_studio.results.masks import decode_bitmask, decode_brush, encode_bitmask, encode_brush
from boxloop_model.data.boxes import Array, Size, create_rotation_matrix
from boxloop_model.data.contours import to_polygon
from boxloop_model.data.outlines import Mask, Outline, Polygon, compute_mask_iou, get_corners
from boxloop_model.data.shapes import Shape

Result = dict[str, Any]
Value = dict[str, Any]
MOVED_PCT = 0.01  # the editor's rounding changes an unedited region by less
ROTATED_DEGREES = 0.01
DECIMALS = 4


class Codec(Protocol):
    def read(self, result: Result, size: Size | None) -> Outline | None:
        """Return the outline, or None for a plain box. Raise one of READ_ERRORS if it is malformed or over a limit.

        `size` is the image's, where it is known.
        """

    def write(self, xyxy_px: Array, outline: Outline | None, size: Size) -> Value:
        """Return the geometry of an object with this box and, optionally, an outline of any shape."""

    def is_edited(self, predicted: Result, submitted: Result) -> bool:
        """Return whether the geometry differs by more than the editor changes it when it saves it."""


class RectangleCodec:
    """`x` and `y` are the corner that is top left before the rotation, and its pivot."""

    def read(self, result: Result, size: Size | None) -> Outline | None:
        value = result["value"]
        rotation_degrees = float(value.get("rotation") or 0)
        if size is None or abs((rotation_degrees + 45) % 90 - 45) <= ROTATED_DEGREES:
            return None
        x, y, width, height = np.array([value[key] for key in GEOMETRY_KEYS], float) * np.tile(size, 2) / 100
        left, right = sorted([x, x + width])
        top, bottom = sorted([y, y + height])
        rotation = create_rotation_matrix(x, y, rotation_degrees)
        corners_px = get_corners([left, top, right, bottom]) @ rotation[:, :2].T + rotation[:, 2]
        return Polygon.from_pixels(corners_px, size, Shape.ROTATED)

    def write(self, xyxy_px: Array, outline: Outline | None, size: Size) -> Value:
        xywh_px = np.hstack([xyxy_px[:2], xyxy_px[2:] - xyxy_px[:2]])
        rotation_degrees: float = 0
        if isinstance(outline, Polygon) and outline.shape == Shape.ROTATED:
            pivot, top_right, _, bottom_left = outline.to_pixels(size)
            top_edge = top_right - pivot
            xywh_px = np.array([*pivot, np.linalg.norm(top_edge), np.linalg.norm(bottom_left - pivot)])
            rotation_degrees = round(float(np.degrees(np.arctan2(top_edge[1], top_edge[0]))) % 360, DECIMALS)
        xywh_pct = (xywh_px / np.tile(size, 2) * 100).round(DECIMALS).tolist()
        return dict(zip(GEOMETRY_KEYS, xywh_pct, strict=True), rotation=rotation_degrees)

    def is_edited(self, predicted: Result, submitted: Result) -> bool:
        offsets_pct = [abs(_get_number(submitted, key) - _get_number(predicted, key)) for key in GEOMETRY_KEYS]
        rotation_degrees = _get_number(submitted, "rotation") - _get_number(predicted, "rotation")
        return max(offsets_pct) > MOVED_PCT or abs((rotation_degrees + 180) % 360 - 180) > ROTATED_DEGREES


class PolygonCodec:
    def read(self, result: Result, size: Size | None) -> Polygon:
        return Polygon(np.array(result["value"]["points"], float) / 100)

    def write(self, xyxy_px: Array, outline: Outline | None, size: Size) -> Value:
        polygon = to_polygon(outline or Polygon.from_box(xyxy_px, size), size)
        return {"points": (polygon.points_normalized.clip(0, 1) * 100).round(DECIMALS).tolist(), "closed": True}

    def is_edited(self, predicted: Result, submitted: Result) -> bool:
        try:
            offsets = self.read(submitted, None).points_normalized - self.read(predicted, None).points_normalized
        except READ_ERRORS:  # the vertex counts differ, or one is malformed
            return True
        return bool(100 * np.abs(offsets).max() > MOVED_PCT)


class _MaskCodec:
    def read(self, result: Result, size: Size | None) -> Mask:
        return self._decode(result["value"], get_recorded_size(result) or size)

    def write(self, xyxy_px: Array, outline: Outline | None, size: Size) -> Value:
        return self._encode((outline or Polygon.from_box(xyxy_px, size)).to_mask(size))

    def is_edited(self, predicted: Result, submitted: Result) -> bool:
        try:
            return compute_mask_iou(self.read(predicted, None), self.read(submitted, None)) < 1
        except READ_ERRORS:
            return True

    def _decode(self, value: Value, size: Size | None) -> Mask:
        raise NotImplementedError

    def _encode(self, mask: Mask) -> Value:
        raise NotImplementedError


class BrushCodec(_MaskCodec):
    def _decode(self, value: Value, size: Size | None) -> Mask:
        return decode_brush(value["rle"], size)

    def _encode(self, mask: Mask) -> Value:
        return {"format": "rle", "rle": encode_brush(mask)}


class BitmaskCodec(_MaskCodec):
    def _decode(self, value: Value, size: Size | None) -> Mask:
        return decode_bitmask(value["imageDataURL"], size)

    def _encode(self, mask: Mask) -> Value:
        return {"imageDataURL": encode_bitmask(mask)}


CODECS: dict[str, Codec] = {
    "rectangle": RectangleCodec(),
    "polygon": PolygonCodec(),
    "brush": BrushCodec(),
    "bitmask": BitmaskCodec(),
}
"""By the tool's tag in lower case."""


def _get_number(result: Result, key: str) -> float:
    value = result["value"].get(key)
    return value if isinstance(value, int | float) else 0
