import numpy as np
import pytest

from boxloop_model.data.dataset import Label
from boxloop_model.detectors.pretrained_classes import compute_class_map

CLASS_NAMES = ["N/A", "person", "car", "bus", "truck", "cell phone"]


@pytest.mark.parametrize(
    ("labels", "expected_label_indices"),
    [
        ([Label("PERSON"), Label("Cars"), Label("platelet")], {"person": 0, "car": 1}),
        ([Label("Pedestrian"), Label("cell_phone")], {"person": 0, "cell phone": 1}),
        ([Label("vehicle"), Label("lorry")], {"car": 0, "bus": 0, "truck": 1}),
        ([Label("Wagen", ("car", "Truck")), Label("buses")], {"car": 0, "truck": 0, "bus": 1}),
        ([Label("N/A"), Label("man")], {}),
    ],
)
def test_labels_are_matched_to_pretrained_classes(labels, expected_label_indices):
    matches = np.argwhere(compute_class_map(labels, dict(enumerate(CLASS_NAMES))))
    assert {CLASS_NAMES[class_index]: label_index for class_index, label_index in matches} == expected_label_indices
