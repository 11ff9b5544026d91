import numpy as np
import pytest

from boxloop_model.data.box_batch import BoxBatch
from boxloop_model.data.boxes import Boxes
from boxloop_model.evaluation.calibration import Calibration, fit_calibration
from boxloop_model.evaluation.thresholds import CALIBRATED_THRESHOLD

GRID = Boxes.from_classes([(20 * index, 0, 20 * index + 10, 10) for index in range(60)], [0] * 60, 2)


def apply_calibration(calibration, boxes):
    return calibration.apply(BoxBatch.from_boxes([boxes])).to_box_list()[0]


@pytest.mark.parametrize("odds_factor", [0.2, 1, 5])
def test_distorted_scores_become_probabilities(odds_factor):
    rng = np.random.default_rng(0)
    probabilities = rng.uniform(0.1, 0.95, (30, len(GRID)))
    odds = odds_factor * probabilities / (1 - probabilities)
    predictions = [GRID.scale_scores(scores[:, None]) for scores in odds / (1 + odds)]
    ground_truths = [GRID[rng.random(len(GRID)) < each] for each in probabilities]
    calibrated = apply_calibration(fit_calibration(predictions, ground_truths, Calibration()), predictions[0])
    assert calibrated.objectness == pytest.approx(probabilities[0], abs=0.08)


def test_one_box_leaves_the_calibration_near_its_prior():
    boxes = GRID[:1].scale_scores(0.25)
    assert fit_calibration([], [], Calibration()) == Calibration()
    calibration = fit_calibration([boxes], [GRID[:0]], Calibration())
    assert apply_calibration(calibration, boxes).objectness == pytest.approx(0.5, abs=0.05)


def create_nested_boxes(outer_class):
    """Return a box with a score of 0.6 inside one with 0.5."""
    return Boxes.from_classes([(0, 0, 10, 10), (0, 0, 50, 50)], [0, outer_class], 2).scale_scores([[0.6], [0.5]])


@pytest.mark.parametrize(("outer_class", "is_shown"), [(0, False), (1, True)])
def test_box_around_a_stronger_one_is_hidden_only_if_it_has_the_same_class(outer_class, is_shown):
    calibrated = apply_calibration(Calibration(), create_nested_boxes(outer_class))
    assert (calibrated.confidences >= CALIBRATED_THRESHOLD).tolist() == [True, is_shown]


def test_annotations_of_nested_objects_overrule_the_prior():
    boxes = create_nested_boxes(outer_class=0)
    calibration = fit_calibration([boxes] * 30, [boxes] * 30, Calibration())
    assert (apply_calibration(calibration, boxes).confidences >= CALIBRATED_THRESHOLD).all()


def test_empty_images_hide_the_best_box_of_an_image():
    boxes = GRID[:1].scale_scores(0.25)
    calibration = fit_calibration([boxes] * 10, [GRID[:0]] * 10, Calibration())
    assert apply_calibration(calibration, boxes).confidences < CALIBRATED_THRESHOLD
