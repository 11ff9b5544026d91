"""Masks and polygons against pycocotools and faster-coco-eval, and the shapes that they are converted to."""

import json
from collections import Counter

import msgspec
import numpy as np
import pytest
import shapely
from faster_coco_eval import COCO, COCOeval_faster
from pycocotools import mask as coco_mask

from boxloop_model.data.boxes import Boxes, create_rotation_matrix
from boxloop_model.data.class_shapes import find_annotated_shape
from boxloop_model.data.coco import to_coco_file, to_coco_results
from boxloop_model.data.coco_segmentation import read_segmentation
from boxloop_model.data.contours import MAX_EDITABLE_VERTICES, convert_outline
from boxloop_model.data.dataset import Label, LabeledImage
from boxloop_model.data.images import LazyImage
from boxloop_model.data.outlined_boxes import attach_outlines, list_outlines
from boxloop_model.data.outlines import Mask, Polygon, compute_mask_iou, get_corners
from boxloop_model.data.shapes import Shape
from boxloop_model.evaluation.average_precision import compute_ap, find_mask_classes
from boxloop_model.evaluation.comparison import Evaluator
from support.outlines import create_random_mask, create_random_polygon

SIZE = (200, 100)


def read_json(segmentation):
    return read_segmentation(msgspec.Raw(json.dumps(segmentation)), SIZE)


def create_boxes(outlines, scores):
    xyxy_px = np.array([outline.to_mask(SIZE).extent_px for outline in outlines], np.float32)
    return attach_outlines(Boxes(xyxy_px, np.array(scores, np.float32)[:, None]), outlines, SIZE)


@pytest.mark.parametrize("seed", range(10))
def test_a_cropped_bitmap_has_the_rle_of_the_whole_one(seed):
    rng = np.random.default_rng(seed)
    left, top = rng.integers(2, size=2) * rng.integers(90, size=2)
    bitmap = create_random_mask(rng, SIZE).to_bitmap().copy()
    bitmap[:top] = bitmap[:, :left] = False
    mask = Mask.from_bitmap(bitmap[top:, left:], SIZE, left, top)
    assert mask == Mask.from_rle(coco_mask.encode(np.asfortranarray(bitmap, np.uint8))) == read_json(mask.to_rle())


@pytest.mark.parametrize("seed", range(10))
def test_a_mask_becomes_a_simple_polygon_with_few_vertices_and_the_same_area(seed):
    rng = np.random.default_rng(seed)
    mask = create_random_polygon(rng).to_mask(SIZE)
    assert compute_mask_iou(convert_outline(mask, Shape.POLYGON, SIZE).to_mask(SIZE), mask) > 0.96
    for each in (mask, create_random_mask(rng, SIZE), Mask.from_bitmap(np.ones((1, 1)), SIZE, seed, seed)):
        points_px = convert_outline(each, Shape.POLYGON, SIZE).to_pixels(SIZE)
        assert len(points_px) <= MAX_EDITABLE_VERTICES
        assert shapely.Polygon(points_px).is_valid


@pytest.mark.parametrize("degrees", [-40, -10, 0, 25, 44])
def test_the_rotated_box_of_a_rotated_rectangles_mask_is_that_rectangle(degrees):
    rotation = create_rotation_matrix(100, 50, degrees)
    corners_px = get_corners([60, 35, 140, 65]) @ rotation[:, :2].T + rotation[:, 2]
    fitted = convert_outline(Polygon.from_pixels(corners_px, SIZE).to_mask(SIZE), Shape.ROTATED, SIZE)
    assert fitted.to_pixels(SIZE) == pytest.approx(corners_px, abs=1)


@pytest.mark.parametrize(
    "segmentation",
    [
        {"size": [100, 200], "counts": "0"},
        {"size": [100, 200], "counts": "zz\u00e9"},
        {"size": [100, 200], "counts": "o" * 99 + "0"},
        {"size": [100, 200], "counts": [20_001]},
        {"size": [200, 100], "counts": [20_000]},
        [[1, 1, 9, 9]],
        [[1, 1, 9, 9, 1]],
        [[1, 1, 9, 9, 1e20, 9]],
        [[1, 1, 9, 9] * 50_000],
        "text",
    ],
    ids=range(10),
)
def test_a_malformed_segmentation_is_refused(segmentation):
    with pytest.raises(ValueError, match=r"\w"):
        read_json(segmentation)


def test_outlines_follow_their_boxes():
    outlines = [create_random_polygon(np.random.default_rng(seed)) for seed in range(3)]
    boxes = create_boxes(outlines, [0.2, 0.9, 0.5]).sort_by_confidence().scale_scores(0.5).clip_to(SIZE)
    assert list_outlines(boxes.resize(SIZE, (20, 10))[:2]) == outlines[1:]


def test_a_class_is_rotated_or_outlined_only_if_enough_of_its_objects_are():
    assert find_annotated_shape(Counter(box=2, rotated=2)) == Shape.BOX
    assert find_annotated_shape(Counter(box=50, rotated=5, polygon=20)) == Shape.BOX
    assert find_annotated_shape(Counter(box=9, rotated=3)) == Shape.ROTATED
    assert find_annotated_shape(Counter(box=4, polygon=2, mask=3)) == Shape.MASK


def test_validation_compares_masks_so_a_model_with_equal_boxes_and_no_outlines_is_worse():
    class FixedModel:
        batch_size = 1

        def __init__(self, boxes):
            self.prefetch = lambda _: None
            self.predict = lambda _: boxes

    truth = create_boxes([create_random_polygon(np.random.default_rng(0))], [1])
    plain = Boxes(truth.xyxy_px, truth.class_scores)
    examples = [LabeledImage(LazyImage(str(index), SIZE, pytest.fail), truth) for index in range(10)]
    evaluator = Evaluator(examples)
    assert evaluator.evaluate(FixedModel(plain)).is_worse_than(evaluator.evaluate(FixedModel(truth)))
    assert Evaluator(examples, compares_masks=False).compute_ap(FixedModel(plain)).ap == 100
    assert examples[0].fingerprint != LabeledImage(examples[0].image, plain).fingerprint


def test_mask_ap_equals_that_of_the_coco_evaluator():
    rng = np.random.default_rng(0)
    ground_truths = []
    predictions = []
    for _ in range(8):
        polygons = [create_random_polygon(rng) for _ in range(3)]
        noisy = [Polygon(each.points_normalized + rng.normal(0, 0.02, 2)).to_mask(SIZE) for each in polygons * 2]
        ground_truths.append(create_boxes([each.to_mask(SIZE) for each in polygons], np.ones(3)))
        predictions.append(create_boxes(noisy, rng.uniform(0.1, 1, 6)))
    entries = [({"width": SIZE[0], "height": SIZE[1]}, boxes) for boxes in ground_truths]
    coco = COCO(to_coco_file("", [Label("cat")], entries))
    results = [each for index, boxes in enumerate(predictions, 1) for each in to_coco_results(boxes, index, [1])]
    evaluator = COCOeval_faster(coco, coco.loadRes(results), "segm")
    evaluator.run()
    mask_ap = compute_ap(ground_truths, predictions, find_mask_classes(ground_truths)).ap
    assert mask_ap == pytest.approx(100 * evaluator.stats[0])
    assert mask_ap != pytest.approx(compute_ap(ground_truths, predictions).ap, abs=1)
