"""The stage that outlines boxes, with the real segmenter."""

from dataclasses import replace

import numpy as np
import pytest

from boxloop.cli.demo.samples import SAMPLE_SIZE
from boxloop_model.data.boxes import Boxes
from boxloop_model.data.dataset import LabeledImage
from boxloop_model.data.outlined_boxes import attach_outlines, get_outline, list_outlines, rasterize_object
from boxloop_model.data.outlines import Polygon, compute_mask_iou
from boxloop_model.data.shapes import Shape
from boxloop_model.detectors.segmentation import training
from boxloop_model.detectors.segmentation.clicks import ClickSegmenter
from boxloop_model.detectors.segmentation.convention import Convention
from boxloop_model.detectors.segmentation.model import RegionModel
from boxloop_model.detectors.segmentation.outliner import Outliner
from boxloop_model.detectors.segmentation.trainer import RegionTrainer
from boxloop_model.detectors.settings import DetectorSettings
from boxloop_model.errors import WeightsError
from boxloop_model.utils.cache import NoCache
from support.images import SHAPE_LABELS, create_shapes_example
from support.outlines import create_outlined_shapes

MASK_LABELS = [replace(label, shape=Shape.MASK) for label in SHAPE_LABELS]


def create_example(seed, sources):
    example = create_shapes_example(seed)
    return LabeledImage(example.image, attach_outlines(example.boxes, sources(example), SAMPLE_SIZE))


def list_diamonds(example):
    """A convention that the segmenter cannot know: the midpoints of each box's sides."""
    corners = [Polygon.from_box(xyxy_px, SAMPLE_SIZE).points_normalized for xyxy_px in example.boxes.xyxy_px]
    return [Polygon((points + np.roll(points, 1, axis=0)) / 2) for points in corners]


def compute_mean_iou(outliner, example):
    predicted = list_outlines(outliner.add_outlines(example.image, example.boxes))
    true_masks = [rasterize_object(example.boxes, index, SAMPLE_SIZE) for index in range(len(predicted))]
    return np.mean(list(map(compute_mask_iou, predicted, true_masks, strict=True)))


def test_a_convention_is_learned_saved_and_kept_only_if_it_gains(low_step_trainer, monkeypatch, tmp_path):
    monkeypatch.setattr(training, "MIN_IMAGE_COUNT", 5)
    monkeypatch.setattr(training, "MIN_STEP_COUNT", 130)
    detector = low_step_trainer.train(MASK_LABELS, [])
    region_trainer = low_step_trainer.region_trainer
    frozen = Outliner(region_trainer.segmenter, [Shape.MASK] * len(MASK_LABELS))
    region_trainer.train(detector, [create_example(seed, list_diamonds) for seed in range(5)]).save(tmp_path / "model")
    model = low_step_trainer.load(tmp_path / "model")
    unseen = create_example(5, list_diamonds)
    assert compute_mean_iou(model.outliner, unseen) > 0.85 > 0.7 > compute_mean_iou(frozen, unseen)
    assert region_trainer.reuse_convention(detector, [], model).outliner.convention is model.outliner.convention

    monkeypatch.setattr(training, "MIN_STEP_COUNT", 20)

    def list_frozen_masks(example):
        return list_outlines(frozen.add_outlines(example.image, example.boxes))

    convention = region_trainer.train(
        detector, [create_example(seed, list_frozen_masks) for seed in range(5)]
    ).outliner.convention
    assert (convention.has_correction, convention.frozen_iou > 0.95) == (False, True)

    def list_widened_masks(example):
        widened = replace(frozen, convention=Convention(logit_offset=2))
        return list_outlines(widened.add_outlines(example.image, example.boxes))

    monkeypatch.setattr(training, "LEARNING_RATE", 1e-9)
    widened_examples = [create_example(seed, list_widened_masks) for seed in range(5)]
    region_trainer.train(detector, widened_examples).save(tmp_path / "model")
    convention = low_step_trainer.load(tmp_path / "model").outliner.convention
    assert (convention.head, convention.logit_offset > 1) == (None, True)


def test_only_rotated_annotations_make_a_box_project_need_the_segmenter(low_step_trainer, tmp_path):
    detector = low_step_trainer.train(SHAPE_LABELS, [])
    example = create_shapes_example(0)
    rotated = create_example(0, lambda each: [replace(one, shape=Shape.ROTATED) for one in list_diamonds(each)])
    model = low_step_trainer.region_trainer.reuse_convention(detector, [rotated] * 3, None)
    assert isinstance(model, RegionModel)
    assert get_outline(model.outliner.add_outlines(example.image, example.boxes), 0).shape == Shape.ROTATED

    without_weights = RegionTrainer(DetectorSettings(segmenter=str(tmp_path)), NoCache())
    assert without_weights.train(detector, [example] * 3) is detector
    assert without_weights.train(detector, [rotated] * 3) is detector
    with pytest.raises(WeightsError, match=r"lacks config\.json"):
        without_weights.train(low_step_trainer.train(MASK_LABELS, []), [])


def test_a_click_takes_the_detection_under_it_and_further_points_refine_the_mask(low_step_trainer):
    image = create_shapes_example(1).image
    truth = create_outlined_shapes(1)
    first, second = list_outlines(truth)[:2]
    points_px = np.array([training.find_inner_point(mask) for mask in (first, second)])
    outliner = Outliner(low_step_trainer.region_trainer.segmenter, [Shape.MASK] * 3)
    segmenter = ClickSegmenter(outliner, image, truth, np.full(3, 0.5))
    clicked = segmenter.segment(points_px[1:], np.array([True]), None)
    assert (clicked.xyxy_px.tolist(), clicked.classes[0]) == (truth.xyxy_px[1:2].tolist(), truth.classes[1])

    wide_box = Boxes.from_classes([*truth.xyxy_px[1, :2] - 10, *truth.xyxy_px[1, 2:] + 10], [0], 3)
    corner_px = wide_box.xyxy_px[:, :2] + 1  # in the box, but not on its object
    beside = replace(segmenter, candidates=wide_box).segment(corner_px, np.array([True]), None)
    assert compute_mask_iou(get_outline(beside, 0), second) < 0.1

    weak_box = Boxes.from_classes([*corner_px[0] - 4, *corner_px[0] + 4], [1], 3).scale_scores(1e-3)
    mixed = replace(outliner, shapes=[Shape.MASK, Shape.BOX, Shape.MASK])
    with_both = ClickSegmenter(mixed, image, Boxes.join([wide_box, weak_box]), np.zeros(3))
    assert with_both.segment(corner_px, np.array([True]), None).xyxy_px.tolist() == weak_box.xyxy_px.tolist()

    untrained = replace(segmenter, candidates=Boxes.empty(3))
    both = get_outline(untrained.segment(points_px, np.array([True, True]), 2), 0)
    assert both.to_bitmap()[*points_px[:, ::-1].astype(int).T].all()
    refined = untrained.segment(points_px, np.array([True, False]), 2)
    assert (refined.classes[0], compute_mask_iou(get_outline(refined, 0), first) > 0.9) == (2, True)
    tightened = untrained.tighten(truth.xyxy_px[0] + [-12, -12, 12, 12], None)
    assert tightened.xyxy_px[0] == pytest.approx(truth.xyxy_px[0], abs=5)
