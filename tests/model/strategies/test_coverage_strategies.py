"""The strategies that derive from CoverageStrategy, on synthetic embeddings."""

from itertools import islice
from types import SimpleNamespace

import numpy as np
import pytest

from boxloop_model.data.dataset import Label
from boxloop_model.data.images import LazyImage
from boxloop_model.strategies import create_strategy
from boxloop_model.strategies.coverage import MAX_OBJECTS_PER_IMAGE
from boxloop_model.strategies.expected_actions import estimate_actions
from boxloop_model.strategies.name_search import NameSearch
from support.images import create_boxes

COVERAGE_STRATEGY_NAMES = ["default", "blend", "thrifty", "image-coverage", "object-coverage"]
CHANNEL_COUNT = 64
NOISE_STD = 0.5


class SyntheticEmbeddings:
    """Image embeddings cluster around eight scene centers, and object embeddings around their class's center."""

    def __init__(self, seed):
        self.rng = np.random.default_rng(seed)
        self._scene_centers = self.rng.normal(size=(8, CHANNEL_COUNT))
        self._class_centers = self.rng.normal(size=(8, CHANNEL_COUNT))

    def create_features(self, scene_index, classes, confidence=0.8):
        objects = self._class_centers[classes] + NOISE_STD * self.rng.normal(size=(len(classes), CHANNEL_COUNT))
        return {
            "image": self._scene_centers[scene_index] + NOISE_STD * self.rng.normal(size=CHANNEL_COUNT),
            "objects": objects.astype(np.float16),
            "scores": np.eye(4, dtype=np.float32)[classes] * confidence,  # three classes and NO_CLASS_COLUMN
        }


def select_images(count, strategy_name, unlabeled, labeled=()):
    return list(islice(create_strategy(strategy_name).order(unlabeled, labeled, count), count))


@pytest.mark.parametrize("seed", range(5))
@pytest.mark.parametrize("name", COVERAGE_STRATEGY_NAMES)
def test_every_image_ranks_once_and_duplicates_rank_after_all_originals(name, seed):
    data = SyntheticEmbeddings(seed)
    originals = [data.create_features(index % 8, data.rng.integers(3, size=1 + index % 4)) for index in range(12)]
    order = select_images(100, name, originals * 3)
    assert sorted(order) == list(range(36))
    assert len({index % 12 for index in order[:12]}) == 12
    selection = select_images(6, name, originals * 3, labeled=originals[:6])
    assert all(index % 12 >= 6 for index in selection)


@pytest.mark.parametrize("name", COVERAGE_STRATEGY_NAMES)
def test_pool_of_one_or_several_identical_images_without_objects(name):
    empty = SyntheticEmbeddings(0).create_features(0, [])
    assert select_images(5, name, [empty]) == [0]
    assert select_images(5, name, [empty] * 3, labeled=[empty]) == [0, 1, 2]


@pytest.mark.parametrize("seed", range(5))
@pytest.mark.parametrize("name", ["default", "blend", "thrifty"])
def test_hybrid_strategies_prefer_the_rare_class_and_avoid_empty_images(name, seed):
    data = SyntheticEmbeddings(seed)
    labeled = [data.create_features(0, [0, 0, 1], confidence=1) for _ in range(8)]
    labeled += [data.create_features(0, [2], confidence=1)]
    labeled += [data.create_features(scene_index, []) for scene_index in (1, 2, 3)]
    rare = [data.create_features(0, [0, 2], confidence=0.5) for _ in range(3)]
    common = [data.create_features(index % 4, [0, 0, 0, 1]) for index in range(30)]
    empty = [data.create_features(index % 8, []) for index in range(200)]
    selection = select_images(10, name, rare + common + empty, labeled)
    assert sum(index < len(rare) for index in selection) >= 2  # a random order has 0.13 on average
    assert sum(index >= len(rare + common) for index in selection) <= 2


@pytest.mark.parametrize("seed", range(5))
def test_blend_prefers_uncertain_images_and_default_ranks_crowded_images_later(seed):
    data = SyntheticEmbeddings(seed)
    labeled = [data.create_features(index % 8, [0, 1, 2], confidence=1) for index in range(16)]
    confident = [data.create_features(index % 8, [0, 1, 2], confidence=0.95) for index in range(40)]
    uncertain = [data.create_features(index, [0, 1, 2], confidence=0.5) for index in range(8)]
    crowded = [data.create_features(index, [0, 1, 2] * 8, confidence=0.95) for index in range(8)]
    selection = select_images(5, "blend", uncertain + confident, labeled)
    assert sum(index < len(uncertain) for index in selection) >= 3  # a random order has 0.8 on average

    def sum_crowded_ranks(strategy_name):
        unlabeled = crowded + uncertain + confident
        order = select_images(len(unlabeled), strategy_name, unlabeled, labeled)
        return sum(order.index(index) for index in range(len(crowded)))

    assert sum_crowded_ranks("thrifty") >= sum_crowded_ranks("default") > sum_crowded_ranks("blend")


