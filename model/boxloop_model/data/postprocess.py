"""Score thresholds and duplicate removal, which select the detections that an annotator sees."""

from typing import Any

import numpy as np

from boxloop_model.data.boxes import Array, Boxes, compute_intersection_matrix, compute_iou_matrix, compute_nms_indices

ANY_CLASS_DUPLICATE_IOU = 0.8
SAME_CLASS_DUPLICATE_IOU = 0.55
# A box is also a duplicate if it is nested in one of the same class and of a similar size.
NESTED_CONTAINMENT = 0.9
NESTED_DUPLICATE_IOU = 0.3


def filter_detections(candidates: Boxes, thresholds: Array | float) -> Boxes:
    """Return the boxes that reach their class's threshold, without duplicates, by descending confidence.

    `thresholds` is one number or has the shape (classes,).
    """
    class_thresholds = np.broadcast_to(thresholds, candidates.class_count)
    boxes = candidates[candidates.confidences >= class_thresholds[candidates.classes]].sort_by_confidence()
    iou = compute_iou_matrix(boxes, boxes)
    smaller_areas = np.minimum.outer(boxes.areas_px, boxes.areas_px)
    containment = compute_intersection_matrix(boxes, boxes) / np.maximum(smaller_areas, 1e-9)
    is_same_class = boxes.classes[:, None] == boxes.classes
    return boxes[compute_nms_indices(find_duplicates(iou, containment, is_same_class))]


def find_duplicates(iou: Any, containment: Any, is_same_class: Any) -> Any:
    """Return which pairs of boxes are duplicates. The arguments are arrays or tensors of shape (..., boxes, boxes).

    `containment` is the fraction of the smaller box's area that the larger box covers.
    """
    is_nested = (containment > NESTED_CONTAINMENT) & (iou > NESTED_DUPLICATE_IOU)
    return (iou > ANY_CLASS_DUPLICATE_IOU) | (is_same_class & (is_nested | (iou > SAME_CLASS_DUPLICATE_IOU)))
