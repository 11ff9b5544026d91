"""Decodes image files to the pixels that a browser displays, since annotators draw their boxes on those."""

import io
from collections.abc import Iterator
from contextlib import contextmanager, suppress
from typing import NamedTuple

import numpy as np
from PIL import ExifTags, Image, ImageCms, ImageFile

from boxloop_model.data.boxes import Array, Size
from boxloop_model.data.image_formats import (
    JPEG_END_MARKER,
    JPEG_PROBE_DATA,
    PNG_SIGNATURE,
    FramePlacement,
    StillImage,
    extract_still_png,
    read_exif_orientation,
)
from boxloop_model.errors import ImageError

# Pillow passes some other formats to external programs, so only these are allowed.
FORMATS = ("JPEG", "PNG", "WEBP", "GIF", "BMP", "TIFF", "AVIF")
MAX_PIXELS = 80_000_000
TRANSPOSING_ORIENTATIONS = (5, 6, 7, 8)
"""The EXIF orientations that swap width and height."""
TRANSPOSE_BY_ORIENTATION = {
    2: Image.Transpose.FLIP_LEFT_RIGHT,
    3: Image.Transpose.ROTATE_180,
    4: Image.Transpose.FLIP_TOP_BOTTOM,
    5: Image.Transpose.TRANSPOSE,
    6: Image.Transpose.ROTATE_270,
    7: Image.Transpose.TRANSVERSE,
    8: Image.Transpose.ROTATE_90,
}
STRETCH_PERCENTILES = (0.1, 99.9)
MIN_DEEP_COLOR_LEVELS = 8
GDAL_NODATA_TAG = 42113
MAX_SAMPLE_MAGNITUDE = 1e30
PIXEL_LIMIT_MESSAGE = f"the image has more than {MAX_PIXELS // 10**6} megapixels; split it or scale it down"


def read_image_size(content: bytes) -> Size:
    """Return the size of `decode_image(content)`. Only the headers are parsed."""
    with _open_image(content) as opened:
        width, height = opened.placement.canvas_size if opened.placement else opened.image.size
        return (height, width) if opened.orientation in TRANSPOSING_ORIENTATIONS else (width, height)


def read_orientation(content: bytes) -> int:
    """Return the EXIF orientation, 1 to 8, that `decode_image` applies."""
    with _open_image(content) as opened:
        return opened.orientation


def read_image_format(content: bytes) -> str:
    """Return one of FORMATS."""
    with _open_image(content) as opened:
        return "JPEG" if opened.is_jpeg else str(opened.image.format)


def decode_image(content: bytes) -> Image.Image:
    """Return the first frame as Chromium displays it: oriented, 8-bit sRGB, with transparent parts on white.

    TIFF, which Chromium does not display, is contrast-stretched if it has more than 8 bits per sample.
    Every failure is an ImageError.
    """
    with _open_image(content) as opened:
        profile = opened.image.info.get("icc_profile")
        image = _load_jpeg(opened.image, content) if opened.is_jpeg else opened.image
        image = _convert_to_srgb(_convert_to_8_bit(image), profile)
        if opened.placement:
            frame = image.crop(opened.frame_xyxy) if opened.frame_xyxy else image
            image = Image.new("RGB", opened.placement.canvas_size, "white")
            image.paste(frame, opened.placement.offset)
        if opened.orientation != 1:
            image = image.transpose(TRANSPOSE_BY_ORIENTATION[opened.orientation])
        image.info.clear()  # the profile and the orientation are applied, so no writer may embed them again
        return image


class _OpenedImage(NamedTuple):
    image: ImageFile.ImageFile
    placement: FramePlacement | None
    frame_xyxy: tuple[int, int, int, int] | None
    """The part of `image` that the first frame of a GIF covers."""

    @property
    def is_jpeg(self) -> bool:
        return self.image.format in ("JPEG", "MPO")

    @property
    def orientation(self) -> int:
        # Chromium ignores the tag in WebP files, and Pillow transposes TIFF files by itself.
        if self.image.format in ("WEBP", "TIFF"):
            return 1
        return read_exif_orientation(self.image.info.get("exif", b""))


