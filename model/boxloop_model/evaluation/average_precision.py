"""COCO average precision (AP), for all images or for any subset of them.

A standard error needs the AP of many subsets. The COCO evaluator would match every box again for each, which takes
longer than a retraining, so this module matches once. It rounds boxes and scores as `to_coco_results` does, so its AP
equals the evaluator's on the results that boxloop writes. A test holds it to faster-coco-eval.
"""

from collections.abc import Collection, Sequence
from dataclasses import dataclass
from functools import cache
from typing import NamedTuple

import numpy as np

from boxloop_model.data.boxes import Array, Boxes, compute_intersection_matrix
from boxloop_model.data.class_shapes import count_shapes, find_annotated_shape
from boxloop_model.data.coco import MIN_RESULT_SCORE, to_result_scores, to_result_xywh
from boxloop_model.data.outlined_boxes import OutlinedBoxes, rasterize_object
from boxloop_model.data.outlines import compute_mask_iou
from boxloop_model.data.shapes import Shape

IOU_THRESHOLDS = np.linspace(0.5, 0.95, 10)
AP50_INDEX = 0
AP75_INDEX = 5
RECALL_THRESHOLDS = np.linspace(0, 1, 101)
MAX_DETECTIONS_PER_CLASS = 100
"""The limit applies to each image."""
MIN_BOX_IOU_FOR_MASKS = 0.1
"""Two masks count as disjoint if their boxes overlap less, which spares the segmenter most false candidates."""


@dataclass(frozen=True)
class ApScores:
    """Average precisions from 0 to 100. A class without ground truth has NaN and is excluded from the means."""

    ap: float
    ap50: float
    ap75: float
    ap_by_class: Array

    @classmethod
    def from_table(cls, ap_table: Array) -> ApScores:
        """Average a result of `DetectionMatches.compute_ap_table`. Without any ground truth, the means are 0."""
        ap_by_class = ap_table.mean(axis=0)
        has_ground_truth = ~np.isnan(ap_by_class)
        if not has_ground_truth.any():
            return cls(0.0, 0.0, 0.0, ap_by_class)
        ap_by_iou = ap_table[:, has_ground_truth].mean(axis=1)
        return cls(float(ap_by_iou.mean()), float(ap_by_iou[AP50_INDEX]), float(ap_by_iou[AP75_INDEX]), ap_by_class)


class _Detections(NamedTuple):
    """Parallel arrays with one row for each box and each class for which it has a score."""

    image_indices: Array
    classes: Array
    scores: Array
    is_true_positive: Array
    """Shape (detections, IoU thresholds)."""


class DetectionMatches:
    """The predictions of several images, matched to their ground truth at each IoU threshold."""

    def __init__(
        self, ground_truths: Sequence[Boxes], predictions: Sequence[Boxes], mask_classes: Collection[int] = ()
    ) -> None:
        """Objects of `mask_classes` are compared by their masks. One without an outline has its box as its mask."""
        self._box_counts = np.array([(boxes.class_scores > 0).sum(axis=0) for boxes in ground_truths])
        pairs = enumerate(zip(ground_truths, predictions, strict=True))
        by_image = [_match_image(index, *pair, mask_classes) for index, pair in pairs]
        detections = _Detections(*map(np.concatenate, zip(*by_image, strict=True)))
        order = np.argsort(-detections.scores, kind="stable")
        self._detections = _Detections(*(column[order] for column in detections))

    def compute_ap_table(self, image_mask: Array) -> Array:
        """Return the AP on the images that `image_mask` selects, shape (IoU thresholds, classes).

        A class without ground truth in these images has NaN.
        """
        box_counts = self._box_counts[image_mask].sum(axis=0)
        is_selected = image_mask[self._detections.image_indices]
        precisions = np.full((len(IOU_THRESHOLDS), len(RECALL_THRESHOLDS), len(box_counts)), np.nan)
        for class_index in np.flatnonzero(box_counts):
            rows = is_selected & (self._detections.classes == class_index)
            is_true_positive = self._detections.is_true_positive[rows]
            precisions[:, :, class_index] = _interpolate_precisions(is_true_positive, box_counts[class_index])
        return 100 * precisions.mean(axis=1)


def compute_ap(
    ground_truths: Sequence[Boxes], predictions: Sequence[Boxes], mask_classes: Collection[int] = ()
) -> ApScores:
    """Return the AP of `predictions`. Both sequences have one entry per image, and must not be empty."""
    all_images = np.ones(len(ground_truths), bool)
    return ApScores.from_table(DetectionMatches(ground_truths, predictions, mask_classes).compute_ap_table(all_images))


def find_mask_classes(ground_truths: Sequence[Boxes]) -> list[int]:
    """Return the classes that are annotated with outlines. This depends on no model, so that any two compare."""
    if not any(isinstance(boxes, OutlinedBoxes) for boxes in ground_truths):
        return []
    counts = count_shapes(ground_truths, ground_truths[0].class_count)
    return [
        index for index, count in enumerate(counts) if not count[Shape.BOX] or find_annotated_shape(count) != Shape.BOX
    ]


