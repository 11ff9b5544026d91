import numpy as np
import pytest

from boxloop_model.analysis.informativeness import Verdict, compare_with_random

IS_RANDOM = np.arange(1, 601) % 10 == 0


def draw_tasks(rng, error_rates, box_counts=5):
    error_counts = rng.binomial(box_counts, np.broadcast_to(error_rates, IS_RANDOM.shape))
    return error_counts, 1 + box_counts + error_counts


@pytest.mark.parametrize(
    ("error_rate", "box_count", "expected_verdict"),
    [(0.6, 5, Verdict.MORE), (0.03, 5, Verdict.LESS), (0.2, 30, Verdict.LESS)],
)
def test_harder_tasks_are_more_informative_and_merely_crowded_ones_are_not(error_rate, box_count, expected_verdict):
    rng = np.random.default_rng(0)
    tasks = draw_tasks(rng, np.where(IS_RANDOM, 0.2, error_rate), np.where(IS_RANDOM, 5, box_count))
    comparison = compare_with_random(IS_RANDOM, *tasks)
    assert comparison.verdict == expected_verdict
    assert (comparison.ratio > 1) == (expected_verdict == Verdict.MORE)
    assert (comparison.ordered.task_count, comparison.random.task_count) == (540, 60)


@pytest.mark.parametrize("error_rates", [0.01, 0.3, np.geomspace(0.9, 0.02, 600)], ids=["rare", "common", "falling"])
def test_repeated_readings_seldom_find_a_difference_where_there_is_none(error_rates):
    rng = np.random.default_rng(0)
    false_count = 0
    for _ in range(60):
        error_counts, action_counts = draw_tasks(rng, error_rates)
        readings = [compare_with_random(IS_RANDOM[:n], error_counts[:n], action_counts[:n]) for n in range(10, 601, 20)]
        false_count += any(reading.verdict != Verdict.TOO_EARLY for reading in readings)
    assert false_count <= 0.05 * 60


@pytest.mark.filterwarnings("error")
def test_degenerate_histories_give_no_verdict():
    ones = np.ones(600, int)
    for is_random in (IS_RANDOM[:0], IS_RANDOM[:9], np.ones(5, bool)):
        assert compare_with_random(is_random, ones[: len(is_random)], ones[: len(is_random)]) is None
    assert compare_with_random(IS_RANDOM, 0 * ones, ones)[:2] == (Verdict.TOO_EARLY, None)
    assert compare_with_random(IS_RANDOM, 2 * ones, 7 * ones)[:2] == (Verdict.TOO_EARLY, pytest.approx(1))
