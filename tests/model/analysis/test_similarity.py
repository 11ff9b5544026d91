"""Suggestions for one example box on the demo's generated images."""

import numpy as np

from boxloop_model.analysis.similarity import find_similar_boxes
from boxloop_model.data.boxes import compute_iou_matrix
from support.images import create_shapes_example


def test_suggestions_have_80_percent_precision_and_50_percent_recall(low_step_trainer):
    correct_count = 0
    suggested_count = 0
    expected_count = 0
    for example in map(create_shapes_example, range(8)):
        features = low_step_trainer.quick_trainer.get_features(example.image)
        boxes = example.boxes
        for index, class_index in enumerate(boxes.classes):
            expected = boxes[(boxes.classes == class_index) & (np.arange(len(boxes)) != index)]
            suggested = find_similar_boxes(features, example.image.size, boxes[[index]])
            correct_count += (compute_iou_matrix(expected, suggested).max(axis=1, initial=0) >= 0.5).sum()
            suggested_count += len(suggested)
            expected_count += len(expected)
    assert correct_count >= 0.8 * suggested_count
    assert correct_count >= 0.5 * expected_count
