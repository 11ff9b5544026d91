"""Finds objects without an annotation: unmatched detections that resemble the detections with a match."""

from collections.abc import Iterator, Sequence
from typing import NamedTuple

import numpy as np

from boxloop_model.analysis.label_audit.issues import (
    AUDIT_MATCH_IOU,
    LabelIssue,
    compute_issue_score,
    compute_log_sizes,
    list_example_indices,
    select_detections,
)
from boxloop_model.analysis.label_audit.logistic import (
    compute_clipped_logits,
    expand_quadratic_features,
    fit_and_predict_odds,
)
from boxloop_model.analysis.label_audit.second_opinion import SecondOpinion, predict_with_probe
from boxloop_model.data.boxes import Array, Boxes, compute_intersection_matrix, compute_iou_matrix

MIN_UNMATCHED_FOR_PROBE = 20
"""With fewer negative examples, the probe's score is noise that can hide a missing box."""
PART_CONTAINMENT = 0.8
"""A detection that lies this far inside an annotated box, or around one, is a part or a group."""


class _DetectionFeatures(NamedTuple):
    """One row per detection. Duplicates, parts and groups are neither matched nor unmatched."""

    is_matched: Array
    is_unmatched: Array
    features: Array


def find_missing_boxes(
    ground_truths: Sequence[Boxes], predictions: Sequence[Boxes], second_opinions: Sequence[SecondOpinion]
) -> Iterator[LabelIssue]:
    """Yield a scored issue for every unmatched detection."""
    detections_by_example = [select_detections(boxes) for boxes in predictions]
    tables = [_compute_features(*pair) for pair in zip(ground_truths, detections_by_example, strict=True)]
    is_matched, is_unmatched, features = map(np.concatenate, zip(*tables, strict=True))
    if not is_unmatched.any():
        return
    train_mask = is_matched | is_unmatched
    if second_opinions and is_unmatched.sum() >= MIN_UNMATCHED_FOR_PROBE:
        features = np.column_stack([features, predict_with_probe(second_opinions, is_matched, train_mask)])
    detections = Boxes.join(detections_by_example)
    one_hot_classes = np.eye(detections.class_count)[detections.classes]
    odds = fit_and_predict_odds(
        np.column_stack([expand_quadratic_features(features), one_hot_classes]),
        is_matched,
        l2_penalty=len(detections) ** 0.5 / 2,
        train_mask=train_mask,
    )
    example_indices = list_example_indices(detections_by_example)
    for index in np.flatnonzero(is_unmatched).tolist():
        example_index = example_indices[index]
        score = compute_issue_score(odds[index], ground_truths[example_index])
        yield LabelIssue(example_index, "missing", score, labeled=detections[:0], suggested=detections[[index]])


def _compute_features(ground_truth: Boxes, detections: Boxes) -> _DetectionFeatures:
    """Match the detections of one image. No feature depends on a detection's own match, which is the target."""
    # The matrices have the shape (detections, ground truth boxes).
    iou = compute_iou_matrix(detections, ground_truth)
    best_iou = iou.max(axis=1, initial=0)
    is_mutual_best = (iou == iou.max(axis=0, initial=0)) & (iou == best_iou[:, None])
    is_match = is_mutual_best & (iou > AUDIT_MATCH_IOU)
    smaller_areas = np.minimum.outer(detections.areas_px, ground_truth.areas_px).clip(1e-6)
    containment = compute_intersection_matrix(detections, ground_truth) / smaller_areas
    is_peer = (detections.classes[:, None] == ground_truth.classes) & ~is_match  # another box of the same class
    log_sizes = compute_log_sizes(detections)
    size_differences = np.abs(log_sizes[:, None] - compute_log_sizes(ground_truth))

    max_containment = (containment * ~is_match).max(axis=1, initial=0)
    is_matched = is_match.any(axis=1)
    is_unmatched = (best_iou <= AUDIT_MATCH_IOU) & (max_containment < PART_CONTAINMENT)
    peer_size_difference = np.where(is_peer, size_differences, 1).min(axis=1, initial=1)
    other_unmatched_objectness = _sum_others(is_unmatched * detections.objectness)
    mean_matched_objectness = (_sum_others(is_matched * detections.objectness) + 0.4) / (_sum_others(is_matched) + 1)
    features = [
        compute_clipped_logits(detections.objectness),
        detections.confidences / detections.objectness,
        log_sizes,
        max_containment,
        peer_size_difference,
        np.log1p(is_peer.sum(axis=1)),
        np.log1p(3 * other_unmatched_objectness),
        mean_matched_objectness,
    ]
    return _DetectionFeatures(is_matched, is_unmatched, np.column_stack(features))


def _sum_others(values: Array) -> Array:
    """Return for each element the sum of all other elements."""
    return values.sum() - values
