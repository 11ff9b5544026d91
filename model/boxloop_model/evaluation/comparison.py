"""Evaluates models with a standard error, so that a real difference between two can be told from noise."""

from collections.abc import Collection, Sequence
from dataclasses import dataclass
from weakref import WeakKeyDictionary

import numpy as np

from boxloop_model.data.boxes import Array, Boxes
from boxloop_model.data.dataset import LabeledImage
from boxloop_model.evaluation.average_precision import ApScores, DetectionMatches, find_mask_classes
from boxloop_model.evaluation.splits import MAX_VALIDATION_IMAGES
from boxloop_model.interfaces import DetectionModel, predict_all
from boxloop_model.utils.progress import ProgressCallback, Stage, ignore_progress

MIN_PREQUENTIAL_IMAGES = 5
"""Only images with boxes count."""
JACKKNIFE_FOLD_COUNT = 10

# A model is worse if it loses more than retraining alone does, and more than the choice of images explains.
RETRAINING_NOISE_AP = 2.0
RETRAINING_NOISE_FRACTION = 0.1
REGRESSION_STANDARD_ERRORS = 2.5
IMPROVEMENT_STANDARD_ERRORS = 1.0

# A model has collapsed if it has less than a fraction of the AP50 of a baseline that works.
MIN_WORKING_AP50 = 40
COLLAPSE_FRACTION = 0.5

TRAINING_FIT_IMAGE_COUNT = 8
MAX_CACHED_PREDICTIONS = 4 * MAX_VALIDATION_IMAGES

# Predictions by model and image key, since every cycle evaluates a model on the same images again.
_prediction_cache: WeakKeyDictionary[DetectionModel, dict[str, Boxes]] = WeakKeyDictionary()


@dataclass(frozen=True)
class EvaluationResult:
    """A model's AP, with its jackknife replicates: the AP with each fold of the images left out in turn.

    Two results can be compared only if they are from the same images.
    """

    scores: ApScores
    jackknife_aps: Array
    """Shape (folds,)."""
    jackknife_aps_by_class: Array
    """Shape (folds, classes)."""

    @property
    def standard_error(self) -> float:
        return float(_compute_jackknife_error(self.jackknife_aps))

    @property
    def standard_errors_by_class(self) -> Array:
        return _compute_jackknife_error(self.jackknife_aps_by_class)

    def is_better_than(self, baseline: EvaluationResult) -> bool:
        return self.scores.ap - baseline.scores.ap > IMPROVEMENT_STANDARD_ERRORS * self._compute_paired_error(baseline)

    def is_worse_than(self, baseline: EvaluationResult) -> bool:
        tolerance = max(
            RETRAINING_NOISE_AP,
            RETRAINING_NOISE_FRACTION * baseline.scores.ap,
            REGRESSION_STANDARD_ERRORS * self._compute_paired_error(baseline),
        )
        return _has_collapsed(self.scores.ap50, baseline.scores.ap50) or baseline.scores.ap - self.scores.ap > tolerance

    def _compute_paired_error(self, baseline: EvaluationResult) -> float:
        """Return the standard error of the difference in AP."""
        return float(_compute_jackknife_error(self.jackknife_aps - baseline.jackknife_aps))


@dataclass(frozen=True)
class Evaluator:
    """Evaluates models on a fixed set of labeled images."""

    examples: Sequence[LabeledImage]
    report_progress: ProgressCallback = ignore_progress
    compares_masks: bool = True
    """Whether classes that are annotated with outlines are scored by mask AP."""

    def predict(self, model: DetectionModel) -> list[Boxes]:
        """Return the predictions for each example, from the cache where possible."""
        predictions_by_key = _prediction_cache.get(model, {})
        uncached_images = [example.image for example in self.examples if example.image.key not in predictions_by_key]
        new_predictions = predict_all(model, uncached_images, Stage.VALIDATING, self.report_progress)
        for image, boxes in zip(uncached_images, new_predictions, strict=True):
            predictions_by_key[image.key] = boxes
        _prediction_cache[model] = dict(list(predictions_by_key.items())[-MAX_CACHED_PREDICTIONS:])
        return [predictions_by_key[example.image.key] for example in self.examples]

    def compute_ap(self, model: DetectionModel) -> ApScores:
        return self.evaluate(model).scores

    def evaluate(self, model: DetectionModel) -> EvaluationResult:
        """Evaluate `model`. Detections of a class are ignored on the images where that class is unannotated."""
        pairs = zip(self.examples, self.predict(model), strict=True)
        predictions = [boxes.drop_classes(example.unannotated_classes) for example, boxes in pairs]
        ground_truths = [example.boxes for example in self.examples]
        mask_classes = find_mask_classes(ground_truths) if self.compares_masks else []
        return evaluate_predictions(ground_truths, predictions, mask_classes)


