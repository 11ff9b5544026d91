"""Selects the ensemble weights by their AP on prequential samples. AP runs from 0 to 100."""

import math
from collections.abc import Sequence
from dataclasses import replace

import numpy as np

from boxloop_model.data.boxes import Array, Boxes
from boxloop_model.detectors.quick.ensemble import (
    PRETRAINED_ONLY_WEIGHT,
    EnsembleWeights,
    HeadPredictions,
    PrequentialSample,
)
from boxloop_model.evaluation.average_precision import compute_ap
from boxloop_model.evaluation.calibration import Calibration, fit_calibration

PROPOSAL_WEIGHT_CANDIDATES = (0.0, 0.25, 0.5, 0.75)
PROPOSAL_WEIGHT_PENALTIES = (0.0, 0.0, 0.1, 0.5)
"""What is subtracted from each candidate's AP, as a fraction of the best AP, if there is one sample.

The dense head gains more from the training that follows, so near ties are decided in its favor.
"""
PRETRAINED_WEIGHT_CANDIDATES = (PRETRAINED_ONLY_WEIGHT, 0.5, 0.0)

OPEN_VOCABULARY_WEIGHT_CANDIDATES = (0.25, 0.5, 0.75, 0.9)
# The prior of that weight decays between these two values as boxes are labeled, by a factor of e per that many.
INITIAL_OPEN_VOCABULARY_WEIGHT = 0.9
FINAL_OPEN_VOCABULARY_WEIGHT = 0.5
OPEN_VOCABULARY_DECAY_BOX_COUNT = 150
WEAK_SOURCE_AP_FRACTION = 0.4  # if it alone has less of the heads' AP, its prior is the lowest candidate
RECENT_SAMPLE_COUNT = 15  # only these select that weight, because the heads improve much faster than that detector
MIN_OPEN_VOCABULARY_GAIN_AP = 0.5  # the gain that justifies the time for running it
MIN_SAMPLES_TO_DROP_OPEN_VOCABULARY = 8
OPEN_VOCABULARY_CALIBRATION = Calibration(slope=1.7, bias=-0.7, enclosure_weight=0.0, relative_weight=0.0)
"""The prior while that detector is the only source. It has scored its boxes relative to each other already."""

MIN_PROPOSER_GAIN_AP = 0.3  # the gain that justifies the time for running the proposer
MIN_TRAINED_GAIN_AP = 1.0  # the gain that the trained heads need to replace a pretrained class
RELATIVE_AP_NOISE = 1.5  # the uncertainty of an AP that is measured on one box, as a multiple of that AP
PRIOR_BOX_COUNT = 10  # the mean AP of all pretrained classes counts as much as this many boxes of one class

ACCURATE_PROPOSALS_AP = 25
ACCURATE_PROPOSALS_WEIGHT = 0.5
MAX_EVALUATED_BOXES = 100  # per image
MIN_COMPARED_BOXES = 20  # per image and source


def compute_min_proposal_weight(ground_truths: Sequence[Boxes], raw_proposals: Sequence[Boxes]) -> float:
    """Return a lower bound on the proposal weight, for use while there are few prequential samples.

    The proposer is never trained, so every labeled image is a valid test of its raw boxes. Where those are accurate, as
    on large objects, they are far better than a briefly trained dense head. Elsewhere they can surround small objects
    with near misses.
    """
    is_accurate = _compute_class_agnostic_ap(ground_truths, raw_proposals) >= ACCURATE_PROPOSALS_AP
    return ACCURATE_PROPOSALS_WEIGHT if is_accurate else 0.0


def compute_prior_open_vocabulary_weight(labeled_box_count: int) -> float:
    """The heads learn from boxes, so a crowded image makes them competitive sooner than several sparse ones."""
    decay = math.exp(-labeled_box_count / OPEN_VOCABULARY_DECAY_BOX_COUNT)
    return FINAL_OPEN_VOCABULARY_WEIGHT + (INITIAL_OPEN_VOCABULARY_WEIGHT - FINAL_OPEN_VOCABULARY_WEIGHT) * decay


def select_ensemble_weights(
    samples: Sequence[PrequentialSample],
    is_pretrained: Array,
    is_trained: Array,
    min_proposal_weight: float = 0.0,
    prior_open_vocabulary_weight: float | None = None,
) -> EnsembleWeights:
    """Select each weight and the calibration in the order in which the ensemble applies them.

    `is_pretrained` flags the classes for which the pretrained detector may be used, and `is_trained` those that have a
    labeled box. `min_proposal_weight` must be one of `PROPOSAL_WEIGHT_CANDIDATES`. `prior_open_vocabulary_weight`
    is None for a model without that member.
    """
    weights = EnsembleWeights(min_proposal_weight, np.zeros(len(is_pretrained), np.float32))
    weights = replace(weights, proposal_weight=max(min_proposal_weight, _select_proposal_weight(samples, weights)))
    if prior_open_vocabulary_weight:
        weight = _select_open_vocabulary_weight(samples[-RECENT_SAMPLE_COUNT:], weights, prior_open_vocabulary_weight)
        weights = replace(weights, open_vocabulary_weight=weight)
    weights = calibrate_ensemble(samples, weights)
    return replace(weights, pretrained_weights=_select_pretrained_weights(samples, weights, is_pretrained, is_trained))


def calibrate_ensemble(samples: Sequence[PrequentialSample], weights: EnsembleWeights) -> EnsembleWeights:
    """Return `weights` with the calibration that suits them."""
    raw_weights = replace(weights, pretrained_weights=np.zeros_like(weights.pretrained_weights), calibration=None)
    predictions = raw_weights.combine_predictions([sample.predictions for sample in samples])
    ground_truths = [sample.ground_truth for sample in samples]
    prior = OPEN_VOCABULARY_CALIBRATION if weights.open_vocabulary_weight == 1 else Calibration()
    return replace(weights, calibration=fit_calibration(predictions, ground_truths, prior))


