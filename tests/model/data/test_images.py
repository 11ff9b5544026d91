import pytest
from PIL import Image

from boxloop_model.data.images import LazyImage, get_image_suffix
from boxloop_model.errors import ImageError
from support.images import encode_image


def test_path_with_a_null_character_is_an_image_error(tmp_path):
    with pytest.raises(ImageError, match="null"):
        LazyImage.from_file(tmp_path / "a\0.png")


@pytest.mark.parametrize(("image_format", "expected"), [("JPEG", ".jpg"), ("PNG", ".png"), ("WEBP", ".webp")])
def test_suffix_follows_the_content(image_format, expected):
    assert get_image_suffix(encode_image(Image.new("RGB", (8, 8)), image_format)) == expected
