"""CALD's cutouts, which hide part of a detected object. One on the background would test nothing."""

from dataclasses import replace

import numpy as np

from boxloop_model.data import transforms
from boxloop_model.data.boxes import Boxes, compute_intersection_matrix
from boxloop_model.data.images import ImageTransform, LazyImage

PATCH_COUNT = 2
CANDIDATE_PATCH_COUNT = 50
# The limits for the largest fraction of a box's area that a patch covers.
MIN_COVERED_FRACTION = 0.1
MAX_COVERED_FRACTION = 0.4


def create_object_cutout(image: LazyImage, detections: Boxes) -> ImageTransform:
    """Return a transform that erases up to PATCH_COUNT rectangles.

    The candidates depend only on `image`, so similar `detections` select the same ones, whose features stay cached.
    """
    cutout = transforms.create_cutout(image.size, CANDIDATE_PATCH_COUNT, transforms.get_image_seed(image))
    patches = Boxes.from_classes(cutout.cutout_boxes_px, [0] * CANDIDATE_PATCH_COUNT, 1)
    covered_fractions = compute_intersection_matrix(patches, detections) / np.maximum(detections.areas_px, 1e-9)
    max_fractions = covered_fractions.max(axis=1, initial=0)
    indices = np.flatnonzero((max_fractions >= MIN_COVERED_FRACTION) & (max_fractions <= MAX_COVERED_FRACTION))
    return replace(cutout, cutout_boxes_px=tuple(cutout.cutout_boxes_px[index] for index in indices[:PATCH_COUNT]))
