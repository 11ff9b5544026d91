"""Predicts the annotator's work on an image from calibrated scores, in the actions of `evaluation/corrections.py`."""

import numpy as np

from boxloop_model.data.boxes import Array
from boxloop_model.evaluation.corrections import DRAW_ACTIONS
from boxloop_model.evaluation.thresholds import CALIBRATED_THRESHOLD

IMAGE_ACTIONS = 4
"""The assumed cost of opening, inspecting and submitting an image, whatever it shows."""
MOVE_PROBABILITY = 0.4
"""The assumed fraction of the true pre-annotations that must be moved."""


def estimate_actions(objectness: Array, confidences: Array) -> float:
    """Return the expected actions for an image's candidates, without IMAGE_ACTIONS.

    Both arguments have the shape (boxes,): the probabilities that a box shows any object, and one of its top class.
    """
    objectness = objectness.clip(max=1)
    deletions = 1 - objectness
    relabelings = objectness - confidences
    actions_if_shown = deletions + relabelings + MOVE_PROBABILITY * objectness
    return float(np.where(confidences >= CALIBRATED_THRESHOLD, actions_if_shown, DRAW_ACTIONS * objectness).sum())