@contextmanager
def _open_image(content: bytes) -> Iterator[_OpenedImage]:
    """Open `content` without decoding it. Any exception, also from the body, becomes an ImageError."""
    try:
        still = extract_still_png(content) if content.startswith(PNG_SIGNATURE) else StillImage(content)
        with Image.open(io.BytesIO(still.content), formats=FORMATS) as image:
            placement = still.placement
            frame_xyxy = image.tile[0].extents if image.format == "GIF" else None
            if frame_xyxy:
                placement = FramePlacement(image.size, frame_xyxy[:2])
            for width, height in (image.size, placement.canvas_size if placement else image.size):
                if width * height > MAX_PIXELS:
                    raise ImageError(PIXEL_LIMIT_MESSAGE)
                if width == 0 or height == 0:
                    raise ValueError(f"its size is {width}×{height}")
            yield _OpenedImage(image, placement, frame_xyxy)
    except ImageError:
        raise
    except Image.DecompressionBombError as error:
        raise ImageError(PIXEL_LIMIT_MESSAGE) from error
    except Image.UnidentifiedImageError as error:
        raise ImageError(f"the file is not an image; use one of {', '.join(FORMATS)}") from error
    except MemoryError as error:
        raise ImageError("there is not enough memory to decode the image; scale it down") from error
    except Exception as error:  # Pillow's parsers raise many types for malformed input
        raise ImageError(f"the image is damaged ({error}); replace the file") from error


def _load_jpeg(image: Image.Image, content: bytes) -> Image.Image:
    """Decode a JPEG. A missing end marker is accepted if the scan data is complete.

    The scan is complete if data appended to it does not change the pixels.
    """
    try:
        image.load()
    except OSError:
        body = content.removesuffix(b"\xff")
        completed = Image.open(io.BytesIO(body + JPEG_END_MARKER), formats=["JPEG"])
        probed = Image.open(io.BytesIO(body + JPEG_PROBE_DATA + JPEG_END_MARKER), formats=["JPEG"])
        if completed.tobytes() != probed.tobytes():
            raise
        return completed
    return image


def _convert_to_srgb(image: Image.Image, icc_profile: bytes | None) -> Image.Image:
    """Composite an 8-bit `image` on white, and convert it from `icc_profile` to sRGB."""
    if image.has_transparency_data:
        image = Image.alpha_composite(Image.new("RGBA", image.size, "white"), image.convert("RGBA"))
    if image.mode not in ("L", "CMYK"):
        image = image.convert("RGB")
    if icc_profile:
        with suppress(ImageCms.PyCMSError):  # browsers ignore a corrupt profile too
            srgb = ImageCms.createProfile("sRGB")
            image = ImageCms.profileToProfile(image, io.BytesIO(icc_profile), srgb, outputMode="RGB") or image
    return image.convert("RGB")


def _convert_to_8_bit(image: Image.Image) -> Image.Image:
    if image.format == "TIFF":
        tags = image.getexif()
        if image.mode.startswith(("I", "F")):
            return _stretch_contrast(np.array(image, np.float64), tags.get(GDAL_NODATA_TAG))
        if image.mode == "RGB" and np.max(tags.get(ExifTags.Base.BitsPerSample, 8)) > 8:
            samples = np.asarray(image)  # Pillow keeps only the high byte of each color sample
            if np.ptp(samples) < MIN_DEEP_COLOR_LEVELS:
                raise ImageError("the 16-bit color TIFF uses too little of its value range; convert it to 8 bits")
            return _stretch_contrast(samples.astype(np.float32), None)
    elif image.mode.startswith("I"):  # Pillow would clip 16-bit gray, where browsers scale it
        return Image.fromarray((np.asarray(image).clip(0, 65535) >> 8).astype(np.uint8))
    return image


def _stretch_contrast(samples: Array, nodata: str | None) -> Image.Image:
    """Map the range of the valid `samples` to 0-255, in place. Outliers saturate, and invalid samples become 0."""
    is_valid = np.abs(samples) < MAX_SAMPLE_MAGNITUDE
    with suppress(TypeError, ValueError):
        is_valid &= samples != float(nodata or "nan")
    if not is_valid.any():
        raise ImageError("the TIFF has no finite sample; replace the file")
    low, high = np.percentile(samples[is_valid], STRETCH_PERCENTILES, method="nearest", overwrite_input=True)
    if low == high:
        low = samples[is_valid].min()
        high = samples[is_valid].max()
    samples[~is_valid] = low
    samples -= low
    samples *= 255 / ((high - low) or 1)
    return Image.fromarray(samples.clip(0, 255, out=samples).round(out=samples).astype(np.uint8))
