"""Random outlines, and the true outlines of the generated shapes."""

import numpy as np

from boxloop.cli.demo.samples import SAMPLE_SIZE, generate_sample_image
from boxloop_model.data.outlined_boxes import attach_outlines
from boxloop_model.data.outlines import Mask, Polygon
from support.images import create_shapes_example

MAX_COLOR_DISTANCE = 25


def create_random_polygon(rng):
    """Return a star-shaped polygon around the image's center."""
    angles = np.linspace(0, 2 * np.pi, rng.integers(5, 30), endpoint=False) + rng.random()
    radii = rng.uniform(0.2, 0.45, len(angles))
    return Polygon(0.5 + radii[:, None] * np.column_stack([np.cos(angles), np.sin(angles)]))


def create_random_mask(rng, size):
    """Return blocks and single pixels, with holes, of which some touch the image's corners."""
    width, height = size
    blocks = (rng.random((height // 20, width // 20)) < rng.random()).repeat(20, axis=0).repeat(20, axis=1)
    return Mask.from_bitmap(blocks ^ (rng.random(blocks.shape) < 0.01), size)


def select_low_threshold(model, seed):
    """Return a threshold at which a model with few training steps shows a few boxes on a generated image."""
    return float(model.predict(create_shapes_example(seed).image).confidences[5])


def create_outlined_shapes(seed):
    """Return the boxes of a generated image, each with the mask of the pixels that have its shape's color."""
    image, boxes = generate_sample_image(seed)
    pixels = np.asarray(image, int)
    masks = []
    for left, top, right, bottom in boxes.xyxy_px.astype(int):
        crop = pixels[top:bottom, left:right]
        color = crop[-len(crop) // 5, crop.shape[1] // 2]
        masks.append(Mask.from_bitmap(np.abs(crop - color).max(axis=2) < MAX_COLOR_DISTANCE, SAMPLE_SIZE, left, top))
    return attach_outlines(boxes, masks, SAMPLE_SIZE)
