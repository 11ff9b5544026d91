from boxloop_model.evaluation.corrections import compute_saved_actions, count_corrections, estimate_seconds
from support.images import create_boxes
from support.shifted_boxes import GROUND_TRUTH, NO_BOXES


def test_correction_counts_match_known_values():
    predictions = create_boxes(
        (0, 0, 40, 40, 1, 0),  # exact
        (0, 0, 40, 40, 1, 0),  # a duplicate
        (100, 8, 140, 48, 1, 0),  # displaced
        (200, 0, 240, 40, 1, 0),  # of the wrong class
    )
    assert compute_saved_actions(predictions, GROUND_TRUTH).tolist() == [2, -1, 1, 1]
    counts = count_corrections(predictions, GROUND_TRUTH)
    assert counts == {"accepted": 1, "mended": 2, "moved": 1, "relabeled": 1, "deleted": 1, "drawn": 1, "actions": 5}
    assert estimate_seconds(counts) == 0.5 + 2 * 2 + 1
    assert estimate_seconds(count_corrections(NO_BOXES, GROUND_TRUTH)) == 4
