import numpy as np

from boxloop_model.data.boxes import Boxes
from boxloop_model.evaluation.thresholds import select_thresholds
from support.shifted_boxes import GROUND_TRUTH, shift_ground_truth


def select_for_repeated_image(predictions, image_count):
    return select_thresholds([predictions] * image_count, [GROUND_TRUTH] * image_count, np.full(2, 0.3))


def test_each_threshold_separates_the_true_and_false_positives_of_its_class():
    true_positives = shift_ground_truth(0, score=np.array([0.85, 0.28]))
    false_positives = shift_ground_truth(100, score=np.array([0.6, 0.12]))
    thresholds = select_for_repeated_image(Boxes.join([true_positives, false_positives]), 30)
    assert 0.6 < thresholds[0] < 0.85
    assert 0.12 < thresholds[1] < 0.28


def test_low_confidence_true_positives_lower_the_threshold_only_with_enough_images():
    predictions = shift_ground_truth(0, score=0.15)
    assert select_for_repeated_image(predictions, 2).min() > 0.2
    assert select_for_repeated_image(predictions, 10).max() < 0.15