def evaluate_predictions(
    ground_truths: Sequence[Boxes], predictions: Sequence[Boxes], mask_classes: Collection[int] = ()
) -> EvaluationResult:
    """Return the AP of `predictions` with its standard error. At least one image must have ground truth boxes."""
    matches = DetectionMatches(ground_truths, predictions, mask_classes)
    ap_table = matches.compute_ap_table(np.ones(len(ground_truths), bool))

    # Images are assigned round-robin by descending box count, so that the folds have similar numbers of boxes.
    order = np.argsort([-len(boxes) for boxes in ground_truths], kind="stable")
    fold_by_image = np.argsort(order) % JACKKNIFE_FOLD_COUNT
    replicates = []
    for fold in np.unique(fold_by_image):
        replicate_table = matches.compute_ap_table(fold_by_image != fold)
        # A fold that contains all boxes of a class gives no information on that class's error.
        replicates.append(ApScores.from_table(np.where(np.isnan(replicate_table), ap_table, replicate_table)))
    return EvaluationResult(
        scores=ApScores.from_table(ap_table),
        jackknife_aps=np.array([replicate.ap for replicate in replicates]),
        jackknife_aps_by_class=np.array([replicate.ap_by_class for replicate in replicates]),
    )


def evaluate_prequential(ground_truths: Sequence[Boxes], predictions: Sequence[Boxes]) -> EvaluationResult | None:
    """Evaluate the result of `get_prequential_predictions`. Return None if too few of its images have boxes."""
    if sum(len(boxes) > 0 for boxes in ground_truths) < MIN_PREQUENTIAL_IMAGES:
        return None
    return evaluate_predictions(ground_truths, predictions)


def check_training_fit(
    candidate: DetectionModel, baseline: DetectionModel | None, train_examples: Sequence[LabeledImage]
) -> str | None:
    """Return a rejection reason if `candidate` fails on a sample of its own training set, and otherwise None.

    `baseline`, the model in use, shows which AP50 is attainable on that sample.
    """
    positive_examples = [example for example in train_examples if len(example.boxes)]
    sample = sorted(positive_examples, key=lambda example: example.image.key)[:TRAINING_FIT_IMAGE_COUNT]
    if not sample:
        return None
    evaluator = Evaluator(sample, compares_masks=False)
    predictions = Boxes.join(evaluator.predict(candidate))
    if not (np.isfinite(predictions.xyxy_px).all() and np.isfinite(predictions.class_scores).all()):
        return "its boxes or scores are not finite numbers"
    ap50 = evaluator.compute_ap(candidate).ap50
    if baseline and _has_collapsed(ap50, baseline_ap50=100):  # otherwise the baseline need not be run
        baseline_ap50 = evaluator.compute_ap(baseline).ap50
        if _has_collapsed(ap50, baseline_ap50):
            return f"it reaches only {ap50:.0f} AP50 on its own labels, where the model in use has {baseline_ap50:.0f}"
    return None


def _has_collapsed(ap50: float, baseline_ap50: float) -> bool:
    return baseline_ap50 >= MIN_WORKING_AP50 and ap50 < COLLAPSE_FRACTION * baseline_ap50


def _compute_jackknife_error(replicates: Array) -> Array:
    """Return the standard error of a statistic from its jackknife `replicates`, shape (folds, ...)."""
    return np.sqrt((len(replicates) - 1) * replicates.var(axis=0))
