"""The XML file of one image in the Pascal VOC format."""

import math
import re
from collections import Counter
from collections.abc import Sequence
from contextlib import suppress
from pathlib import Path
from typing import NamedTuple
from xml.etree.ElementTree import Element, ParseError, SubElement, indent, tostring

import numpy as np
from defusedxml import ElementTree

from boxloop_model.data.boxes import Array, Boxes, Size
from boxloop_model.data.dataset import Label
from boxloop_model.data.exclusions import ExclusionReason
from boxloop_model.data.extents import Xyxy, compute_rotated_extent
from boxloop_model.data.formats.text_files import MAX_ANNOTATION_BYTES, check_file_size
from boxloop_model.errors import BoxloopError

SIDE_TAGS = ("xmin", "ymin", "xmax", "ymax")
MAX_COORDINATE = 1e30
MAX_QUOTED_CHARACTERS = 40
OFFSETS_PX_BY_DATABASE = {
    re.compile(r"roboflow\.\w+"): (1, 1, 1, 1),
    re.compile(r"The VOC20\d\d Database"): (1, 1, 0, 0),
}
"""Roboflow counts edges from 1, and the VOC challenge inclusive pixels from 1. Other tools count edges from 0."""


class VocAnnotation(NamedTuple):
    file_name: str
    size: Size | None
    xyxy_px: Array
    """Shape (boxes, 4)."""
    class_names: list[str]
    """One per box."""
    excluded: Counter[ExclusionReason]
    source: str
    """Who or what labeled the image."""


def read_voc_annotation(path: Path) -> VocAnnotation | None:
    """Return None for an XML file of another kind."""
    check_file_size(path, MAX_ANNOTATION_BYTES)
    try:
        root = ElementTree.fromstring(path.read_bytes())
    except (ParseError, ValueError, LookupError) as error:  # an entity is a ValueError, and so is a multi-byte encoding
        raise BoxloopError(f"{path} cannot be read as XML ({error}). Correct it, and save it as UTF-8.") from error
    for element in root.iter():
        element.tag = element.tag.rpartition("}")[2].lower()
    if root.tag != "annotation":
        return None
    try:
        return _read_root(root)
    except ValueError as error:
        raise BoxloopError(f"{path}: {error}. Write a number of pixels, with a decimal point if any.") from error


def format_voc_annotation(file_name: str, size: Size, boxes: Boxes, labels: Sequence[Label], source: str) -> bytes:
    """Return the XML for `boxes`, which lie inside the image. `source` says who or what labeled it.

    Coordinates are rounded, since many readers accept only integers.
    """
    root = Element("annotation")
    _add_fields(root, folder="", filename=file_name)
    _add_fields(SubElement(root, "source"), database="Unknown", annotation=source)
    _add_fields(SubElement(root, "size"), width=size[0], height=size[1], depth=3)
    _add_fields(root, segmented=0)
    top_left = np.minimum(boxes.xyxy_px[:, :2].round(), np.subtract(size, 1))
    bottom_right = np.maximum(boxes.xyxy_px[:, 2:].round(), top_left + 1)
    for class_index, xyxy_px in zip(boxes.classes, np.hstack([top_left, bottom_right]).astype(int), strict=True):
        element = SubElement(root, "object")
        _add_fields(element, name=labels[class_index].name, pose="Unspecified", truncated=0, difficult=0)
        _add_fields(SubElement(element, "bndbox"), **dict(zip(SIDE_TAGS, xyxy_px, strict=True)))
    indent(root)
    return (tostring(root, encoding="unicode") + "\n").encode()


def _read_root(root: Element) -> VocAnnotation:
    database = _get_text(root, "source/database")
    offsets_px = next((offsets for name, offsets in OFFSETS_PX_BY_DATABASE.items() if name.fullmatch(database)), 0)
    extents = []
    class_names = []
    excluded = Counter[ExclusionReason]()
    for element in root.iterfind("object"):
        if not (class_name := _get_text(element, "name")):
            excluded[ExclusionReason.NO_LABEL] += 1
        elif (extent := _read_extent(element)) is None:
            excluded[ExclusionReason.NO_EXTENT] += 1
        else:
            extents.append(extent)
            class_names.append(class_name)
    width = round(_read_number(root, "size/width") or 0)
    height = round(_read_number(root, "size/height") or 0)
    size = (width, height) if min(width, height) > 0 else None
    xyxy_px = np.array(extents).reshape(-1, 4) - offsets_px
    return VocAnnotation(
        _get_text(root, "filename"), size, xyxy_px, class_names, excluded, _get_text(root, "source/annotation")
    )


def _read_extent(element: Element) -> Xyxy | None:
    """Return the extent of an object's own box, with CVAT's rotation. Those of its parts are ignored."""
    left, top, right, bottom = (_read_number(element, f"bndbox/{tag}") for tag in SIDE_TAGS)
    if left is None or top is None or right is None or bottom is None:
        return None
    try:
        rotation = float(_get_text(element, "attributes/attribute[name='rotation']/value") or 0)
    except ValueError:
        rotation = math.nan
    return compute_rotated_extent((left, top, right, bottom), rotation)


def _read_number(element: Element, path: str) -> float | None:
    if not (text := _get_text(element, path)):
        return None
    with suppress(ValueError):
        if abs(value := float(text)) <= MAX_COORDINATE:
            return value
    raise ValueError(f"{path} is {text[:MAX_QUOTED_CHARACTERS]!r}")


def _get_text(element: Element, path: str) -> str:
    return element.findtext(path, "").strip()


def _add_fields(parent: Element, **fields: object) -> None:
    for tag, value in fields.items():
        SubElement(parent, tag).text = str(value)
