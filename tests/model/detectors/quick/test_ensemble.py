"""The merging of the quick detector's sources."""

import numpy as np
import pytest

from boxloop_model.detectors.quick.ensemble import EnsembleWeights, HeadPredictions, stack_predictions
from boxloop_model.evaluation.calibration import Calibration
from support.images import create_random_boxes

WEIGHTS = EnsembleWeights(0.25, np.array([0, 0.5, 1], np.float32), 0.5, Calibration())


@pytest.mark.parametrize("seed", range(5))
def test_a_padded_batch_gives_the_boxes_of_its_single_images(seed):
    rng = np.random.default_rng(seed)
    predictions = [
        HeadPredictions(*(create_random_boxes(rng, count) for count in rng.integers(0, 20, 4))) for _ in range(4)
    ]
    batched = WEIGHTS.combine_batch(stack_predictions(predictions)).to_box_list()
    for actual, expected in zip(batched, WEIGHTS.combine_predictions(predictions), strict=True):
        assert np.sort(actual.xyxy_px, axis=0) == pytest.approx(np.sort(expected.xyxy_px, axis=0), abs=1e-3)
        assert actual.confidences == pytest.approx(expected.confidences, abs=1e-5)
        assert (np.diff(actual.confidences) <= 0).all()
