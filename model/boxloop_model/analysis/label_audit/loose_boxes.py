"""Finds annotated boxes that do not fit their object: those that resemble distorted copies of the annotations."""

from collections.abc import Iterator, Sequence
from typing import NamedTuple

import numpy as np

from boxloop_model.analysis.label_audit.issues import (
    AUDIT_MATCH_IOU,
    LabelIssue,
    compute_issue_score,
    compute_log_sizes,
    list_example_indices,
)
from boxloop_model.analysis.label_audit.logistic import expand_quadratic_features, fit_and_predict_odds
from boxloop_model.analysis.label_audit.second_opinion import SecondOpinion, compare_with_proposals
from boxloop_model.data.boxes import Array, Boxes, compute_intersection_matrix, compute_iou_matrix

DISTORTED_IOU_RANGE = (0.35, 0.65)
DISTORTED_COPY_COUNT = 2
EDGE_NOISE_STD = 0.22  # as a fraction of the box's side
NOISE_DRAW_COUNT = 16
NO_MATCH = -1


class _BoxFeatures(NamedTuple):
    prediction_indices: Array
    """The index of each box's best matching prediction, or NO_MATCH, shape (boxes,)."""
    features: Array
    """Shape (boxes, features)."""


def find_loose_boxes(
    ground_truths: Sequence[Boxes], predictions: Sequence[Boxes], second_opinions: Sequence[SecondOpinion]
) -> Iterator[LabelIssue]:
    """Yield a scored issue for every annotated box that a prediction matches."""
    rng = np.random.default_rng(0)
    variants = [ground_truths]
    for _ in range(DISTORTED_COPY_COUNT):
        variants.append([_distort_boxes(ground_truth, rng) for ground_truth in ground_truths])
    tables = [
        _compute_features(variant_boxes, ground_truth, prediction)
        for variant in variants
        for variant_boxes, ground_truth, prediction in zip(variant, ground_truths, predictions, strict=True)
    ]
    # The rows of the annotated boxes come first, followed by those of each distorted copy.
    prediction_indices, features = map(np.concatenate, zip(*tables, strict=True))
    if second_opinions:
        proposal_features = [
            compare_with_proposals(variant_boxes, opinion.proposals)
            for variant in variants
            for variant_boxes, opinion in zip(variant, second_opinions, strict=True)
        ]
        features = np.column_stack([features, np.concatenate(proposal_features)])
    boxes = Boxes.join(ground_truths)
    is_distorted = np.arange(len(features)) >= len(boxes)

    one_hot_classes = np.tile(boxes.class_scores, (len(variants), 1))
    log_sizes = features[:, 0]
    sizes_by_class = one_hot_classes * (log_sizes - log_sizes.mean())[:, None]
    inputs = np.column_stack([expand_quadratic_features(features), one_hot_classes, sizes_by_class])
    odds = fit_and_predict_odds(inputs, is_distorted, l2_penalty=len(boxes) ** 0.5 / 2) / DISTORTED_COPY_COUNT

    for index, example_index in enumerate(list_example_indices(ground_truths)):
        if prediction_indices[index] != NO_MATCH:
            score = compute_issue_score(odds[index], ground_truths[example_index])
            suggested = predictions[example_index][[prediction_indices[index]]]
            yield LabelIssue(example_index, "loose", score, labeled=boxes[[index]], suggested=suggested)


def _distort_boxes(boxes: Boxes, rng: np.random.Generator) -> Boxes:
    """Add Gaussian noise to each edge. Of several draws, a box takes the one nearest to a random IoU."""
    unit_box = Boxes.from_classes([0, 0, 1, 1], [0], 1)
    offsets = rng.normal(0, EDGE_NOISE_STD, (len(boxes), NOISE_DRAW_COUNT, 4))
    xyxy = (unit_box.xyxy_px + offsets).reshape(-1, 4)
    ious = compute_iou_matrix(Boxes(xyxy, np.ones((len(xyxy), 1))), unit_box).reshape(offsets.shape[:2])
    draw_indices = np.abs(ious - rng.uniform(*DISTORTED_IOU_RANGE, (len(boxes), 1))).argmin(axis=1)
    offsets_px = offsets[np.arange(len(boxes)), draw_indices] * np.tile(boxes.wh_px, 2)
    return boxes.with_coordinates(boxes.xyxy_px + offsets_px)


def _compute_features(boxes: Boxes, ground_truth: Boxes, prediction: Boxes) -> _BoxFeatures:
    """Describe `boxes`, which are `ground_truth` or a distorted copy of it. The first feature is the log size."""
    prediction_indices, agreement_features = _compare_with_predictions(boxes, prediction)
    log_aspect_ratios = np.log((boxes.wh_px[:, 0] + 1) / (boxes.wh_px[:, 1] + 1))
    features = np.column_stack([_compute_size_features(boxes, ground_truth), log_aspect_ratios, agreement_features])
    return _BoxFeatures(prediction_indices, features)


def _compute_size_features(boxes: Boxes, ground_truth: Boxes) -> Array:
    """Return the log size, its z-score among the image's other boxes of the class, and their spread: (boxes, 3)."""
    is_peer = (ground_truth.classes[:, None] == ground_truth.classes) & ~np.eye(len(ground_truth), dtype=bool)
    peer_counts = is_peer.sum(axis=1)
    annotated_sizes = compute_log_sizes(ground_truth)
    peer_means = is_peer @ annotated_sizes / peer_counts.clip(1)
    squared_deviations = (is_peer * np.square(annotated_sizes - peer_means[:, None])).sum(axis=1)
    peer_stds = np.sqrt((squared_deviations + 0.2) / (peer_counts + 0.5))  # smoothed, since peers are few
    log_sizes = compute_log_sizes(boxes)
    z_scores = ((log_sizes - peer_means) / peer_stds * (peer_counts > 0)).clip(-4, 4)
    return np.column_stack([log_sizes, z_scores, peer_stds])


def _compare_with_predictions(boxes: Boxes, prediction: Boxes) -> _BoxFeatures:
    """Match each box to a prediction, and describe how well the two agree. Without a match, the features are 0."""
    prediction_indices = np.full(len(boxes), NO_MATCH)
    features = np.zeros((len(boxes), 5))
    iou = compute_iou_matrix(boxes, prediction)
    match_scores = np.square(iou) * prediction.objectness * (iou > AUDIT_MATCH_IOU)
    is_matched = match_scores.any(axis=1)
    if is_matched.any():
        best_indices = match_scores[is_matched].argmax(axis=1)
        annotated = boxes[is_matched]
        predicted = prediction[best_indices]
        log_side_ratios = np.sort(np.log((annotated.wh_px + 1) / (predicted.wh_px + 1)))
        containment = compute_intersection_matrix(annotated, predicted).diagonal() / predicted.areas_px
        match_ious = iou[is_matched, best_indices]
        prediction_indices[is_matched] = best_indices
        features[is_matched] = np.column_stack([log_side_ratios, containment, match_ious, predicted.objectness])
    return _BoxFeatures(prediction_indices, features)