def test_expected_actions_include_the_objects_beyond_the_stored_ones():
    box_count = 2 * MAX_OBJECTS_PER_IMAGE
    detections = create_boxes(*[(4 * index, 0, 4 * index + 3, 3, 0.3) for index in range(box_count)])
    model = SimpleNamespace(
        can_detect=True,
        predict=lambda _: detections,
        compute_name_scores=lambda _: None,
        compute_embeddings=lambda _, boxes: (np.ones(CHANNEL_COUNT), np.ones((len(boxes), CHANNEL_COUNT))),
    )
    strategy = create_strategy("default")
    features = strategy.assess(model, LazyImage("key", (200, 100), None))
    assert features["actions"] == pytest.approx([box_count * 0.3 * 2])
    cheaper_features = features | {"actions": features["actions"] / 2}
    other_features = SyntheticEmbeddings(0).create_features(0, [])
    other_features["scores"] = features["scores"][:0]
    order = select_images(3, "default", [features, cheaper_features, other_features])
    assert order.index(1) < order.index(0)


@pytest.mark.parametrize(
    ("objectness", "confidence", "expected_actions"),
    [(0.3, 0.3, 0.3 * 2), (1, 1, 0.4), (0.8, 0.5, 0.2 + 0.3 + 0.8 * 0.4), (0.9, 0, 0.9 * 2)],
    ids=["hidden", "certain", "ambiguous class", "proposal"],
)
def test_expected_actions_of_one_box(objectness, confidence, expected_actions):
    assert estimate_actions(np.array([objectness]), np.array([confidence])) == pytest.approx(expected_actions)


def test_default_prefers_uncertain_images_despite_their_higher_cost():
    uncertain_count = 0
    for seed in range(5):
        data = SyntheticEmbeddings(seed)
        labeled = [data.create_features(index % 8, [0, 1, 2], confidence=1) for index in range(16)]
        confident = [data.create_features(index % 8, [0, 1, 2], confidence=0.95) for index in range(40)]
        uncertain = [data.create_features(index, [0, 1, 2], confidence=0.5) for index in range(8)]
        selection = select_images(5, "default", uncertain + confident, labeled)
        uncertain_count += sum(index < len(uncertain) for index in selection)
    assert uncertain_count >= 15  # of 25; a random order has 4 on average


def create_named_pool(data, count, confidence=0.8):
    """Return images without class 2, with random name scores."""
    return [
        data.create_features(index % 8, [0, 1], confidence) | {"names": data.rng.normal(size=3)}
        for index in range(count)
    ]


@pytest.mark.parametrize("seed", range(5))
@pytest.mark.parametrize("name", ["default", "blend", "thrifty"])
def test_best_match_for_the_name_of_a_missing_class_ranks_first(name, seed):
    data = SyntheticEmbeddings(seed)
    labeled = create_named_pool(data, 8, confidence=1)
    unlabeled = [*create_named_pool(data, 100), data.create_features(0, [0, 1])]  # the last has no name scores
    unlabeled[40]["names"][2] = 9
    strategy = create_strategy(name)
    assert next(strategy.order(unlabeled, labeled, 1)) == 40
    labels = [Label("fish"), Label("shark"), Label("puffin")]
    reasons = [strategy.explain(features, labeled, labels).text for features in unlabeled]
    assert reasons[40] == "Matches the name puffin, which no labeled image has"
    assert sum("Matches the name" in reason for reason in reasons) <= 5


@pytest.mark.parametrize("seed", range(5))
def test_name_search_ends_with_the_first_example_and_weakens_with_each_failure(seed):
    data = SyntheticEmbeddings(seed)
    unlabeled = create_named_pool(data, 50)
    failures = [features | {"names": np.full(3, 9.0)} for features in create_named_pool(data, 9, confidence=1)]
    gains = [NameSearch(unlabeled, failures[:count]).compute_gains().max() for count in (1, 4, 9)]
    assert gains == pytest.approx([2.5, 1, 0.5])
    unannotated = [features | {"is_complete": np.array([False])} for features in failures]
    assert NameSearch(unlabeled, unannotated).compute_gains().max() == pytest.approx(5)
    assert not NameSearch(unlabeled, [data.create_features(0, [0, 1, 2], confidence=1)]).compute_gains().any()


@pytest.mark.parametrize(("labeled_count", "is_searching"), [(100, True), (101, False)])
def test_name_search_ends_when_labeled_images_get_no_name_scores(labeled_count, is_searching):
    data = SyntheticEmbeddings(0)
    labeled = [data.create_features(0, [0, 1], confidence=1)] * labeled_count
    assert NameSearch(create_named_pool(data, 10), labeled).compute_gains().any() == is_searching
