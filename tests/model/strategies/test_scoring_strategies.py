"""The strategies that score each image independently, on fixed detections."""

import math
from types import SimpleNamespace

import pytest

from boxloop_model.data.images import LazyImage
from boxloop_model.strategies import create_strategy
from boxloop_model.strategies.interface import ScoringStrategy
from support.images import create_boxes

IMAGE = LazyImage("key", (200, 100), None)
DETECTIONS = create_boxes((0, 0, 10, 10, 0.9, 0), (20, 0, 30, 10, 0.25, 0.25), (40, 0, 50, 10, 0.01, 0))
DETECTIONS_UNDER_NOISE = create_boxes((0, 0, 5, 10, 0.9, 0))
PROPOSALS = create_boxes((0, 0, 10, 5, 1), (20, 0, 30, 10, 1))


def create_fake_model(detections):
    return SimpleNamespace(
        predict=lambda image: detections if image is IMAGE else DETECTIONS_UNDER_NOISE,
        find_own_proposals=lambda _image, _detections: PROPOSALS,
        has_proposals=True,
    )


def assert_score_and_order(strategy, expected_score):
    """Check the score of DETECTIONS, and that an image without detections ranks after them."""
    unlabeled = [strategy.assess(create_fake_model(detections), IMAGE) for detections in (DETECTIONS[:0], DETECTIONS)]
    assert unlabeled[1]["score"] == pytest.approx([expected_score], abs=1e-6)
    assert strategy.order(unlabeled, [], 10) == [1, 0]


@pytest.mark.parametrize(
    ("name", "expected_score"),
    [
        ("confidence", 0.9),
        ("uncertainty", -abs(0.4 - 0.25)),
        ("entropy", 1.5 * math.log(2)),  # of (.25, .25, .5)
        ("lt/c", -min(abs(0.5 + 0.9 - 1), abs(1 + 0.25 - 1))),
        ("LS+C", (1 - 0.25) - (0.9 * 0.5 + 0.25 * 0) / (0.9 + 0.25)),
    ],
)
def test_score_matches_a_worked_example_and_an_empty_image_ranks_last(name, expected_score):
    assert_score_and_order(create_strategy(name), expected_score)


def test_tightness_uses_the_own_proposal_even_if_another_is_nearer():
    model = create_fake_model(DETECTIONS)
    model.find_own_proposals = lambda _image, detections: detections[::-1]
    assert create_strategy("lt/c").score(model, IMAGE) == pytest.approx(-abs(0 + 0.9 - 1))


@pytest.mark.parametrize(
    ("labeled_count", "expected_order"), [(0, [1, 2, 3, 0]), (50, [2, 1, 3, 0]), (500, [3, 2, 1, 0])]
)
def test_schedule_moves_from_confident_to_uncertain_images(labeled_count, expected_order):
    strategy = create_strategy("schedule")
    detections = [DETECTIONS[:0], *(create_boxes((0, 0, 10, 10, confidence)) for confidence in (0.95, 0.7, 0.4))]
    unlabeled = [strategy.assess(create_fake_model(each), IMAGE) for each in detections]
    assert list(strategy.order(unlabeled, [{}] * labeled_count, 10)) == expected_order


def test_example_from_the_manual():
    class MostBoxes(ScoringStrategy):
        def score(self, model, picture):  # existing strategies may name this parameter differently from the base class
            return float(model.predict(picture).presence.sum())

    assert_score_and_order(MostBoxes(), 0.9 + 0.5 + 0.01)