def _select_proposal_weight(samples: Sequence[PrequentialSample], weights: EnsembleWeights) -> float:
    if not any(len(sample.ground_truth) for sample in samples):
        return 0.0
    aps = _compute_aps(samples, [replace(weights, proposal_weight=weight) for weight in PROPOSAL_WEIGHT_CANDIDATES])
    penalized_aps = aps - np.multiply(PROPOSAL_WEIGHT_PENALTIES, aps.max() / len(samples) ** 0.5)
    # The first candidate does not run the proposer, so the best of the others must beat it by a margin.
    best_index = 1 + int(penalized_aps[1:].argmax())
    return PROPOSAL_WEIGHT_CANDIDATES[best_index] if aps[best_index] > aps[0] + MIN_PROPOSER_GAIN_AP else 0.0


def _select_open_vocabulary_weight(
    samples: Sequence[PrequentialSample], weights: EnsembleWeights, prior_weight: float
) -> float:
    """Return 0 only with enough evidence, because a detector that no longer runs cannot be selected again."""
    positive_count = sum(len(sample.ground_truth) > 0 for sample in samples)
    if not positive_count:
        return prior_weight
    candidates = [replace(weights, open_vocabulary_weight=each) for each in (0, 1, *OPEN_VOCABULARY_WEIGHT_CANDIDATES)]
    head_ap, own_ap, *aps = _compute_aps(samples, candidates)
    if positive_count >= MIN_SAMPLES_TO_DROP_OPEN_VOCABULARY and max(aps) < head_ap + MIN_OPEN_VOCABULARY_GAIN_AP:
        return 0.0
    if own_ap < WEAK_SOURCE_AP_FRACTION * head_ap:
        prior_weight = OPEN_VOCABULARY_WEIGHT_CANDIDATES[0]
    distances = np.abs(np.subtract(OPEN_VOCABULARY_WEIGHT_CANDIDATES, prior_weight))
    penalties = distances * max(*aps, 1) / positive_count**0.5
    return OPEN_VOCABULARY_WEIGHT_CANDIDATES[int(np.argmax(aps - penalties))]


def _compute_aps(samples: Sequence[PrequentialSample], candidates: Sequence[EnsembleWeights]) -> Array:
    """Return each candidate's AP. It ignores classes, because a rare one would dominate the variance of the mean."""
    ground_truths = [sample.ground_truth for sample in samples]
    predictions = list(map(_keep_strongest_boxes, samples))
    return np.array(
        [_compute_class_agnostic_ap(ground_truths, each.combine_predictions(predictions)) for each in candidates]
    )


def _keep_strongest_boxes(sample: PrequentialSample) -> HeadPredictions[Boxes]:
    """Merging takes quadratic time, and the weak boxes hardly affect a comparison of weights."""
    box_count = MIN_COMPARED_BOXES + 2 * len(sample.ground_truth)
    return sample.predictions.map_sources(lambda boxes: boxes.sort_by_confidence()[:box_count])


def _select_pretrained_weights(
    samples: Sequence[PrequentialSample], weights: EnsembleWeights, is_pretrained: Array, is_trained: Array
) -> Array:
    """Return a weight per class, given the other `weights`."""
    if not samples:
        return is_pretrained.astype(np.float32)
    ground_truths = [sample.ground_truth for sample in samples]
    box_counts = Boxes.join(ground_truths).class_scores.sum(axis=0) * is_pretrained
    if not box_counts.any():
        return is_pretrained.astype(np.float32)
    aps = np.zeros((len(PRETRAINED_WEIGHT_CANDIDATES), len(is_pretrained)))
    for candidate_index, weight in enumerate(PRETRAINED_WEIGHT_CANDIDATES):
        candidate = replace(weights, pretrained_weights=weight * is_pretrained)
        predictions = candidate.combine_predictions([sample.predictions for sample in samples])
        aps[candidate_index] = np.nan_to_num(compute_ap(ground_truths, predictions).ap_by_class)
    mean_aps = aps @ box_counts / box_counts.sum()
    smoothed_aps = (aps * box_counts + mean_aps[:, None] * PRIOR_BOX_COUNT) / (box_counts + PRIOR_BOX_COUNT)
    pretrained_aps, merged_aps, trained_aps = smoothed_aps
    # Few boxes are weak evidence, and the better the pretrained class is, the more a wrong choice costs.
    effective_box_counts = box_counts + min(box_counts.sum(), PRIOR_BOX_COUNT)
    margins = MIN_TRAINED_GAIN_AP + pretrained_aps * RELATIVE_AP_NOISE / np.sqrt(effective_box_counts)
    penalized_aps = [pretrained_aps, merged_aps - (margins + MIN_PROPOSER_GAIN_AP), trained_aps - margins]
    best_weights = np.take(PRETRAINED_WEIGHT_CANDIDATES, np.argmax(penalized_aps, axis=0))
    return (np.where(is_trained, best_weights, PRETRAINED_ONLY_WEIGHT) * is_pretrained).astype(np.float32)


def _compute_class_agnostic_ap(ground_truths: Sequence[Boxes], predictions: Sequence[Boxes]) -> float:
    def merge_classes(boxes: Boxes) -> Boxes:
        return Boxes(boxes.xyxy_px, boxes.objectness[:, None]).sort_by_confidence()[:MAX_EVALUATED_BOXES]

    return compute_ap(list(map(merge_classes, ground_truths)), list(map(merge_classes, predictions))).ap
