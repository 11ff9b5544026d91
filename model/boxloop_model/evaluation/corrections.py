"""Estimates the work that an annotator needs to turn pre-annotations into the ground truth."""

from collections import Counter
from typing import NamedTuple

import numpy as np

from boxloop_model.data.boxes import Array, Boxes, compute_iou_matrix

ACCEPTED_IOU = 0.9
"""Below this IoU, a box must be moved or resized."""
LENIENT_ACCEPTED_IOU = 0.75
"""Closer to what annotators accept: on a small object, an IoU of 0.9 is a pixel or two."""
MATCH_IOU = 0.5
"""Below this IoU, drawing a new box is faster than editing."""
DRAW_ACTIONS = 2
"""Drawing takes two actions: select the label, and drag. Deleting, moving and relabeling take one each."""

# Table I of de Boer et al., "Rapid Annotation Tool to Train Novel Concept Detectors with Active Learning".
ACCEPT_SECONDS = 0.5
EDIT_SECONDS = 2.0
DRAW_SECONDS = 1.0


class _PredictionMatches(NamedTuple):
    """Masks of shape (predictions,). Only a matched prediction can be moved or relabeled."""

    is_matched: Array
    is_moved: Array
    is_relabeled: Array


def compute_saved_actions(predictions: Boxes, ground_truth: Boxes, accepted_iou: float = ACCEPTED_IOU) -> Array:
    """Return the number of actions that each prediction saves, or −1 if it must be deleted, shape (predictions,).

    `predictions` must be sorted by descending confidence.
    """
    matches = _match_predictions(predictions, ground_truth, accepted_iou)
    return np.where(matches.is_matched, float(DRAW_ACTIONS) - matches.is_moved - matches.is_relabeled, -1.0)


def count_corrections(predictions: Boxes, ground_truth: Boxes, accepted_iou: float = ACCEPTED_IOU) -> Counter[str]:
    """Count the boxes by correction, and the actions that all corrections take.

    The keys appear in curves.json. "mended" counts the boxes that are moved, relabeled or both.
    """
    matches = _match_predictions(predictions, ground_truth, accepted_iou)
    is_edited = matches.is_moved | matches.is_relabeled
    matched_count = int(matches.is_matched.sum())
    counts = Counter(
        accepted=int((matches.is_matched & ~is_edited).sum()),
        mended=int(is_edited.sum()),
        moved=int(matches.is_moved.sum()),
        relabeled=int(matches.is_relabeled.sum()),
        deleted=len(predictions) - matched_count,
        drawn=len(ground_truth) - matched_count,
    )
    counts["actions"] = count_actions(counts["moved"], counts["relabeled"], counts["deleted"], counts["drawn"])
    return counts


def count_actions(moved: int, relabeled: int, deleted: int, drawn: int) -> int:
    """Return the number of actions that these numbers of corrected boxes take."""
    return moved + relabeled + deleted + DRAW_ACTIONS * drawn


def estimate_seconds(counts: Counter[str]) -> float:
    """Apply the time model of de Boer et al., in which deletions are free, to a result of `count_corrections`."""
    return ACCEPT_SECONDS * counts["accepted"] + EDIT_SECONDS * counts["mended"] + DRAW_SECONDS * counts["drawn"]


def _match_predictions(predictions: Boxes, ground_truth: Boxes, accepted_iou: float) -> _PredictionMatches:
    """Let each prediction in turn take the unmatched ground truth box, of any class, that it overlaps most."""
    matches = _PredictionMatches(*np.zeros((3, len(predictions)), bool))
    if not len(ground_truth):
        return matches
    iou = compute_iou_matrix(predictions, ground_truth)
    true_classes = ground_truth.classes
    for index, predicted_class in enumerate(predictions.classes):
        best_index = iou[index].argmax()
        if iou[index, best_index] >= MATCH_IOU:
            matches.is_matched[index] = True
            matches.is_moved[index] = iou[index, best_index] < accepted_iou
            matches.is_relabeled[index] = predicted_class != true_classes[best_index]
            iou[:, best_index] = 0
    return matches
