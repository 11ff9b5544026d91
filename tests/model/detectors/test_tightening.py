"""Tightening plain boxes: its cross-validation, and a model that uses it with the real segmenter."""

from dataclasses import dataclass

import numpy as np
import pytest

from boxloop_model.data.outlined_boxes import OutlinedBoxes
from boxloop_model.detectors.segmentation.tightening import MatchedBoxes, Tightening, select_tightening
from boxloop_model.detectors.segmentation.trainer import RegionTrainer
from boxloop_model.detectors.settings import DetectorSettings
from support.images import SHAPE_LABELS, create_shapes_example

LABELED_PX = np.tile([100.0, 100, 200, 200], (6, 1))
ERROR_PX = np.array([-4, 3, 5, -3])


def create_matches(detector_noise_px, segmenter_noise_px, margin_px=0, image_count=8):
    """The labels lie `margin_px` outside the objects."""
    rng = np.random.default_rng(0)
    object_px = LABELED_PX + np.multiply([1, 1, -1, -1], margin_px)
    return [
        MatchedBoxes(rng.normal(LABELED_PX, detector_noise_px), rng.normal(object_px, segmenter_noise_px), LABELED_PX)
        for _ in range(image_count)
    ]


def test_the_margin_of_the_labels_is_learned():
    tightening = select_tightening(create_matches(detector_noise_px=4, segmenter_noise_px=0.3, margin_px=3))
    assert tightening.weight == 1
    assert tightening.offsets == pytest.approx([-0.03, -0.03, 0.03, 0.03], abs=0.005)


def test_two_equally_noisy_sources_are_averaged():
    assert select_tightening(create_matches(detector_noise_px=4, segmenter_noise_px=4)).weight == 0.5


def test_nothing_is_kept_without_a_gain_or_from_few_images():
    assert select_tightening(create_matches(detector_noise_px=1, segmenter_noise_px=5)) is None
    assert select_tightening(create_matches(detector_noise_px=4, segmenter_noise_px=0, image_count=4)) is None


def test_a_mask_of_only_a_part_moves_no_box():
    blended_px = Tightening(weight=1, offsets=(0, 0, 0, 0)).blend_boxes(LABELED_PX, LABELED_PX - [0, 0, 50, 0])
    assert blended_px.tolist() == LABELED_PX.tolist()


@dataclass
class InexactDetector:
    """Predicts the labels of `examples`, with an error of ERROR_PX."""

    examples: list
    name: str = "quick"
    labels = SHAPE_LABELS
    thresholds = np.full(len(SHAPE_LABELS), 0.5)

    def predict(self, image):
        (boxes,) = [example.boxes for example in self.examples if example.image.key == image.key]
        return boxes.with_coordinates(boxes.xyxy_px + ERROR_PX)

    def get_prequential_predictions(self):
        return [example.boxes for example in self.examples], [self.predict(example.image) for example in self.examples]

    def save(self, directory):
        pass


def test_tightening_is_learned_only_with_its_setting_and_stays_with_its_detector(low_step_trainer, tmp_path):
    examples = [create_shapes_example(seed) for seed in range(6)]
    detector = InexactDetector(examples)
    assert low_step_trainer.region_trainer.train(detector, examples) is detector

    trainer = RegionTrainer(DetectorSettings(tighten_boxes=True), low_step_trainer.quick_trainer._cache)
    trainer.train(detector, examples[:5]).save(tmp_path)
    model = trainer.load(detector, tmp_path)
    predicted = model.predict(examples[5].image)
    assert not isinstance(predicted, OutlinedBoxes)
    assert np.abs(predicted.xyxy_px - examples[5].boxes.xyxy_px).mean() < np.abs(ERROR_PX).mean() / 2

    assert trainer.reuse_convention(detector, examples, model).outliner.tightening == model.outliner.tightening
    compact = InexactDetector(examples, name="compact")
    assert trainer.reuse_convention(compact, examples, model) is compact