def _match_image(
    image_index: int, ground_truth: Boxes, prediction: Boxes, mask_classes: Collection[int]
) -> _Detections:
    scores = to_result_scores(prediction)
    # Each column of these arrays is one class, with its boxes by descending score.
    box_indices = np.argsort(-scores, axis=0, kind="stable")[:MAX_DETECTIONS_PER_CLASS]
    sorted_scores = np.take_along_axis(scores, box_indices, axis=0)
    is_detection = sorted_scores >= MIN_RESULT_SCORE
    is_true_positive = np.zeros((*sorted_scores.shape, len(IOU_THRESHOLDS)), bool)

    iou = _compute_rounded_iou_matrix(prediction, ground_truth)
    is_of_class = ground_truth.class_scores > 0
    for class_index in np.flatnonzero(is_of_class.any(axis=0)):
        count = is_detection[:, class_index].sum()
        class_iou = iou[np.ix_(box_indices[:count, class_index], is_of_class[:, class_index])]
        if class_index in mask_classes:
            detections = prediction[box_indices[:count, class_index]]
            class_iou = _compute_mask_iou_matrix(detections, ground_truth[is_of_class[:, class_index]], class_iou)
        is_true_positive[:count, class_index] = _match_greedily(class_iou)

    _, classes = np.nonzero(is_detection)
    image_indices = np.full(len(classes), image_index)
    return _Detections(image_indices, classes, sorted_scores[is_detection], is_true_positive[is_detection])


def _compute_mask_iou_matrix(detections: Boxes, ground_truth: Boxes, box_iou: Array) -> Array:
    """`box_iou` and the result have the shape (detections, ground truth boxes)."""
    outlined = [boxes for boxes in (ground_truth, detections) if isinstance(boxes, OutlinedBoxes)]
    if not outlined:
        return box_iou
    size = outlined[0].image_size
    get_detection_mask = cache(lambda index: rasterize_object(detections, index, size))
    get_true_mask = cache(lambda index: rasterize_object(ground_truth, index, size))
    mask_iou = np.zeros_like(box_iou)
    for row, column in np.argwhere(box_iou >= MIN_BOX_IOU_FOR_MASKS).tolist():
        mask_iou[row, column] = compute_mask_iou(get_detection_mask(row), get_true_mask(column))
    return mask_iou


def _compute_rounded_iou_matrix(first: Boxes, second: Boxes) -> Array:
    """Return the IoU as the evaluator computes it from rounded x, y, width and height, to the last bit."""
    rounded = []
    areas = []
    for boxes in (first, second):
        xy, wh = np.hsplit(to_result_xywh(boxes), 2)
        rounded.append(Boxes(np.hstack([xy, xy + wh]), boxes.class_scores))
        areas.append(wh.prod(axis=1))
    intersections = compute_intersection_matrix(*rounded)
    return intersections / np.maximum(np.add.outer(*areas) - intersections, 1e-9)


def _match_greedily(iou: Array) -> Array:
    """Let each detection in turn take the unmatched ground truth box that it overlaps most.

    `iou` has the shape (detections, ground truth boxes), with the detections by descending score.
    Return which detections are true positives, shape (detections, IoU thresholds).
    """
    iou = iou[:, ::-1]  # of boxes with equal IoU, the evaluator takes the last
    threshold_indices = np.arange(len(IOU_THRESHOLDS))
    is_true_positive = np.zeros((len(iou), len(IOU_THRESHOLDS)), bool)
    is_unmatched = np.ones((len(IOU_THRESHOLDS), iou.shape[1]), bool)
    for index in np.flatnonzero(iou.max(axis=1) >= IOU_THRESHOLDS[0]):
        available_iou = iou[index] * is_unmatched
        best_indices = available_iou.argmax(axis=1)
        is_true_positive[index] = available_iou[threshold_indices, best_indices] >= IOU_THRESHOLDS
        is_unmatched[threshold_indices, best_indices] &= ~is_true_positive[index]
    return is_true_positive


def _interpolate_precisions(is_true_positive: Array, ground_truth_count: int) -> Array:
    """Return the highest precision at or above each recall threshold, shape (IoU thresholds, recall thresholds).

    `is_true_positive` has the shape (detections, IoU thresholds), with the detections by descending score.
    """
    true_positive_counts = is_true_positive.cumsum(axis=0).T
    recalls = true_positive_counts / ground_truth_count
    precisions = true_positive_counts / np.arange(1, len(is_true_positive) + 1)
    precisions = np.pad(precisions, ((0, 0), (0, 1)))  # a recall that is never reached has precision 0
    envelopes = np.maximum.accumulate(precisions[:, ::-1], axis=1)[:, ::-1]
    curves = zip(envelopes, recalls, strict=True)
    return np.array([envelope[np.searchsorted(recall, RECALL_THRESHOLDS)] for envelope, recall in curves])
