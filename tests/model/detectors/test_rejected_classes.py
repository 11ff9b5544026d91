"""Annotations overrule a pretrained class whose detections they contradict."""

import numpy as np
import pytest
from PIL import Image

from boxloop_model.data.boxes import Boxes
from boxloop_model.data.dataset import Label, LabeledImage
from boxloop_model.data.postprocess import filter_detections
from boxloop_model.detectors.rejected_classes import find_missed_classes, find_rejected_classes
from support.images import to_lazy_image

DETECTION = Boxes.from_classes([0, 0, 40, 40], [0], 2)
ACCEPTED = LabeledImage(None, DETECTION)
DELETED = LabeledImage(None, Boxes.empty(2))
RELABELED = LabeledImage(None, Boxes.from_classes([0, 0, 40, 40], [1], 2))
UNANNOTATED = LabeledImage(None, Boxes.empty(2), frozenset({0}))
LABELS = [Label("person"), Label("tie"), Label("dog")]


@pytest.mark.parametrize(
    ("examples", "expected"),
    [
        ([], False),
        ([DELETED] * 3, False),
        ([DELETED] * 4, True),
        ([RELABELED] * 4, True),
        ([DELETED] * 8 + [ACCEPTED] * 2, True),
        ([DELETED] * 50 + [ACCEPTED] * 50, False),
        ([UNANNOTATED] * 30, False),
    ],
)
def test_class_is_rejected_when_its_detections_cost_more_than_they_save(examples, expected):
    assert find_rejected_classes(examples, [DETECTION] * len(examples), 2).tolist() == [expected, False]


def test_two_crowded_images_do_not_reject_a_class():
    assert not find_rejected_classes([DELETED] * 2, [Boxes.join([DETECTION] * 20)] * 2, 2).any()


@pytest.mark.parametrize(
    ("found_count", "missed_count", "expected"), [(0, 3, False), (0, 4, True), (1, 4, False), (1, 9, True)]
)
def test_class_is_missed_when_nearly_none_of_its_boxes_is_detected(found_count, missed_count, expected):
    detections = [DETECTION] * found_count + [Boxes.empty(2)] * missed_count
    assert find_missed_classes([ACCEPTED] * len(detections), detections, 2).tolist() == [expected, False]


@pytest.fixture(scope="module")
def image(portrait_path):
    return to_lazy_image(Image.open(portrait_path))


def list_detected_labels(model, image):
    detections = filter_detections(model.predict(image), model.thresholds)
    return sorted(LABELS[index].name for index in detections.classes)


@pytest.mark.parametrize("method", ["train", "train_preliminary"])
def test_examples_without_any_box_reject_pretrained_classes(method, image, low_step_trainer, tmp_path):
    train = getattr(low_step_trainer, method)
    assert list_detected_labels(train(LABELS, []), image) == ["person", "tie"]
    train(LABELS, [LabeledImage(image, Boxes.empty(3))] * 5).save(tmp_path / "model")
    model = low_step_trainer.load(tmp_path / "model")
    assert list_detected_labels(model, image) == []
    assert model.ensemble_weights.pretrained_weights.tolist() == [0, 0, 1]  # no annotation contradicts "dog"
    without_classes = train(LABELS[:1], [LabeledImage(image, Boxes.empty(1))] * 5)
    assert not without_classes.can_detect
    assert not len(without_classes.predict(image))


def test_deleted_class_is_rejected_and_accepted_class_is_kept(image, low_step_trainer):
    zero_shot = low_step_trainer.train(LABELS, [])
    detections = filter_detections(zero_shot.predict(image), zero_shot.thresholds)
    tie = Boxes.from_classes(detections[detections.classes == 1].xyxy_px, [1], 3)
    model = low_step_trainer.train(LABELS, [LabeledImage(image, tie) for _ in range(5)])
    assert list_detected_labels(model, image) == ["tie"]
    assert np.array_equal(model.ensemble_weights.pretrained_weights, [0, 1, 1])
