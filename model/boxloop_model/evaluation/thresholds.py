"""Selects the score threshold per class that minimizes the annotator's corrections."""

from collections.abc import Sequence

import numpy as np

from boxloop_model.data.boxes import Array, Boxes
from boxloop_model.data.postprocess import filter_detections
from boxloop_model.evaluation.corrections import LENIENT_ACCEPTED_IOU, compute_saved_actions

CANDIDATE_THRESHOLDS = np.linspace(0.1, 0.98, 89)
DEFAULT_THRESHOLD = 0.3
CALIBRATED_THRESHOLD = 0.45
"""From about this probability, a box saves more actions on average than it costs."""
FALSE_BOX_ACTIONS = 1.4
"""More than the one action of a deletion, because many false boxes also hide the true ones."""
DEVIATION_PENALTY_ACTIONS = 5
"""The cost per unit of distance from the default: moving a threshold by 0.2 must save one action."""
CALIBRATED_DEVIATION_PENALTY_ACTIONS = 50
"""The same for probabilities, whose default is right unless a class is clearly miscalibrated."""
SOFT_THRESHOLD_WIDTH = 0.025
"""Thresholds are applied as sigmoids of this width, so that a single box cannot change the choice abruptly."""
THRESHOLD_PRIOR_BOX_COUNT = 15
"""The pooled evidence of a group of classes weighs at most as much as this many boxes of the class itself."""

# The first predictions come from a model that is far less confident than the one that the thresholds are for.
EARLY_BOX_COUNT = 10
MIN_EARLY_THRESHOLD = 0.22


def select_thresholds(
    predictions: Sequence[Boxes],
    ground_truths: Sequence[Boxes],
    defaults: Array,
    deviation_penalties: Array | float = DEVIATION_PENALTY_ACTIONS,
) -> Array:
    """Return the thresholds that save the most actions, given `predictions` on images that were not trained on.

    `defaults`, the result and an array of `deviation_penalties` have the shape (classes,).
    Classes with the same default have similarly calibrated
    scores, so they form a group that pools its evidence.
    """
    detections = [filter_detections(boxes, CANDIDATE_THRESHOLDS[0]) for boxes in predictions]
    if not any(map(len, detections)):
        return defaults
    class_savings = _compute_class_savings(detections, ground_truths, class_count=len(defaults))

    is_same_group = (defaults[:, None] == defaults).astype(float)
    all_ground_truth = Boxes.join(ground_truths)
    group_box_counts = is_same_group @ all_ground_truth.class_scores.sum(axis=0)
    group_weights = THRESHOLD_PRIOR_BOX_COUNT / np.maximum(group_box_counts, THRESHOLD_PRIOR_BOX_COUNT)
    group_savings = is_same_group @ class_savings * group_weights[:, None]

    penalties = np.reshape(deviation_penalties, (-1, 1)) * np.abs(CANDIDATE_THRESHOLDS - defaults[:, None])
    thresholds = CANDIDATE_THRESHOLDS[(class_savings + group_savings - penalties).argmax(axis=1)].round(2)
    return thresholds.clip(MIN_EARLY_THRESHOLD) if len(all_ground_truth) < EARLY_BOX_COUNT else thresholds


def _compute_class_savings(detections: Sequence[Boxes], ground_truths: Sequence[Boxes], class_count: int) -> Array:
    """Return the actions that `detections` save, shape (classes, candidate thresholds)."""
    boxes = Boxes.join(detections)
    pairs = zip(detections, ground_truths, strict=True)
    saved_actions = np.concatenate([compute_saved_actions(*pair, LENIENT_ACCEPTED_IOU) for pair in pairs])
    saved_actions[saved_actions < 0] = -FALSE_BOX_ACTIONS
    pass_weights = 1 / (1 + np.exp((CANDIDATE_THRESHOLDS - boxes.confidences[:, None]) / SOFT_THRESHOLD_WIDTH))
    is_of_class = boxes.classes == np.arange(class_count)[:, None]
    return is_of_class @ (pass_weights * saved_actions[:, None])
