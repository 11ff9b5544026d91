"""Finds annotated boxes of the wrong class, from the predictions and from the image's other annotations."""

from collections.abc import Iterator, Sequence

import numpy as np

from boxloop_model.analysis.label_audit.issues import LabelIssue, compute_issue_score, list_example_indices
from boxloop_model.analysis.label_audit.logistic import compute_clipped_logits, fit_and_predict_odds
from boxloop_model.data.boxes import Array, Boxes, compute_iou_matrix


def find_class_errors(ground_truths: Sequence[Boxes], predictions: Sequence[Boxes]) -> Iterator[LabelIssue]:
    """Yield a scored issue for every annotated box whose most probable class is another one."""
    boxes = Boxes.join(ground_truths)
    tables = [_compute_features(*pair) for pair in zip(ground_truths, predictions, strict=True)]
    # Each pair of a box and a class is one row, whose target is whether the box is annotated with that class.
    features = np.concatenate(tables).reshape(len(boxes) * boxes.class_count, -1)
    odds = fit_and_predict_odds(features, boxes.class_scores.ravel() > 0, l2_penalty=1)
    probabilities = (odds / (1 + odds)).reshape(-1, boxes.class_count)
    probabilities /= probabilities.sum(axis=1, keepdims=True)

    example_indices = list_example_indices(ground_truths)
    for index in np.flatnonzero(probabilities.argmax(axis=1) != boxes.classes).tolist():
        example_index = example_indices[index]
        labeled = boxes[[index]]
        # An error is assumed to select each other class with equal probability.
        error_odds = 1 / (probabilities[index, labeled.classes[0]] * (boxes.class_count - 1))
        score = compute_issue_score(error_odds, ground_truths[example_index])
        suggested = Boxes(labeled.xyxy_px, probabilities[[index]])
        yield LabelIssue(example_index, "class", score, labeled, suggested)


def _compute_features(ground_truth: Boxes, prediction: Boxes) -> Array:
    """Return the evidence for each class of each annotated box of one image, shape (boxes, classes, 4)."""
    box_votes = compute_iou_matrix(ground_truth, prediction) ** 3 @ prediction.class_scores + 1e-4
    other_box_counts = ground_truth.class_scores.sum(axis=0) - ground_truth.class_scores
    image_votes = np.broadcast_to(prediction.class_scores.sum(axis=0) + 1e-3, box_votes.shape)
    logits = [
        compute_clipped_logits(weights / weights.sum(axis=1, keepdims=True))
        for weights in (box_votes, other_box_counts + 0.1, image_votes)
    ]
    return np.stack([*logits, other_box_counts > 0], axis=-1)
