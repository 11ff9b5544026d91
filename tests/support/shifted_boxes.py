"""Four ground-truth boxes of two classes, and predictions at a known distance from them."""

import numpy as np

from boxloop_model.data.boxes import Boxes

GROUND_TRUTH = Boxes.from_classes([(x, 0, x + 40, 40) for x in range(0, 400, 100)], [0, 0, 1, 1], 2)
NO_BOXES = GROUND_TRUTH[:0]


def shift_ground_truth(offset_px, score=0.9):
    """Return `GROUND_TRUTH` moved down by `offset_px`. `score` is one number, or an array with one per class."""
    return GROUND_TRUTH.with_coordinates(GROUND_TRUTH.xyxy_px + np.tile([0, offset_px], 2)).scale_scores(score)
