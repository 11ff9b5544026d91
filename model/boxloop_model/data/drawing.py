"""Draws boxes with captions on images."""

import io
from collections.abc import Sequence
from functools import cache
from pathlib import Path
from typing import NamedTuple

import matplotlib
import numpy as np
from PIL import Image, ImageDraw, ImageFont

from boxloop_model.data.boxes import Array, Boxes, scale_xyxy
from boxloop_model.data.contours import to_polygon
from boxloop_model.data.dataset import Label
from boxloop_model.data.images import LazyImage
from boxloop_model.data.outlined_boxes import list_outlines

MIN_LONG_SIDE_PX = 800
MAX_LONG_SIDE_PX = 2000
FONT_SIZE_PX = 13
LINE_WIDTH_PX = 2
MAX_CAPTION_CHARACTERS = 60
JPEG_QUALITY = 90
CLASS_COLORS = ("#56b4e9", "#e69f00", "#00d29a", "#f0e442", "#ff7f50", "#ee99c9", "#b9a3ff", "#ffffff")
"""Light, so that black captions are legible on them."""


class DrawnBox(NamedTuple):
    xyxy_px: Array
    """Shape (4,)."""
    color: str
    caption: str = ""
    outline_px: Array | None = None
    """The vertices to draw instead of the box, shape (vertices, 2)."""


def render_detections(image: LazyImage, boxes: Boxes, labels: Sequence[Label]) -> bytes:
    """Return a JPEG file that shows each box with its class and its confidence."""
    drawn_boxes = [
        DrawnBox(
            xyxy_px,
            CLASS_COLORS[index % len(CLASS_COLORS)],
            f"{labels[index].name} {confidence:.2f}",
            to_polygon(outline, image.size).to_pixels(image.size) if outline else None,
        )
        for xyxy_px, index, confidence, outline in zip(
            boxes.xyxy_px, boxes.classes, boxes.confidences, list_outlines(boxes), strict=True
        )
    ]
    return render_boxes(image, drawn_boxes[::-1])


def render_boxes(image: LazyImage, boxes: Sequence[DrawnBox]) -> bytes:
    """Return a JPEG file of the image, scaled to a size at which captions are legible. Later boxes are on top."""
    long_side_px = max(image.size)
    scale = min(max(long_side_px, MIN_LONG_SIDE_PX), MAX_LONG_SIDE_PX) / long_side_px
    width, height = (max(1, round(side * scale)) for side in image.size)
    canvas = image.read().resize((width, height), Image.Resampling.BILINEAR)
    draw = ImageDraw.Draw(canvas)
    rectangles = [scale_xyxy(box.xyxy_px, np.full(2, scale)).tolist() for box in boxes]
    for box, rectangle in zip(boxes, rectangles, strict=True):
        if box.outline_px is None:
            draw.rectangle(rectangle, outline=box.color, width=LINE_WIDTH_PX)
        else:
            draw.line((np.vstack([box.outline_px, box.outline_px[:1]]) * scale).tolist(), box.color, LINE_WIDTH_PX)
    for box, (left, top, _, _) in zip(boxes, rectangles, strict=True):
        if caption := " ".join(box.caption.split())[:MAX_CAPTION_CHARACTERS]:
            _, _, text_width, text_height = _load_font().getbbox(caption)
            x = max(0, min(left, width - text_width))
            y = max(0, top - text_height)
            draw.rectangle((x, y, x + text_width, y + text_height), fill=box.color)
            draw.text((x, y), caption, fill="black", font=_load_font())
    buffer = io.BytesIO()
    canvas.save(buffer, "JPEG", quality=JPEG_QUALITY)
    return buffer.getvalue()


@cache
def _load_font() -> ImageFont.FreeTypeFont:
    """Matplotlib's font covers far more scripts than Pillow's, and is the same on every system."""
    return ImageFont.truetype(Path(matplotlib.get_data_path(), "fonts", "ttf", "DejaVuSans.ttf"), FONT_SIZE_PX)
