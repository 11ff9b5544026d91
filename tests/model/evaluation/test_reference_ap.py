"""boxloop's average precision equals that of faster-coco-eval, in training and in validation."""

import numpy as np
import pytest
from faster_coco_eval import COCO, COCOeval_faster

from boxloop_model.data.boxes import Boxes
from boxloop_model.data.coco import to_coco_file, to_coco_results
from boxloop_model.evaluation.average_precision import ApScores, DetectionMatches, compute_ap
from boxloop_model.evaluation.comparison import evaluate_predictions
from support.fake_model import LABELS, NoisyModel, create_example
from support.images import create_random_boxes


def create_evaluation_data(seed):
    """Return ground truths and predictions, with duplicates and with over 100 detections per image and class."""
    rng = np.random.default_rng(seed)
    model = NoisyModel(0.8, seed)
    examples = [create_example(20 * seed + index) for index in range(20)]
    predictions = []
    for example in examples:
        duplicate_scores = np.linspace(0.1, 0.4, len(example.boxes))[:, None] + int(example.image.key) / 1000
        duplicates = example.boxes.scale_scores(duplicate_scores)
        false_positives = create_random_boxes(rng, 150).scale_scores(0.3)
        predictions.append(Boxes.join([model.predict(example.image), duplicates, false_positives]))
    return [example.boxes for example in examples], predictions


def quantize_boxes(boxes):
    """Round coarsely, so that many scores and IoUs are tied, and some boxes have no area."""
    return Boxes((boxes.xyxy_px / 10).round() * 10, boxes.class_scores.round(1))


def compute_reference_ap(ground_truths, predictions):
    coco = COCO(to_coco_file("", LABELS, [({}, boxes) for boxes in ground_truths]))
    results = []
    for image_id, boxes in enumerate(predictions, 1):
        results += to_coco_results(boxes, image_id, range(1, len(LABELS) + 1))
    evaluator = COCOeval_faster(coco, coco.loadRes(results), "bbox")
    evaluator.evaluate()
    evaluator.accumulate()
    evaluator.summarize()
    ap, ap50, ap75 = 100 * evaluator.stats[:3]
    ap_by_class = 100 * evaluator.eval["precision"][:, :, :, 0, -1].mean(axis=(0, 1))
    return ApScores(ap, ap50, ap75, ap_by_class)


def assert_equal_scores(actual, expected):
    assert (actual.ap, actual.ap50, actual.ap75) == pytest.approx((expected.ap, expected.ap50, expected.ap75))
    assert actual.ap_by_class == pytest.approx(expected.ap_by_class)


@pytest.mark.parametrize("has_ties", [False, True])
@pytest.mark.parametrize("seed", range(3))
def test_ap_equals_the_reference(seed, has_ties):
    ground_truths, predictions = create_evaluation_data(seed)
    if has_ties:
        ground_truths = list(map(quantize_boxes, ground_truths))
        predictions = list(map(quantize_boxes, predictions))
    expected = compute_reference_ap(ground_truths, predictions)
    assert_equal_scores(compute_ap(ground_truths, predictions), expected)
    assert_equal_scores(evaluate_predictions(ground_truths, predictions).scores, expected)


def test_subset_ap_equals_the_reference_on_those_images():
    ground_truths, predictions = create_evaluation_data(0)
    ap_table = DetectionMatches(ground_truths, predictions).compute_ap_table(np.arange(20) % 2 == 0)
    assert_equal_scores(ApScores.from_table(ap_table), compute_reference_ap(ground_truths[::2], predictions[::2]))
