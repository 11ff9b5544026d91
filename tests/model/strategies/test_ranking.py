import numpy as np
import pytest

from boxloop_model.evaluation.splits import Salt, compute_shuffle_key
from boxloop_model.strategies import create_strategy
from boxloop_model.strategies.confidence import HighConfidence
from boxloop_model.strategies.ranking import Ranking, insert_random_samples, rank_items


def test_task_ranks_by_its_best_image_and_tasks_without_features_rank_last():
    scores_by_id = {7: [1], 8: [0, 3], 9: [2, 2]}
    features_by_id = {
        task_id: [{"score": np.array([score])} for score in scores] for task_id, scores in scores_by_id.items()
    }
    assert rank_items(HighConfidence(), [6, 7, 5, 8, 9], features_by_id, [], length=4, batch_size=10) == [8, 9, 7, 6]


@pytest.mark.parametrize("tasks_per_queue", [1, 3, 25])
def test_one_task_in_ten_is_a_random_sample_however_often_the_queue_is_replaced(tasks_per_queue):
    rng = np.random.default_rng(0)
    shuffled_ids = sorted(range(500), key=lambda task_id: compute_shuffle_key(task_id, Salt.POOL))
    served = []
    while len(served) < 300:
        served_ids = {entry.id for entry in served}
        unlabeled_ids = [task_id for task_id in shuffled_ids if task_id not in served_ids]
        ranked_ids = rng.permutation(sorted(unlabeled_ids)[:60]).tolist()  # a strategy that selects only low ids
        served_sample_count = sum(entry.is_random_sample for entry in served)
        queue = insert_random_samples(ranked_ids, unlabeled_ids, len(served), served_sample_count)
        assert len({entry.id for entry in queue}) == len(queue)
        sample_ids = {entry.id for entry in queue if entry.is_random_sample}
        other_ids = [entry.id for entry in queue if not entry.is_random_sample]
        assert other_ids == [task_id for task_id in ranked_ids if task_id not in sample_ids]
        served += queue[:tasks_per_queue]
    served_sample_ids = [entry.id for entry in served if entry.is_random_sample]
    assert len(served_sample_ids) == 30
    assert max(served_sample_ids) > 400
    assert served_sample_ids == sorted(served_sample_ids, key=shuffled_ids.index)


def test_an_item_is_explained_by_its_best_image_and_an_infinite_score_is_omitted():
    features_by_id = {1: [{"score": np.array([score])} for score in (0.2, 0.7)], 2: [{"score": np.array([np.inf])}]}
    ranking = Ranking(HighConfidence(), [1, 2, 3], features_by_id, [], length=1, batch_size=10)
    assert (ranking.head_ids, ranking.scored_ids) == ([2], [1, 2])
    assert [ranking.explain(item_id, []).score for item_id in (1, 2)] == [0.7, None]
    assert ranking.explain(3, []) is None


def test_the_score_of_a_greedy_strategy_is_the_gain_that_selects_its_first_image():
    for seed in range(20):
        rng = np.random.default_rng(seed)
        features_by_id = {
            item_id: [
                {"image": rng.normal(size=8), "objects": rng.normal(size=(2, 8)), "scores": rng.random((2, 2)) / 2}
            ]
            for item_id in range(15)
        }
        ranking = Ranking(create_strategy("default"), range(15), features_by_id, [], length=3, batch_size=10)
        explanations = [ranking.explain(item_id, []) for item_id in range(15)]
        assert {explanation.measure for explanation in explanations} == {"gain"}
        assert np.argmax([explanation.score for explanation in explanations]) == ranking.head_ids[0]
