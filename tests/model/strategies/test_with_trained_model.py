import pytest

from boxloop_model.data.boxes import compute_iou_matrix
from boxloop_model.strategies import BUILT_IN_STRATEGIES, create_strategy
from support.images import SHAPE_LABELS, create_shapes_example

LABELED_EXAMPLES = [create_shapes_example(0)]
UNLABELED_IMAGES = [create_shapes_example(seed).image for seed in (1, 2, 3)]
SLOW_STRATEGY_NAMES = ("cald", "ls+c")  # they encode several augmented versions of each image


@pytest.fixture(scope="module")
def trained_model(low_step_trainer):
    return low_step_trainer.train(SHAPE_LABELS, LABELED_EXAMPLES)


@pytest.mark.parametrize("name", [name for name in BUILT_IN_STRATEGIES if name not in SLOW_STRATEGY_NAMES])
def test_strategy_ranks_every_image(name, trained_model):
    strategy = create_strategy(name)
    unlabeled = strategy.assess_batch(trained_model, UNLABELED_IMAGES)
    labeled = strategy.recall_all(trained_model, LABELED_EXAMPLES)
    assert sorted(strategy.order(unlabeled, labeled, 2)) == [0, 1, 2]


def test_own_proposals_are_near_their_detections_and_not_refined(trained_model):
    image = LABELED_EXAMPLES[0].image
    detections = trained_model.predict(image)[:20]
    ious = compute_iou_matrix(detections, trained_model.find_own_proposals(image, detections)).diagonal()
    assert len(ious) == len(detections)
    assert 0.3 <= ious.min() < 1
