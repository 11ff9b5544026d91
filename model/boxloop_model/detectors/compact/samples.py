"""The compact detector's training inputs, and the augmented views that are cropped from them."""

import random
from collections.abc import Callable, Sequence
from functools import lru_cache, partial
from typing import NamedTuple

import numpy as np
from PIL import Image, ImageEnhance

from boxloop_model.data.boxes import Array, Boxes, Size
from boxloop_model.data.dataset import LabeledImage
from boxloop_model.data.images import FILL_COLOR, LazyImage
from boxloop_model.data.transforms import create_flip
from boxloop_model.detectors.quick.heads.dense_windows import draw_region
from boxloop_model.detectors.quick.samples import MIN_BOX_SIDE_PX, split_into_tiles
from boxloop_model.features.tiling import TilingConfig
from boxloop_model.features.types import CELL_PX

MAX_INPUTS_IN_MEMORY = 1000  # up to 1.2 MB each at the automatic input sizes
MAX_LOG_COLOR_FACTOR = 0.3
COLOR_ENHANCERS = (ImageEnhance.Brightness, ImageEnhance.Contrast, ImageEnhance.Color)


class PixelSample(NamedTuple):
    """An image or one of its tiles, at the size at which the backbone sees it."""

    example: LabeledImage
    """The image from which the sample is derived."""
    boxes: Boxes
    """The targets, in the sample's pixels."""
    get_pixels: Callable[[], Image.Image]


class PixelView(NamedTuple):
    pixels: Image.Image
    boxes: Boxes


def create_samples(examples: Sequence[LabeledImage], size: Size, tiling: TilingConfig) -> list[PixelSample]:
    """Return the samples of all `examples`, in order, for a network that resizes images to `size`. None is decoded."""
    has_tiles = bool(tiling.create_tiles(size))

    @lru_cache(MAX_INPUTS_IN_MEMORY)
    def get_pixels(image: LazyImage, input_size: Size) -> Image.Image:
        return image.get_pixels().resize(input_size, Image.Resampling.BILINEAR)

    samples = []
    for example in examples:
        for part in split_into_tiles(_resize_example(example, size), tiling) if has_tiles else [example]:
            input_size = tiling.compute_input_size(part.image.size) if has_tiles else size
            boxes = part.boxes.resize(part.image.size, input_size)
            boxes = boxes[boxes.wh_px.max(axis=1) >= MIN_BOX_SIDE_PX]
            samples.append(PixelSample(example, boxes, partial(get_pixels, part.image, input_size)))
    return samples


def sample_view(sample: PixelSample, side_px: int, class_weights: Array, rng: random.Random) -> PixelView:
    """Return a randomly placed, scaled, flipped and recolored square of `side_px` from `sample`."""
    source = sample.get_pixels()
    region = draw_region(sample.boxes, source.size, side_px, class_weights, rng)
    # The region is aligned to cells, which would show the backbone each object at one offset only.
    offset_px = np.array([rng.uniform(-0.5, 0.5) * CELL_PX for _ in range(2)])
    region = region._replace(corner_px=region.corner_px + offset_px)
    extent_px = [*region.corner_px, *(region.corner_px + region.wh_px)]
    size = (side_px, side_px)
    pixels = source.transform(size, Image.Transform.EXTENT, extent_px, Image.Resampling.BILINEAR, fillcolor=FILL_COLOR)
    boxes = region.map_boxes(sample.boxes, side_px)
    if rng.random() < 0.5:
        pixels = pixels.transpose(Image.Transpose.FLIP_LEFT_RIGHT)
        boxes = create_flip(size).map_boxes(boxes)
    for enhancer in COLOR_ENHANCERS:
        pixels = enhancer(pixels).enhance(np.exp(rng.uniform(-1, 1) * MAX_LOG_COLOR_FACTOR))
    return PixelView(pixels, boxes)


def _resize_example(example: LabeledImage, size: Size) -> LabeledImage:
    source = example.image
    image = LazyImage(f"{source.key} {size}", size, lambda: source.read().resize(size, Image.Resampling.BILINEAR))
    return LabeledImage(image, example.boxes.resize(source.size, size), example.unannotated_classes)
