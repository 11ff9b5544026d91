import pytest

from boxloop_model.evaluation.average_precision import compute_ap
from support.shifted_boxes import GROUND_TRUTH, NO_BOXES, shift_ground_truth


def test_average_precision_matches_known_values():
    assert compute_ap([GROUND_TRUTH], [shift_ground_truth(0)]).ap == pytest.approx(100)
    scores = compute_ap([GROUND_TRUTH], [shift_ground_truth(9)])  # IoU 31/49 passes three of the ten thresholds
    assert (scores.ap, scores.ap50, scores.ap75) == pytest.approx((30, 100, 0))
    assert compute_ap([GROUND_TRUTH], [NO_BOXES]).ap == 0
