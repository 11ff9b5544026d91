"""Sets what a quick model does not learn by gradient descent: its pretrained classes, ensemble and thresholds."""

from collections.abc import Sequence
from dataclasses import replace
from functools import lru_cache

import numpy as np

from boxloop_model.data.boxes import Array
from boxloop_model.data.dataset import LabeledImage
from boxloop_model.data.postprocess import filter_detections
from boxloop_model.detectors.quick.ensemble import EnsembleWeights
from boxloop_model.detectors.quick.ensemble_selection import (
    calibrate_ensemble,
    compute_min_proposal_weight,
    compute_prior_open_vocabulary_weight,
    select_ensemble_weights,
)
from boxloop_model.detectors.quick.model import QuickModel
from boxloop_model.detectors.quick.samples import split_into_tiles
from boxloop_model.detectors.rejected_classes import find_missed_classes, find_rejected_classes, sample_examples
from boxloop_model.evaluation.thresholds import (
    CALIBRATED_DEVIATION_PENALTY_ACTIONS,
    CALIBRATED_THRESHOLD,
    DEVIATION_PENALTY_ACTIONS,
    select_thresholds,
)
from boxloop_model.utils.progress import ProgressCallback, Stage, ignore_progress, track_progress

MIN_RELIABLE_BOX_COUNT = 25  # in the prequential samples; fewer can favor either head by chance
MAX_PROPOSAL_TEST_IMAGES = 30


def tune_model(model: QuickModel, examples: Sequence[LabeledImage]) -> QuickModel:
    """Return `model`, which has been trained on `examples`, with the best ensemble weights and thresholds.

    Both are selected on its prequential samples.
    """
    assert model.network is not None
    ground_truths = [sample.ground_truth for sample in model.prequential_samples]
    min_proposal_weight = 0.0
    if sum(map(len, ground_truths)) < MIN_RELIABLE_BOX_COUNT:
        test_examples = [example for example in examples if len(example.boxes)][-MAX_PROPOSAL_TEST_IMAGES:]
        min_proposal_weight = compute_min_proposal_weight(
            [example.boxes for example in test_examples],
            [model.propose_boxes(example.image) for example in test_examples],
        )
    is_pretrained = select_pretrained_classes(model, examples)
    is_trained = model.network.classifier.seen.numpy()
    prior_weight = None
    if model.open_vocabulary:
        prior_weight = compute_prior_open_vocabulary_weight(sum(len(example.boxes) for example in examples))
    weights = select_ensemble_weights(
        model.prequential_samples, is_pretrained, is_trained, min_proposal_weight, prior_weight
    )
    return _apply_weights(model, weights)


@lru_cache(maxsize=2)
def create_ranking_model(model: QuickModel) -> QuickModel:
    """Return `model` with an open-vocabulary member that gives no boxes, but only name scores."""
    return replace(remove_open_vocabulary(model), open_vocabulary=model.open_vocabulary)


def remove_open_vocabulary(model: QuickModel) -> QuickModel:
    """Return `model` without its open-vocabulary member, which takes half of the time for a new image."""
    weights = replace(model.ensemble_weights, open_vocabulary_weight=0.0)
    return _apply_weights(model, calibrate_ensemble(model.prequential_samples, weights))


def _apply_weights(model: QuickModel, weights: EnsembleWeights) -> QuickModel:
    """Return `model` with `weights`, and with the thresholds that suit them."""
    open_vocabulary = model.open_vocabulary if weights.open_vocabulary_weight else None
    model = replace(model, ensemble_weights=weights, open_vocabulary=open_vocabulary)
    ground_truths, predictions = model.get_prequential_predictions()
    penalties = np.where(weights.is_pretrained_only, DEVIATION_PENALTY_ACTIONS, CALIBRATED_DEVIATION_PENALTY_ACTIONS)
    thresholds = select_thresholds(predictions, ground_truths, compute_default_thresholds(model), penalties)
    return replace(model, thresholds=thresholds)


def compute_default_thresholds(model: QuickModel) -> Array:
    """Return the score threshold of each class for use without prequential samples."""
    return np.where(model.ensemble_weights.is_pretrained_only, model.pretrained_thresholds, CALIBRATED_THRESHOLD)


def select_pretrained_classes(
    model: QuickModel, examples: Sequence[LabeledImage], report_progress: ProgressCallback = ignore_progress
) -> Array:
    """Return a flag per label: whether the proposer or the initial model has it, and is of use on `examples`.

    Neither is trained here, so every example is a valid test for them.
    """
    is_pretrained = model.class_map.any(axis=0) | model.is_initial_label
    if not is_pretrained.any():
        return is_pretrained
    test_examples = sample_examples([part for example in examples for part in split_into_tiles(example, model.tiling)])
    detections = [
        filter_detections(model.predict_pretrained(example.image), model.pretrained_thresholds)
        for example in track_progress(test_examples, Stage.CHECKING_PRETRAINED_CLASSES, report_progress)
    ]
    is_rejected = find_rejected_classes(test_examples, detections, len(model.labels))
    is_missed = find_missed_classes(test_examples, detections, len(model.labels))
    return is_pretrained & ~is_rejected & ~is_missed
