"""The audit's result type, and what the searches for each kind of error share."""

from collections.abc import Sequence
from dataclasses import dataclass
from typing import Literal

import numpy as np

from boxloop_model.data.boxes import Array, Boxes
from boxloop_model.data.postprocess import filter_detections

MIN_MISSING_BOX_CONFIDENCE = 0.1
AUDIT_MATCH_IOU = 0.3
"""Above this IoU, a prediction and an annotated box may be the same object."""
PRIOR_ERROR_RATE = 0.05
"""The assumed rate of each kind of error per image. It only scales the scores."""

IssueKind = Literal["missing", "class", "loose", "new_class"]


@dataclass(frozen=True)
class LabelIssue:
    example_index: int
    kind: IssueKind
    score: float
    """The estimated probability that this is an error. For the kind "new_class", the detection's confidence."""
    labeled: Boxes
    """The annotated box. It is empty for the kinds "missing" and "new_class"."""
    suggested: Boxes
    """The box that should replace `labeled`."""


def compute_issue_score(odds: float, ground_truth: Boxes) -> float:
    """Convert a classifier's `odds` of an error to a probability, for an image with the boxes `ground_truth`.

    The image's prior is divided among its boxes. Otherwise crowded images would rank first by chance alone.
    """
    posterior_odds = odds * PRIOR_ERROR_RATE / (len(ground_truth) + 1)
    return float(1 - 1 / (1 + posterior_odds))


def select_detections(prediction: Boxes) -> Boxes:
    """Return the boxes of `prediction` that may be reported as missing."""
    return filter_detections(prediction, MIN_MISSING_BOX_CONFIDENCE)


def list_example_indices(boxes_by_example: Sequence[Boxes]) -> list[int]:
    """Return the index of the example for each box of `Boxes.join(boxes_by_example)`."""
    return [index for index, boxes in enumerate(boxes_by_example) for _ in range(len(boxes))]


def compute_log_sizes(boxes: Boxes) -> Array:
    """Return the logarithm of each box's geometric mean side in pixels, shape (boxes,)."""
    return np.log(boxes.areas_px + 1) / 2
