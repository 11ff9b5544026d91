"""Decodes images at a small size. A JPEG's decoder then skips most of its work."""

import io
from contextlib import suppress

from PIL import Image

from boxloop_model.data.image_decoding import (
    TRANSPOSE_BY_ORIENTATION,
    decode_image,
    read_image_format,
    read_orientation,
)


def decode_thumbnail(content: bytes, side_px: int) -> Image.Image:
    """Return about `decode_image(content)`, resized to a square of `side_px`. Every failure is an ImageError."""
    image = _decode_reduced_jpeg(content, side_px) if read_image_format(content) == "JPEG" else None
    return resize_to_square(image or decode_image(content), side_px)


def resize_to_square(image: Image.Image, side_px: int) -> Image.Image:
    return image.resize((side_px, side_px), Image.Resampling.BILINEAR, reducing_gap=2)


def _decode_reduced_jpeg(content: bytes, min_side_px: int) -> Image.Image | None:
    """Decode at down to an eighth of the size, without the color profile. None leaves the file to `decode_image`."""
    with suppress(OSError), Image.open(io.BytesIO(content), formats=["JPEG"]) as image:
        if image.mode in ("RGB", "L"):
            image.draft(None, (min_side_px, min_side_px))
            pixels = image.convert("RGB")
            orientation = read_orientation(content)
            return pixels if orientation == 1 else pixels.transpose(TRANSPOSE_BY_ORIENTATION[orientation])
    return None
