"""Lazily loaded images, and the geometric transforms that derive one from another."""

import hashlib
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from dataclasses import dataclass, field
from functools import lru_cache
from pathlib import Path

import numpy as np
from PIL import Image

from boxloop_model.data.boxes import Array, Boxes, Size, transform_xyxy
from boxloop_model.data.image_decoding import decode_image, read_image_format, read_image_size
from boxloop_model.errors import ImageError
from boxloop_model.utils.directories import list_files

IMAGE_SUFFIXES = frozenset({".jpg", ".jpeg", ".jfif", ".png", ".webp", ".gif", ".bmp", ".tif", ".tiff", ".avif"})
MAX_BYTES = 200_000_000
FILL_COLOR = (124, 116, 104)
"""The color of padding and cutouts: ImageNet's mean, which the networks normalize to zero."""
Rectangle = tuple[int, int, int, int]
"""Left, top, right and bottom in pixels."""


@dataclass(frozen=True)
class LazyImage:
    """An image that is decoded only when its pixels are needed."""

    key: str
    """A content hash. Images with equal keys have equal pixels."""
    size: Size
    read: Callable[[], Image.Image]
    """Decodes the image on every call. `get_pixels` caches the result."""
    origin: tuple[LazyImage, ImageTransform] | None = field(default=None, compare=False)
    """The source image and the transform of a transformed image, so that a GPU can render it."""

    @classmethod
    def from_file(cls, path: Path) -> LazyImage:
        def read_pixels() -> Image.Image:
            with _add_path_to_errors(path):
                return decode_image(path.read_bytes())

        with _add_path_to_errors(path):
            check_byte_count(path.stat().st_size)
            content = path.read_bytes()
            return cls(compute_content_hash(content), read_image_size(content), read_pixels)

    @classmethod
    def from_bytes(cls, content: bytes) -> LazyImage:
        return cls(compute_content_hash(content), read_image_size(content), lambda: decode_image(content))

    def get_pixels(self) -> Image.Image:
        """Return the RGB image. It is shared between callers, so copy it before drawing on it."""
        return _read_cached_pixels(self)


@dataclass(frozen=True, eq=False)
class ImageTransform:
    """An affine transform with optional cutouts, for an image and its boxes. `transforms` has the constructors."""

    size: Size
    """The size of the output."""
    affine: Array
    """The 2×3 matrix from source pixels to output pixels."""
    cutout_boxes_px: tuple[Rectangle, ...] = ()
    """The rectangles of the output that are erased."""

    def apply(self, image: LazyImage) -> LazyImage:
        coefficients = (self.affine.round(6) + 0.0).tolist()  # the addition turns -0.0 into 0.0
        key = compute_content_hash(f"{image.key} {self.size} {coefficients} {self.cutout_boxes_px}".encode())
        return LazyImage(key, self.size, lambda: self._render_pixels(image.get_pixels()), origin=(image, self))

    def map_boxes(self, boxes: Boxes, min_visible_fraction: float = 0.0) -> Boxes:
        """Map `boxes` from the source to the output, and clip them as `Boxes.clip_to` does."""
        return boxes.with_coordinates(transform_xyxy(boxes.xyxy_px, self.affine)).clip_to(
            self.size, min_visible_fraction
        )

    def inverse_map_boxes(self, boxes: Boxes) -> Boxes:
        """Map `boxes` from the output to the source, without clipping them."""
        return boxes.with_coordinates(transform_xyxy(boxes.xyxy_px, self._invert_affine()))

    def compute_sampling_matrix(self, source_size: Size) -> Array:
        """Return the 2×3 matrix from output to source coordinates, both from −1 to 1, as `affine_grid` takes it."""
        half_output_size = np.divide(self.size, 2)
        half_source_size = np.divide(source_size, 2)
        inverse = self._invert_affine()
        linear = inverse[:, :2] * half_output_size
        translation = linear.sum(axis=1) + inverse[:, 2] - half_source_size
        return np.column_stack([linear, translation]) / half_source_size[:, None]

    def _invert_affine(self) -> Array:
        return np.linalg.inv(np.vstack([self.affine, [0, 0, 1]]))[:2]

    def _render_pixels(self, source: Image.Image) -> Image.Image:
        is_pixel_aligned = np.array_equal(self.affine, self.affine.round())
        resampling = Image.Resampling.NEAREST if is_pixel_aligned else Image.Resampling.BILINEAR
        coefficients = self._invert_affine().ravel().tolist()
        output = source.transform(self.size, Image.Transform.AFFINE, coefficients, resampling, fillcolor=FILL_COLOR)
        for cutout_box in self.cutout_boxes_px:
            output.paste(FILL_COLOR, cutout_box)
        return output


def compute_content_hash(content: bytes) -> str:
    return hashlib.sha256(content).hexdigest()[:32]


def check_byte_count(byte_count: int) -> None:
    if byte_count > MAX_BYTES:
        raise ImageError(f"the file is larger than {MAX_BYTES // 10**6} MB; save it smaller")


def get_image_suffix(content: bytes) -> str:
    """Return the file name suffix, with its dot, for the format of `content`."""
    image_format = read_image_format(content)
    return ".jpg" if image_format == "JPEG" else f".{image_format.lower()}"


def list_image_files(directory: Path) -> list[Path]:
    """Return the sorted image paths in and below `directory`."""
    return list_files(directory, IMAGE_SUFFIXES)


@lru_cache(maxsize=3)  # the augmentations and tiles of one image are rendered consecutively
def _read_cached_pixels(image: LazyImage) -> Image.Image:
    return image.read()


@contextmanager
def _add_path_to_errors(path: Path) -> Iterator[None]:
    try:
        yield
    except OSError as error:
        raise ImageError(f"{path}: {error.strerror}; check the file name and the image directory") from error
    except (ImageError, ValueError) as error:  # a path with a null character is a ValueError
        raise ImageError(f"{path}: {error}") from error
