"""Reads and validates the `segmentation` of a COCO annotation."""

import msgspec
import numpy as np
from pycocotools import mask as coco_mask

from boxloop_model.data.boxes import Size
from boxloop_model.data.coco_schema import Coordinate, SideLength
from boxloop_model.data.outlines import MAX_VERTEX_COUNT, Mask, Outline, Polygon, parse_run_lengths

MAX_SEGMENTATION_BYTES = 5_000_000


class _Rle(msgspec.Struct):
    size: tuple[SideLength, SideLength]
    """Height and width."""
    counts: str | list[SideLength]


_Segmentation = list[list[Coordinate]] | _Rle | None


def read_segmentation(segmentation: msgspec.Raw, size: Size) -> Outline | None:
    """Return the outline on an image of `size`, or None if there is none. Several polygons become one mask.

    Raise ValueError if it is malformed or over a limit.
    """
    if len(segmentation) > MAX_SEGMENTATION_BYTES:
        raise ValueError(f"The segmentation is longer than {MAX_SEGMENTATION_BYTES:,} bytes")
    parsed: _Segmentation = msgspec.json.decode(segmentation, type=_Segmentation)
    if isinstance(parsed, _Rle):
        if parsed.size[::-1] != size:
            raise ValueError(f"The mask has the size {parsed.size[::-1]}, expected {size}")
        run_lengths = parse_run_lengths(parsed.counts) if isinstance(parsed.counts, str) else parsed.counts
        return Mask.from_run_lengths(run_lengths, size)
    rings = [ring for ring in parsed or [] if ring]
    if sum(map(len, rings)) > 2 * MAX_VERTEX_COUNT:
        raise ValueError(f"The polygons have over {MAX_VERTEX_COUNT:,} vertices")
    polygons = [Polygon.from_pixels(np.reshape(ring, (-1, 2)), size) for ring in rings]
    if len(polygons) < 2:
        return polygons[0] if polygons else None
    return Mask.from_rle(coco_mask.merge([polygon.to_mask(size).to_rle() for polygon in polygons]))
