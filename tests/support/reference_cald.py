"""A reference implementation of CALD's first stage that follows the paper's equations with plain Python loops."""

import math
from typing import NamedTuple

from boxloop_model.strategies.cald import Cald

BETA = 1.3


class Box(NamedTuple):
    xyxy_px: list[float]
    class_scores: list[float]


def list_boxes(boxes):
    return [Box(*row) for row in zip(boxes.xyxy_px.tolist(), boxes.class_scores.tolist(), strict=True)]


def compute_reference_js(first, second):
    p = [value / sum(first) for value in first]
    q = [value / sum(second) for value in second]
    mixture = [(p_value + q_value) / 2 for p_value, q_value in zip(p, q, strict=True)]
    return (_compute_kl_divergence(p, mixture) + _compute_kl_divergence(q, mixture)) / 2


def compute_reference_metric(image, original_boxes, boxes_by_augmentation):
    """Return M of equation 6 for the default augmentations."""
    augmentations = Cald().create_augmentations(image, original_boxes)
    distances = []
    for transform, augmented_boxes in zip(augmentations, boxes_by_augmentation, strict=True):
        min_distance = 1.0
        for reference in list_boxes(transform.map_boxes(original_boxes)):
            consistency = _compute_consistency(reference, list_boxes(augmented_boxes))
            min_distance = min(min_distance, abs(consistency - BETA))
        distances.append(min_distance)
    return sum(distances) / len(distances)


def _compute_consistency(reference, candidates):
    if not candidates:
        return 0.0
    match = max(candidates, key=lambda candidate: _compute_iou(reference.xyxy_px, candidate.xyxy_px))
    weight = (max(reference.class_scores) + max(match.class_scores)) / 2
    divergence = compute_reference_js(_add_background(reference.class_scores), _add_background(match.class_scores))
    return _compute_iou(reference.xyxy_px, match.xyxy_px) + weight * (1 - divergence)


def _add_background(class_scores):
    return [*class_scores, max(0, 1 - sum(class_scores))]


def _compute_kl_divergence(p, q):
    return sum(p_value * math.log(p_value / q_value) for p_value, q_value in zip(p, q, strict=True) if p_value)


def _compute_iou(first, second):
    width = max(0, min(first[2], second[2]) - max(first[0], second[0]))
    height = max(0, min(first[3], second[3]) - max(first[1], second[1]))
    intersection = width * height
    return intersection / (_compute_area(first) + _compute_area(second) - intersection)


def _compute_area(xyxy_px):
    left, top, right, bottom = xyxy_px
    return (right - left) * (bottom - top)
