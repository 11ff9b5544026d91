"""The image loader against Chromium, in which annotators draw the boxes."""

import io

import numpy as np
import pytest
from PIL import Image

from boxloop_model.data.images import decode_image, read_image_size
from support.image_files import create_unusual_files
from support.images import encode_image
from support.label_studio import to_data_uri

CELL_PX = 160
MEASURE_IMAGES = """async () => {
    await Promise.allSettled([...document.images].map(image => image.decode()));
    return [...document.images].map(image => [image.naturalWidth, image.naturalHeight, image.x, image.y]);
}"""
READ_SIZE_AND_CORNER_PIXEL = """async source => {
    const image = new Image();
    image.src = source;
    await image.decode();
    const context = new OffscreenCanvas(image.width, image.height).getContext("2d");
    context.fillStyle = "white";
    context.fillRect(0, 0, image.width, image.height);
    context.drawImage(image, 0, 0);
    return [[image.width, image.height], [...context.getImageData(4, 4, 1, 1).data].slice(0, 3)];
}"""


def test_decode_returns_the_pixels_that_chromium_displays(page):
    files = create_unusual_files()
    cells = [
        f'<div style="width: {CELL_PX}px; height: {CELL_PX}px; float: left"><img src="{to_data_uri(content)}"></div>'
        for content in files.values()
    ]
    page.set_content(f'<body style="margin: 0; background: white">{"".join(cells)}</body>')
    measurements = page.evaluate(MEASURE_IMAGES)
    screenshot = Image.open(io.BytesIO(page.screenshot(full_page=True))).convert("RGB")

    mismatches = {}
    for (name, content), (width, height, x, y) in zip(files.items(), measurements, strict=True):
        actual = decode_image(content)
        if not actual.size == read_image_size(content) == (width, height):
            mismatches[name] = f"size {actual.size}, expected {(width, height)}"
            continue
        expected = np.asarray(screenshot.crop((x, y, x + width, y + height)), float)
        if (difference := np.abs(np.asarray(actual) - expected).mean()) > 5:
            mismatches[name] = f"mean absolute difference {difference:.0f}"
    assert mismatches == {}


def test_decode_applies_orientations_and_color_modes_as_a_canvas_does(page):
    image = Image.new("RGB", (64, 32), (40, 90, 200))
    image.paste((220, 60, 30), (0, 0, 32, 16))
    files = {
        "16-bit": encode_image(Image.fromarray(np.full((32, 64), 30000, np.uint16))),
        "semi-transparent": encode_image(Image.new("RGBA", (64, 32), (0, 0, 0, 128))),
    }
    for image_format in ("JPEG", "PNG", "WEBP", "AVIF"):
        for orientation in (1, 3, 6, 7):
            files[f"{image_format}, orientation {orientation}"] = encode_image(image, image_format, orientation)
    for image_format, mode in [("JPEG", "L"), ("GIF", "P"), ("BMP", "RGB")]:
        files[f"{image_format}, mode {mode}"] = encode_image(image.convert(mode), image_format)

    for name, content in files.items():
        expected_size, expected_pixel = page.evaluate(READ_SIZE_AND_CORNER_PIXEL, to_data_uri(content))
        actual = decode_image(content)
        assert list(actual.size) == expected_size, name
        assert actual.getpixel((4, 4)) == pytest.approx(tuple(expected_pixel), abs=30), name
