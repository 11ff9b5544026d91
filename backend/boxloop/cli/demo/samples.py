"""Synthetic images of shapes on a cluttered background."""

import random
from typing import NamedTuple

from PIL import Image, ImageDraw, ImageFilter

from boxloop_model.data.boxes import Boxes, compute_intersection_matrix

SHAPES = ("circle", "square", "triangle")
SAMPLE_SIZE = (640, 480)
BACKGROUND_GRID_SIZE = (4, 3)
CLUTTER_LINE_COUNT = 12
MARGIN_PX = 5
OUTLINE_WIDTH_PX = 8


class SampleImage(NamedTuple):
    image: Image.Image
    boxes: Boxes
    """The ground truth. Class indices refer to SHAPES."""


class SceneStyle(NamedTuple):
    """All ranges are inclusive, and colors are values per channel from 0 to 255."""

    background_seed: int | None = None
    """If set, all images have the same background, as from a fixed camera."""
    background_color_range: tuple[int, int] = (165, 240)
    shape_color_range: tuple[int, int] = (0, 170)
    shape_count_range: tuple[int, int] = (2, 5)
    """Before those that would overlap are omitted."""
    side_range_px: tuple[int, int] = (45, 130)
    class_count: int = len(SHAPES)
    """The image has only the first classes of SHAPES."""
    is_filled: bool = True


DEFAULT_STYLE = SceneStyle()
FIXED_CAMERA_STYLE = SceneStyle(
    background_seed=0, shape_color_range=(50, 90), shape_count_range=(1, 2), side_range_px=(90, 110), class_count=2
)
RARE_STYLES = (
    SceneStyle(background_color_range=(0, 60), shape_color_range=(130, 255)),
    SceneStyle(shape_count_range=(6, 9), side_range_px=(30, 55)),
    SceneStyle(background_color_range=(120, 255), side_range_px=(70, 170), is_filled=False),
)
DEMO_STYLES = (*[FIXED_CAMERA_STYLE] * 7, *RARE_STYLES) * 6
"""One per image of the demo, whose seed is its index. As in real pools, most images are alike, and a class is rare."""


def generate_sample_image(seed: int, style: SceneStyle = DEFAULT_STYLE) -> SampleImage:
    """Return an image with at least one shape. Shapes do not overlap. Equal arguments give equal images."""
    rng = random.Random(seed)
    background_rng = rng if style.background_seed is None else random.Random(style.background_seed)
    image = _generate_background(background_rng, style)
    canvas = ImageDraw.Draw(image)
    boxes = Boxes.empty(len(SHAPES))
    for _ in range(rng.randint(*style.shape_count_range)):
        side_px = rng.randint(*style.side_range_px)
        class_index = rng.randrange(style.class_count)
        left = rng.randint(MARGIN_PX, SAMPLE_SIZE[0] - side_px - MARGIN_PX)
        top = rng.randint(MARGIN_PX, SAMPLE_SIZE[1] - side_px - MARGIN_PX)
        box = Boxes.from_classes([left, top, left + side_px, top + side_px], [class_index], len(SHAPES))
        if not compute_intersection_matrix(box, boxes).any():
            _draw_shape(canvas, SHAPES[class_index], left, top, side_px, rng, style)
            boxes = Boxes.join([boxes, box])
    return SampleImage(image.filter(ImageFilter.GaussianBlur(0.7)), boxes)


def _generate_background(rng: random.Random, style: SceneStyle) -> Image.Image:
    """Return a smooth color gradient that is crossed by random lines."""
    column_count, row_count = BACKGROUND_GRID_SIZE
    grid_colors = [_sample_color(rng, *style.background_color_range) for _ in range(column_count * row_count)]
    grid_pixels = b"".join(map(bytes, grid_colors))
    image = Image.frombytes("RGB", BACKGROUND_GRID_SIZE, grid_pixels).resize(SAMPLE_SIZE, Image.Resampling.BICUBIC)
    canvas = ImageDraw.Draw(image)
    for _ in range(CLUTTER_LINE_COUNT):
        endpoints = [_sample_point(rng), _sample_point(rng)]
        canvas.line(endpoints, fill=_sample_color(rng, 120, 200), width=rng.randint(1, 4))
    return image


def _draw_shape(
    canvas: ImageDraw.ImageDraw, shape: str, left: int, top: int, side_px: int, rng: random.Random, style: SceneStyle
) -> None:
    right = left + side_px - 1  # Pillow includes the last pixel
    bottom = top + side_px - 1
    apex_x = rng.randint(left, right) if shape == "triangle" else left
    color = _sample_color(rng, *style.shape_color_range)
    fill = color if style.is_filled else None
    outline = None if style.is_filled else color
    if shape == "triangle":
        canvas.polygon([(left, bottom), (right, bottom), (apex_x, top)], fill, outline, OUTLINE_WIDTH_PX)
    elif shape == "circle":
        canvas.ellipse((left, top, right, bottom), fill, outline, OUTLINE_WIDTH_PX)
    else:
        canvas.rectangle((left, top, right, bottom), fill, outline, OUTLINE_WIDTH_PX)


def _sample_color(rng: random.Random, min_value: int, max_value: int) -> tuple[int, ...]:
    return tuple(rng.randint(min_value, max_value) for _ in range(3))


def _sample_point(rng: random.Random) -> tuple[int, int]:
    return rng.randrange(SAMPLE_SIZE[0]), rng.randrange(SAMPLE_SIZE[1])
