"""Decoding of image files, including those that are malformed or that no browser displays."""

import io
import random
import struct

import numpy as np
import pytest
from PIL import Image

from boxloop_model.data.image_decoding import decode_image, read_image_size
from boxloop_model.errors import ImageError
from support.image_files import create_quadrant_image, create_unusual_files, encode_apng_with_partial_first_frame
from support.images import encode_image

NOISE = Image.fromarray(np.random.default_rng(0).integers(0, 256, (48, 64, 3), np.uint8))
JPEG_OPTIONS = [{}, {"progressive": True}, {"restart_marker_rows": 1}]


@pytest.mark.parametrize("image_format", ["JPEG", "PNG", "TIFF"])
def test_exif_orientation_is_applied(image_format):
    image = Image.new("RGB", (400, 200), "black")
    image.paste("white", (0, 0, 50, 50))
    content = encode_image(image, image_format, orientation=6)
    assert read_image_size(content) == decode_image(content).size == (200, 400)
    assert min(decode_image(content).getpixel((190, 10))) > 240


@pytest.mark.parametrize(
    ("content", "cause"),
    [
        (b"", "not an image"),
        (b"%!PS-Adobe-3.0 EPSF-3.0\n%%BoundingBox: 0 0 9 9\n", "not an image"),
        (encode_image(Image.effect_noise((99, 99), 50), "JPEG")[:2000], "damaged"),
        (encode_image(Image.new("1", (9000, 9000))), "megapixels"),
    ],
    ids=["empty", "postscript", "truncated", "huge"],
)
def test_invalid_image_error_names_the_cause(content, cause):
    with pytest.raises(ImageError, match=cause):
        decode_image(content)


@pytest.mark.parametrize("options", JPEG_OPTIONS)
@pytest.mark.parametrize("missing_byte_count", [1, 2])
def test_jpeg_without_its_end_marker_is_decoded_completely(options, missing_byte_count):
    content = encode_image(NOISE, "JPEG", orientation=6, **options)
    assert decode_image(content[:-missing_byte_count]).tobytes() == decode_image(content).tobytes()


@pytest.mark.parametrize("options", JPEG_OPTIONS)
def test_jpeg_with_incomplete_scan_data_is_an_error(options):
    content = encode_image(NOISE, "JPEG", **options)
    lengths = [len(content) - 40, len(content) * 3 // 4]
    if "restart_marker_rows" in options:
        lengths += [content.rindex(b"\xff\xd0") + offset for offset in range(3)]
    for length in lengths:
        with pytest.raises(ImageError, match="truncated"):
            decode_image(content[:length])


def test_truncated_png_is_an_error():
    with pytest.raises(ImageError, match="damaged"):
        decode_image(encode_image(NOISE)[:-500])


def test_pixel_limit_applies_to_the_canvas_of_an_animation():
    gif = encode_image(create_quadrant_image(), "GIF")
    for content in (
        gif[:6] + struct.pack("<HH", 9000, 9000) + gif[10:],
        encode_apng_with_partial_first_frame(Image.new("1", (9000, 9000))),
    ):
        with pytest.raises(ImageError, match="megapixels"):
            decode_image(content)


@pytest.mark.parametrize(
    ("dtype", "background", "foreground", "outlier"),
    [
        (np.float32, 0.2, 0.8, np.nan),
        (np.float32, -5, -4, -3.4e38),
        (np.int32, 20, 200, 20),
        (np.uint16, 7800, 7900, 0),
        (np.uint16, 7800, 7900, 65535),
    ],
)
def test_deep_tiff_is_contrast_stretched(dtype, background, foreground, outlier):
    samples = np.full((100, 200), background, dtype)
    samples[20:60, 20:80] = foreground
    samples[0, 0] = outlier
    image = decode_image(encode_image(Image.fromarray(samples), "TIFF"))
    assert (image.getpixel((50, 40)), image.getpixel((150, 40))) == ((255, 255, 255), (0, 0, 0))


def test_saved_copy_of_a_decoded_image_has_no_orientation_tag():
    image = decode_image(encode_image(create_quadrant_image(), "JPEG", orientation=6))
    assert not Image.open(io.BytesIO(encode_image(image, "AVIF"))).getexif()
    assert not image.getexif()


@pytest.mark.filterwarnings("ignore")
def test_corrupted_files_decode_at_the_header_size_or_raise_image_error():
    rng = random.Random(0)
    error_count = 0
    files = [*create_unusual_files().values(), encode_image(NOISE, "TIFF", orientation=6)]
    for content in files * 4:
        corrupted = bytearray(content)
        for _ in range(3):
            corrupted[rng.randrange(min(len(content), 300))] = rng.randrange(256)
        try:
            size = read_image_size(bytes(corrupted))
            if size[0] * size[1] < 10**6:
                assert decode_image(bytes(corrupted)).size == size
        except ImageError:
            error_count += 1
    assert 0 < error_count < 4 * len(files)
