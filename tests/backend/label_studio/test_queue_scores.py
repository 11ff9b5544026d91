"""The encoding of queue positions as prediction scores."""

import random

from boxloop.label_studio.queue_scores import (
    MAX_GENERATION,
    MAX_RANK,
    QueuePrediction,
    compute_queue_score,
    find_queue_prediction,
)


def create_queue_positions():
    """Return (generation, rank) pairs that include the limits of both."""
    rng = random.Random(0)
    generations = [1, 2, MAX_GENERATION - 1, *(rng.randrange(1, MAX_GENERATION) for _ in range(200))]
    return [(generation, rank) for generation in generations for rank in (0, 1, rng.randrange(MAX_RANK), MAX_RANK)]


def test_scores_sort_by_newest_generation_and_then_by_rank():
    positions = create_queue_positions()
    expected = sorted(positions, key=lambda position: (-position[0], position[1]))
    assert sorted(positions, key=lambda position: compute_queue_score(*position)) == expected


def test_a_position_is_decoded_from_a_prediction_with_the_backend_title():
    for generation, rank in create_queue_positions():
        prediction = {"id": 5, "model_version": "title", "score": compute_queue_score(generation, rank)}
        assert find_queue_prediction([prediction], "title") == QueuePrediction(5, generation, rank)
        assert find_queue_prediction([prediction], "other") is None


def test_an_imported_score_is_not_a_queue_position():
    rng = random.Random(0)
    scores = [None, 0, 0.5, 0.95, 0.9999, 1, *(rng.uniform(0.9, 1) for _ in range(20))]
    predictions = [{"id": 1, "model_version": "title", "score": score} for score in scores]
    assert find_queue_prediction(predictions, "title") is None


def test_a_score_of_release_0_2_is_decoded_and_follows_every_new_one():
    for generation, rank in create_queue_positions():
        score = 1 - (generation * 10**4 + 9999 - rank) / 10**12
        prediction = {"id": 5, "model_version": "title", "score": score}
        assert find_queue_prediction([prediction], "title") == QueuePrediction(5, generation, rank)
        assert score > compute_queue_score(1, MAX_RANK)


def test_every_score_is_valid_in_an_import_and_is_displayed_as_zero():
    scores = [compute_queue_score(*position) for position in create_queue_positions()]
    assert min(scores) > 0
    assert {f"{100 * score:.2f}%" for score in scores} == {"0.00%"}
