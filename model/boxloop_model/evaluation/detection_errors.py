"""Pairs one image's detections with its ground truth, which tells the kind of each error."""

from dataclasses import dataclass

import numpy as np

from boxloop_model.data.boxes import Array, Boxes, compute_iou_matrix
from boxloop_model.evaluation.corrections import MATCH_IOU

NO_MATCH = -1


@dataclass(frozen=True)
class ImageErrors:
    ground_truth: Boxes
    detections: Boxes
    matched_indices: Array
    """For each detection, the index of its ground truth box or NO_MATCH, shape (detections,)."""

    @property
    def true_classes(self) -> Array:
        """For each detection, the class of its ground truth box or NO_MATCH, shape (detections,)."""
        return np.append(self.ground_truth.classes, NO_MATCH)[self.matched_indices]

    @property
    def is_correct(self) -> Array:
        """Shape (detections,)."""
        return self.true_classes == self.detections.classes

    @property
    def missed_boxes(self) -> Boxes:
        return self.ground_truth[~np.isin(np.arange(len(self.ground_truth)), self.matched_indices)]

    @property
    def error_count(self) -> int:
        """False positives, detections of the wrong class, and missed boxes."""
        return int((~self.is_correct).sum()) + len(self.missed_boxes)


def match_detections(ground_truth: Boxes, detections: Boxes) -> ImageErrors:
    """Let each detection, by descending confidence, take the free box that it overlaps most, from MATCH_IOU on.

    Boxes of the same class are paired first, so that the true positives are those that AP50 counts.
    """
    detections = detections.sort_by_confidence()
    matched_indices = np.full(len(detections), NO_MATCH)
    iou = compute_iou_matrix(detections, ground_truth)
    is_same_class = detections.classes[:, None] == ground_truth.classes
    for is_allowed in (is_same_class, ~is_same_class):
        for index in np.flatnonzero(matched_indices == NO_MATCH):
            allowed_iou = iou[index] * is_allowed[index]
            if allowed_iou.max(initial=0) >= MATCH_IOU:
                matched_indices[index] = allowed_iou.argmax()
                iou[:, matched_indices[index]] = 0
    return ImageErrors(ground_truth, detections, matched_indices)
