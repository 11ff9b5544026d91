"""Converts evaluation results to the scores that versions store and model cards show."""

from collections.abc import Sequence

import numpy as np

from boxloop.storage.version_records import Score, ScoreBasis
from boxloop_model.data.dataset import Label
from boxloop_model.evaluation.comparison import EvaluationResult, evaluate_prequential
from boxloop_model.interfaces import DetectionModel


def to_score(labels: Sequence[Label], result: EvaluationResult, basis: ScoreBasis, image_count: int) -> Score:
    classes = zip(labels, result.scores.ap_by_class, result.standard_errors_by_class, strict=True)
    return Score(
        basis=basis,
        images=image_count,
        ap=round(result.scores.ap, 1),
        ap50=round(result.scores.ap50, 1),
        error=round(result.standard_error, 1),
        by_class={label.name: (round(ap, 1), round(error, 1)) for label, ap, error in classes if not np.isnan(ap)},
    )


def compute_prequential_score(model: DetectionModel) -> Score | None:
    """Return the score of the model's prequential predictions, or None if it has too few."""
    ground_truths, predictions = model.get_prequential_predictions()
    result = evaluate_prequential(ground_truths, predictions)
    return to_score(model.labels, result, "recent", len(ground_truths)) if result else None
