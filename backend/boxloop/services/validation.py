"""Scores a model on a project's validation set."""

from collections.abc import Sequence

from boxloop.services.scores import compute_prequential_score, to_score
from boxloop.storage.version_records import Score
from boxloop_model.data.dataset import LabeledImage
from boxloop_model.evaluation.comparison import Evaluator
from boxloop_model.interfaces import DetectionModel
from boxloop_model.utils.progress import ProgressCallback


def compute_model_score(
    model: DetectionModel,
    validation_examples: Sequence[LabeledImage],
    report_progress: ProgressCallback,
    is_test_set: bool,
    compares_masks: bool = True,
) -> Score | None:
    """Without a validation box, return the score of the model's prequential predictions, if it has enough."""
    if not any(len(example.boxes) for example in validation_examples):
        return compute_prequential_score(model)
    result = Evaluator(validation_examples, report_progress, compares_masks).evaluate(model)
    return to_score(model.labels, result, "test" if is_test_set else "controls", len(validation_examples))
