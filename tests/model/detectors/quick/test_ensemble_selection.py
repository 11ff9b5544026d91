"""The ensemble weights that are selected from prequential samples."""

import numpy as np
import pytest

from boxloop_model.data.postprocess import filter_detections
from boxloop_model.detectors.quick.ensemble import HeadPredictions, PrequentialSample
from boxloop_model.detectors.quick.ensemble_selection import compute_min_proposal_weight, select_ensemble_weights
from boxloop_model.evaluation.average_precision import compute_ap
from boxloop_model.evaluation.thresholds import CALIBRATED_THRESHOLD
from support.shifted_boxes import GROUND_TRUTH, NO_BOXES, shift_ground_truth

NONE_PRETRAINED = np.zeros(2, bool)
ALL_TRAINED = np.ones(2, bool)
ONLY_DENSE_CORRECT = HeadPredictions(shift_ground_truth(1), shift_ground_truth(60), NO_BOXES, NO_BOXES)
ONLY_PROPOSALS_CORRECT = HeadPredictions(shift_ground_truth(60), shift_ground_truth(0), NO_BOXES, NO_BOXES)


def create_samples(predictions, sample_count):
    return [PrequentialSample(predictions, GROUND_TRUTH)] * sample_count


def test_proposer_is_skipped_if_it_does_not_raise_the_ap():
    weights = select_ensemble_weights(create_samples(ONLY_DENSE_CORRECT, 5), NONE_PRETRAINED, ALL_TRAINED)
    assert not weights.needs_proposer


@pytest.mark.parametrize("sample_count", [0, 2])
@pytest.mark.parametrize(("proposal_offset_px", "expected_weight"), [(1, 0.5), (60, 0)])
def test_accurate_raw_proposals_outweigh_a_few_samples(sample_count, proposal_offset_px, expected_weight):
    min_weight = compute_min_proposal_weight([GROUND_TRUTH] * 5, [shift_ground_truth(proposal_offset_px)] * 5)
    samples = create_samples(ONLY_DENSE_CORRECT, sample_count)
    weights = select_ensemble_weights(samples, NONE_PRETRAINED, ALL_TRAINED, min_weight)
    assert weights.proposal_weight == expected_weight


def test_ensemble_reaches_the_ap_of_the_proposal_head_if_only_that_is_correct():
    weights = select_ensemble_weights(create_samples(ONLY_PROPOSALS_CORRECT, 5), NONE_PRETRAINED, ALL_TRAINED)
    assert compute_ap([GROUND_TRUTH], weights.combine_predictions([ONLY_PROPOSALS_CORRECT])).ap == pytest.approx(100)


@pytest.mark.parametrize(
    ("pretrained_offset_px", "sample_count", "expected_weight"), [(3, 1, 1), (3, 30, 0), (60, 1, 0), (0, 30, 1)]
)
def test_pretrained_class_is_replaced_only_with_enough_evidence(pretrained_offset_px, sample_count, expected_weight):
    predictions = HeadPredictions(shift_ground_truth(0), NO_BOXES, shift_ground_truth(pretrained_offset_px), NO_BOXES)
    weights = select_ensemble_weights(create_samples(predictions, sample_count), np.array([True, False]), ALL_TRAINED)
    assert weights.pretrained_weights.tolist() == [expected_weight, 0]


def test_proposal_head_has_no_weight_without_samples():
    weights = select_ensemble_weights([], NONE_PRETRAINED, ALL_TRAINED)
    (boxes,) = weights.combine_predictions(
        [HeadPredictions(shift_ground_truth(0)[:2], GROUND_TRUTH, NO_BOXES, NO_BOXES)]
    )
    assert len(filter_detections(boxes, CALIBRATED_THRESHOLD)) == 2


@pytest.mark.parametrize(
    ("dense_offset_px", "named_offset_px", "sample_count", "expected_weight"),
    [(1, 60, 0, 0.9), (1, 60, 2, 0.25), (1, 60, 8, 0), (60, 1, 8, 0.9)],
)
def test_open_vocabulary_member_is_dropped_only_with_evidence(
    dense_offset_px, named_offset_px, sample_count, expected_weight
):
    predictions = HeadPredictions(
        shift_ground_truth(dense_offset_px), NO_BOXES, NO_BOXES, shift_ground_truth(named_offset_px)
    )
    samples = create_samples(predictions, sample_count)
    weights = select_ensemble_weights(samples, NONE_PRETRAINED, ALL_TRAINED, prior_open_vocabulary_weight=0.9)
    assert weights.open_vocabulary_weight == expected_weight
