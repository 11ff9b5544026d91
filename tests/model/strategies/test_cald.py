"""Compares CALD with worked examples and with a reference implementation of the paper's equations."""

import math

import numpy as np
import pytest

from boxloop_model.data.box_batch import BoxBatch
from boxloop_model.data.boxes import Boxes, compute_intersection_matrix
from boxloop_model.data.dataset import LabeledImage
from boxloop_model.data.images import LazyImage
from boxloop_model.strategies.cald import Cald
from boxloop_model.strategies.cald.class_balance import compute_js_divergence, compute_labeled_distribution
from boxloop_model.strategies.cald.consistency import compute_consistencies
from boxloop_model.strategies.cald.cutouts import create_object_cutout
from boxloop_model.strategies.interface import StrategySettings
from support.images import create_boxes, create_random_boxes
from support.reference_cald import compute_reference_js, compute_reference_metric, list_boxes

IMAGE_SIZE = (200, 100)
IMAGE = LazyImage("key", IMAGE_SIZE, None)
CLASS_COUNT = 3


class FakeModel:
    """Returns fixed boxes for one image and for its four default augmentations."""

    def __init__(self, image, original_boxes, boxes_by_augmentation):
        self._boxes_by_key = {image.key: original_boxes}
        for transform, boxes in zip(
            Cald().create_augmentations(image, original_boxes), boxes_by_augmentation, strict=True
        ):
            self._boxes_by_key[transform.apply(image).key] = boxes

    def predict_batch(self, images):
        return BoxBatch.from_boxes([self._boxes_by_key[image.key] for image in images])


def create_noisy_predictions(original_boxes, transform, rng):
    """Return the transformed boxes with jitter and false positives, truncated to a random length."""
    boxes = transform.map_boxes(original_boxes)
    jittered = boxes.with_coordinates(boxes.xyxy_px + rng.uniform(-2, 2, (len(boxes), 4)))
    return Boxes.join([jittered.scale_scores(0.9), create_random_boxes(rng, 2)])[: rng.integers(0, 8)]


def compute_reference_softmax(values):
    return [math.exp(value) / sum(map(math.exp, values)) for value in values]


def compute_reference_class_distribution(original_boxes, boxes_by_augmentation):
    def get_top_score(boxes, class_index):
        return max((box.class_scores[class_index] for box in list_boxes(boxes)), default=0)

    peak_scores = []
    for class_index in range(CLASS_COUNT):
        augmented_mean = sum(get_top_score(boxes, class_index) for boxes in boxes_by_augmentation) / 4
        peak_scores.append(get_top_score(original_boxes, class_index) + augmented_mean)
    return compute_reference_softmax(peak_scores)


def compute_reference_order(metrics, class_distributions, labeled_boxes):
    """Return the order for batches of 10 images, of which stage one selects 12."""
    labeled_classes = [class_index for boxes in labeled_boxes for class_index in boxes.classes]
    mean_counts = [labeled_classes.count(class_index) / len(labeled_boxes) for class_index in range(CLASS_COUNT)]
    labeled_distribution = compute_reference_softmax(mean_counts)
    divergences = [compute_reference_js(distribution, labeled_distribution) for distribution in class_distributions]
    order = []
    while remaining := [index for index in range(len(metrics)) if index not in order]:
        candidates = sorted(remaining, key=lambda index: metrics[index])[:12]
        order += sorted(candidates, key=lambda index: -divergences[index])[:10]
    return order


@pytest.mark.parametrize("seed", range(10))
def test_both_stages_match_the_reference_implementation(seed):
    rng = np.random.default_rng(seed)
    cald = Cald()
    random_boxes = [create_random_boxes(rng, 4) for _ in range(3)]
    labeled_boxes = [Boxes.from_classes(boxes.xyxy_px, boxes.classes, CLASS_COUNT) for boxes in random_boxes]
    unlabeled = []
    expected_metrics = []
    class_distributions = []
    for index in range(30):
        image = LazyImage(f"{seed} {index}", IMAGE_SIZE, None)
        original = create_random_boxes(rng, rng.integers(1, 6))
        augmented = [
            create_noisy_predictions(original, transform, rng)
            for transform in cald.create_augmentations(image, original)
        ]
        unlabeled.append(cald.assess(FakeModel(image, original, augmented), image))
        expected_metrics.append(compute_reference_metric(image, original, augmented))
        class_distributions.append(compute_reference_class_distribution(original, augmented))
    assert [features["metric"].item() for features in unlabeled] == pytest.approx(expected_metrics, abs=1e-5)

    labeled = [cald.recall(None, LabeledImage(None, boxes)) for boxes in labeled_boxes]
    expected_order = compute_reference_order(expected_metrics, class_distributions, labeled_boxes)
    assert list(cald.order(unlabeled, labeled, 10)) == expected_order


