import numpy as np

from boxloop_model.data.postprocess import filter_detections
from support.images import create_boxes


def test_duplicates_and_boxes_below_the_threshold_are_dropped():
    candidates = create_boxes(
        (0, 0, 40, 40, 0.9, 0),
        (2, 2, 42, 42, 0.8, 0),  # a duplicate
        (0, 0, 40, 41, 0, 0.7),  # a duplicate with another class
        (10, 10, 20, 20, 0, 0.6),
        (100, 0, 140, 40, 0.4, 0),  # below its class's threshold
        (200, 0, 240, 40, 0, 0.4),
    )
    assert filter_detections(candidates, np.array([0.5, 0.3])).xyxy_px[:, 0].tolist() == [0, 10, 200]
