import io

import numpy as np
import pytest
from PIL import ExifTags, Image

from boxloop_model.data.image_decoding import decode_image
from boxloop_model.data.thumbnails import decode_thumbnail, resize_to_square
from boxloop_model.errors import ImageError
from support.images import create_shapes_png


def encode_shapes(image_format, mode="RGB", orientation=1):
    exif = Image.Exif()
    exif[ExifTags.Base.Orientation] = orientation
    output = io.BytesIO()
    decode_image(create_shapes_png(0)).convert(mode).save(output, image_format, exif=exif)
    return output.getvalue()


@pytest.mark.parametrize(
    "options", [("JPEG", "RGB", 1), ("JPEG", "RGB", 6), ("JPEG", "L", 3), ("JPEG", "CMYK", 1), ("PNG", "RGBA", 1)]
)
def test_a_thumbnail_shows_what_the_full_decoding_shows(options):
    content = encode_shapes(*options)
    expected = np.asarray(resize_to_square(decode_image(content), 32), float)
    assert np.abs(np.asarray(decode_thumbnail(content, 32)) - expected).mean() < 2


@pytest.mark.parametrize("content", [b"no image", encode_shapes("JPEG")[:1500]], ids=["text", "truncated"])
def test_a_damaged_file_is_an_image_error(content):
    with pytest.raises(ImageError):
        decode_thumbnail(content, 32)