def test_consistency_matches_a_worked_example():
    assert compute_js_divergence(np.array([1.0, 0]), np.array([0, 1.0])) == pytest.approx(math.log(2))
    # JS((.8, .2), (.4, .6)) = H(.6, .4) − (H(.8, .2) + H(.4, .6)) / 2 = .67301 − (.50040 + .67301) / 2 = .08630
    # m = IoU + (.8 + .6) / 2 × (1 − JS) = 1/3 + .63959
    references = BoxBatch.from_boxes([create_boxes((0, 0, 10, 10, 0.8, 0.2))])
    predictions = BoxBatch.from_boxes([create_boxes((50, 50, 60, 60, 0.8, 0.2), (5, 0, 15, 10, 0.4, 0.6))])
    assert compute_consistencies(references, predictions).item() == pytest.approx(0.97292, abs=1e-5)


def test_a_change_of_confidence_diverges_with_a_single_class():
    # With the background, these are the distributions of the previous example.
    references = BoxBatch.from_boxes([create_boxes((0, 0, 10, 10, 0.8))])
    predictions = BoxBatch.from_boxes([create_boxes((0, 0, 10, 10, 0.4))])
    assert compute_consistencies(references, predictions).item() == pytest.approx(1 + 0.6 * (1 - 0.08630), abs=1e-5)


def test_each_cutout_covers_a_tenth_to_two_fifths_of_a_detection():
    rng = np.random.default_rng(0)
    patch_counts = []
    for index in range(50):
        detections = create_random_boxes(rng, rng.integers(1, 6))
        patches = create_object_cutout(LazyImage(str(index), IMAGE_SIZE, None), detections).cutout_boxes_px
        intersections = compute_intersection_matrix(Boxes.from_classes(patches, [0] * len(patches), 1), detections)
        assert all(0.1 <= fraction <= 0.4 for fraction in (intersections / detections.areas_px).max(axis=1))
        patch_counts.append(len(patches))
    assert (np.median(patch_counts), max(patch_counts)) == (2, 2)


def test_image_metric_matches_a_worked_example():
    original = create_boxes((20, 20, 60, 60, 0.9, 0), (100, 20, 140, 60, 0, 0.5))
    flipped, cut_out, downsized, _ = (
        transform.map_boxes(original) for transform in Cald().create_augmentations(IMAGE, original)
    )
    # Unchanged boxes have m = 1.9 and 1.5, so the minimum of |m − 1.3| is 0.2. If only the first is detected, it has
    # 0.6, and the second, matched to it with no overlap, has m below 0.7. Without detections the distance
    # is capped at 1.
    model = FakeModel(IMAGE, original, [flipped, cut_out, downsized[:1], original[:0]])
    features = Cald().assess(model, IMAGE)
    assert features["metric"] == pytest.approx([(0.2 + 0.2 + 0.6 + 1) / 4])
    assert features["peaks"] == pytest.approx([0.9 + 0.675, 0.5 + 0.25])
    configured = Cald(StrategySettings(cald_beta=1.8, cald_augmentations="Flip, rotation"))
    assert configured.assess(model, IMAGE)["metric"] == pytest.approx([(0.1 + 1) / 2])


def test_stage_two_prefers_the_underrepresented_class():
    labeled_counts = np.array([[3, 0], [1, 0]])
    assert compute_labeled_distribution(labeled_counts, 2) == pytest.approx([0.8808, 0.1192], abs=1e-4)
    labeled = [{"counts": counts} for counts in labeled_counts]
    unlabeled = [
        {"metric": np.array([metric]), "peaks": np.array(peaks)}
        for metric, peaks in [(0.1, [2, 0]), (0.2, [0, 2]), (0.3, [0, 2]), (0.9, [0, 2])]
    ]

    def compute_order(**settings):
        return list(Cald(StrategySettings(**settings)).order(unlabeled, labeled, 2))

    assert compute_order(cald_expansion=0.5) == [1, 2, 3, 0]
    assert compute_order(cald_expansion=0) == [1, 0, 2, 3]
    assert compute_order(cald_stage_two=False) == [0, 1, 2, 3]


def test_image_without_detections_gets_the_maximum_metric():
    no_boxes = Boxes.empty(2)
    assert Cald().assess(FakeModel(IMAGE, no_boxes, [no_boxes] * 4), IMAGE)["metric"] == 1
