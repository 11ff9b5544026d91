"""File paths in image addresses."""

import base64

import pytest

from boxloop.label_studio.addresses import parse_image_address


@pytest.mark.parametrize(
    ("url", "path"),
    [
        ("/data/upload/4/072de5ab-a_b.jpg", "data/upload/4/072de5ab-a_b.jpg"),
        ("/data/local-files/?d=set%5Cc%C3%A9%20+1.JPG", "set/cé +1.JPG"),
        ("https://host/a%20b.png?Signature=secret", "a b.png"),
        (f"/tasks/1/resolve/?fileuri={base64.urlsafe_b64encode(b's3://bucket/x/y.png').decode()}", "x/y.png"),
        ("C:\\images\\a.png", "images/a.png"),
        ("/data/local-files/?d=../../etc/a.png", "etc/a.png"),
    ],
)
def test_the_file_path_is_extracted_from_an_address(url, path):
    assert parse_image_address(url).path.as_posix() == path
