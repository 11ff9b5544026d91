"""The geometry of one object: a polygon or a mask. Both stretch over the image, so they apply at any image size."""

from dataclasses import dataclass
from typing import Any

import numpy as np
from numpy.typing import ArrayLike
from PIL import Image
from pycocotools import mask as coco_mask

from boxloop_model.data.boxes import Array, Size
from boxloop_model.data.shapes import Shape

MAX_VERTEX_COUNT = 10_000
MAX_MASK_PIXELS = 200_000_000
MAX_CHARACTERS_PER_RUN = 7
MAX_OVERHANG = 2
"""How far a vertex may lie outside the image, in image sides. Rasterizing takes memory for each pixel of an edge."""
Window = tuple[int, int, int, int]
"""Left, top, right and bottom in pixels. Right and bottom are exclusive."""


@dataclass(frozen=True)
class Mask:
    """A binary mask as COCO's compressed RLE."""

    size: Size
    counts: str

    @classmethod
    def from_rle(cls, rle: Any) -> Mask:
        """`rle` must be a result of pycocotools, since it is not validated."""
        height, width = rle["size"]
        return cls((int(width), int(height)), rle["counts"].decode())

    @classmethod
    def from_run_lengths(cls, run_lengths: ArrayLike, size: Size) -> Mask:
        """`run_lengths` alternate between background and object in column-major order, and cover the image."""
        width, height = size
        lengths = np.asarray(run_lengths, np.int64)
        check_mask_size(size)
        if lengths.ndim != 1 or ((lengths < 0) | (lengths > width * height)).any() or lengths.sum() != width * height:
            raise ValueError(f"The mask's run lengths do not add up to {width}×{height} pixels")
        rle: Any = {"size": [height, width], "counts": lengths.tolist()}
        return cls.from_rle(coco_mask.frPyObjects(rle, height, width))

    @classmethod
    def from_bitmap(cls, bitmap: Array, size: Size, left: int = 0, top: int = 0) -> Mask:
        """`bitmap` has the shape (rows, columns), and lies inside the image with its corner at `left` and `top`."""
        width, height = size
        padded_columns = np.pad(bitmap.T.astype(bool), ((0, 0), (1, 1)))
        columns, rows = np.nonzero(np.diff(padded_columns, axis=1))
        indices, counts = np.unique((columns + left) * height + rows + top, return_counts=True)
        # A run that continues in the next column ends and starts at the same index.
        boundaries = indices[(counts == 1) & (indices < width * height)]
        return cls.from_run_lengths(np.diff(boundaries, prepend=0, append=width * height), size)

    @property
    def shape(self) -> Shape:
        return Shape.MASK

    @property
    def area_px(self) -> int:
        return int(coco_mask.area(self.to_rle()))

    @property
    def extent_px(self) -> Window:
        """All zeros for an empty mask."""
        left, top, width, height = map(int, coco_mask.toBbox(self.to_rle()))
        return left, top, left + width, top + height

    def to_rle(self) -> Any:
        """Return the `segmentation` of a COCO annotation."""
        return {"size": [self.size[1], self.size[0]], "counts": self.counts}

    def to_bitmap(self) -> Array:
        """Return a Boolean array of shape (height, width)."""
        run_lengths = parse_run_lengths(self.counts)
        return (np.arange(len(run_lengths)) % 2 == 1).repeat(run_lengths).reshape(self.size).T

    def to_mask(self, size: Size) -> Mask:
        if size == self.size:
            return self
        resized = Image.fromarray(self.to_bitmap()).resize(size, Image.Resampling.NEAREST)
        return Mask.from_bitmap(np.asarray(resized), size)

    def format_fingerprint(self) -> str:
        return f"{self.size} {self.counts}"


@dataclass(frozen=True, eq=False)
class Polygon:
    """One ring without holes. A rotated box is one with four vertices, clockwise from its top-left corner."""

    points_normalized: Array
    """x and y as fractions of the image's width and height, shape (vertices, 2)."""
    shape: Shape = Shape.POLYGON

    def __post_init__(self) -> None:
        points = self.points_normalized
        if points.ndim != 2 or points.shape[1] != 2 or not 3 <= len(points) <= MAX_VERTEX_COUNT:
            raise ValueError(f"A polygon needs 3 to {MAX_VERTEX_COUNT:,} pairs of x and y, not {points.shape}")
        if not (np.abs(points - 0.5) <= 0.5 + MAX_OVERHANG).all():
            raise ValueError("A polygon has a vertex that is not finite or lies far outside the image")

    @classmethod
    def from_pixels(cls, points_px: ArrayLike, size: Size, shape: Shape = Shape.POLYGON) -> Polygon:
        return cls(np.asarray(points_px, float) / size, shape)

    @classmethod
    def from_box(cls, xyxy_px: ArrayLike, size: Size) -> Polygon:
        """Return the part of an axis-aligned box that lies in the image, as a rotated box."""
        corners = get_corners(np.clip(xyxy_px, 0, np.tile(size, 2)))
        return cls.from_pixels(corners, size, Shape.ROTATED)

    def to_pixels(self, size: Size) -> Array:
        """Return the vertices in pixels, shape (vertices, 2)."""
        return self.points_normalized * size

    def to_mask(self, size: Size) -> Mask:
        width, height = size
        return Mask.from_rle(coco_mask.frPyObjects([self.to_pixels(size).ravel().tolist()], height, width)[0])

    def format_fingerprint(self) -> str:
        return str(self.points_normalized.round(5).tolist())


Outline = Mask | Polygon


def get_corners(xyxy: ArrayLike) -> Array:
    """Return the corners of one box, clockwise from the top-left one, shape (4, 2)."""
    return np.asarray(xyxy, float)[[[0, 1], [2, 1], [2, 3], [0, 3]]]


def parse_run_lengths(counts: str) -> Array:
    """Decompress RLE. pycocotools cannot validate it, and decodes one that is too short to uninitialized memory.

    Each character holds five bits of a signed number, and a sixth that is set if more follow. From the fourth on, a
    number is the difference to the run length two places earlier.
    """
    codes = np.frombuffer(counts.encode(), np.uint8).astype(np.int64) - ord("0")
    if not len(codes) or ((codes < 0) | (codes > 63)).any() or codes[-1] & 32:
        raise ValueError("The mask's counts are not compressed RLE")
    stops = np.flatnonzero(codes & 32 == 0) + 1
    lengths = np.diff(stops, prepend=0)
    if lengths.max() > MAX_CHARACTERS_PER_RUN:
        raise ValueError("The mask has a run that is longer than any image")
    starts = stops - lengths
    shifts = 5 * (np.arange(len(codes)) - starts.repeat(lengths))
    numbers = np.add.reduceat((codes & 31) << shifts, starts) - ((codes[stops - 1] >> 4) << (5 * lengths))
    for first_index in (1, 2):
        numbers[first_index::2] = numbers[first_index::2].cumsum()
    return numbers


def check_mask_size(size: Size) -> None:
    if min(size) < 1 or size[0] * size[1] > MAX_MASK_PIXELS:
        raise ValueError(f"The mask has the size {size}, expected 1 to {MAX_MASK_PIXELS:,} pixels")


def compute_mask_iou(first: Mask, second: Mask) -> float:
    """The masks must have the same size."""
    return float(coco_mask.iou([first.to_rle()], [second.to_rle()], [0])[0, 0])
