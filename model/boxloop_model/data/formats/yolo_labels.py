"""The label file of one image in the YOLO format: a line per object, with coordinates from 0 to 1."""

from collections.abc import Mapping
from pathlib import Path
from typing import NamedTuple

import numpy as np

from boxloop_model.data.boxes import Array, Boxes, Size
from boxloop_model.data.contours import to_polygon
from boxloop_model.data.extents import Xyxy, compute_polygon_extent
from boxloop_model.data.formats.text_files import MAX_ANNOTATION_BYTES, read_lines
from boxloop_model.data.outlined_boxes import list_outlines
from boxloop_model.data.outlines import Polygon
from boxloop_model.errors import BoxloopError

BOX_VALUE_COUNT = 4
# The corners of an oriented box can lie outside the image. Values beyond this range are pixels or percentages.
MIN_COORDINATE = -1.0
MAX_COORDINATE = 2.0
MAX_QUOTED_CHARACTERS = 60


class YoloLabels(NamedTuple):
    xyxy_normalized: Array
    """Shape (boxes, 4)."""
    class_names: list[str]
    """One per box."""
    vertices_normalized: list[Array | None]
    """One per box: those of a polygon or an oriented box, shape (vertices, 2)."""


class _Geometry(NamedTuple):
    extent: Xyxy
    vertices: Array | None = None


def read_yolo_labels(path: Path, name_by_index: Mapping[int, str], keypoint_value_count: int = 0) -> YoloLabels:
    """Read boxes, polygons and oriented boxes.

    `keypoint_value_count` is the number of values that follow each box in a pose data set.
    """
    geometries = []
    class_names = []
    for number, line in read_lines(path, MAX_ANNOTATION_BYTES).items():
        try:
            class_index, *values = _parse_numbers(line)
            geometries.append(_parse_geometry(values, keypoint_value_count))
            class_names.append(_get_class_name(class_index, name_by_index))
        except ValueError as error:
            raise BoxloopError(f"{path}, line {number}, {line[:MAX_QUOTED_CHARACTERS]!r}: {error}") from error
    extents = np.array([geometry.extent for geometry in geometries], np.float32).reshape(-1, 4)
    return YoloLabels(extents, class_names, [geometry.vertices for geometry in geometries])


def format_yolo_labels(boxes: Boxes, size: Size) -> str:
    """Return a line per box on an image of `size`: its class, its center, its width and its height."""
    top_left, bottom_right = np.hsplit(boxes.to_normalized_xyxy(size), 2)
    rows = np.hstack([(top_left + bottom_right) / 2, bottom_right - top_left])
    pairs = zip(boxes.classes, rows, strict=True)
    return "".join("{} {:.6f} {:.6f} {:.6f} {:.6f}\n".format(class_index, *row) for class_index, row in pairs)


def format_yolo_vertices(boxes: Boxes, size: Size) -> str:
    """Return a line per object in the segment form: its class, then x and y of each vertex.

    A box has its four corners, so with only boxes and rotated boxes this is the OBB form too.
    """
    lines = []
    for class_index, xyxy_px, outline in zip(boxes.classes, boxes.xyxy_px, list_outlines(boxes), strict=True):
        polygon = to_polygon(outline or Polygon.from_box(xyxy_px, size), size)
        coordinates = polygon.points_normalized.clip(0, 1).ravel()  # Ultralytics rejects an image with others
        lines.append(" ".join([str(class_index), *(f"{value:.6f}" for value in coordinates)]) + "\n")
    return "".join(lines)


def _parse_numbers(line: str) -> list[float]:
    try:
        return [float(word) for word in line.split()]
    except ValueError as error:
        raise ValueError(
            "a label line holds only numbers. Separate them with spaces, and use decimal points."
        ) from error


def _parse_geometry(values: list[float], keypoint_value_count: int) -> _Geometry:
    """One value after the coordinates is ignored: Ultralytics appends a confidence, and CVAT a track id."""
    if len(values) < BOX_VALUE_COUNT:
        raise ValueError("it has too few values. Write the class, the center's x and y, the width and the height.")
    is_box = len(values) - BOX_VALUE_COUNT in (0, 1, keypoint_value_count, keypoint_value_count + 1)
    coordinates = values[: BOX_VALUE_COUNT if is_box else len(values) // 2 * 2]
    if not all(MIN_COORDINATE <= value <= MAX_COORDINATE for value in coordinates):
        raise ValueError("coordinates must be from 0 to 1. Divide pixels by the image's width and height.")
    if not is_box:
        return _Geometry(compute_polygon_extent(coordinates), np.reshape(coordinates, (-1, 2)))
    center_x, center_y, width, height = coordinates
    return _Geometry((center_x - width / 2, center_y - height / 2, center_x + width / 2, center_y + height / 2))


def _get_class_name(class_index: float, name_by_index: Mapping[int, str]) -> str:
    if not class_index.is_integer() or int(class_index) not in name_by_index:
        raise ValueError(
            f"class {class_index:g} is not among the {len(name_by_index)} class names, which count from 0. "
            "Correct the line, or add the name."
        )
    return name_by_index[int(class_index)]
