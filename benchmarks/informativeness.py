"""Simulates how often the dashboard calls the ordered tasks more or less informative per action than random ones.

The tasks are drawn from distributions, without images or a model. The statement is read after every random sample.
"""

import argparse
from typing import NamedTuple

import numpy as np

from boxloop_model.analysis.informativeness import Verdict, compare_with_random, count_task_actions
from boxloop_model.evaluation.corrections import count_actions
from boxloop_model.evaluation.splits import RANDOM_SAMPLE_INTERVAL
from common import print_row

TASK_COUNTS = (300, 1000, 2000)
FALSE_POSITIVE_RATE = 0.3  # per task, at an error rate of 1


class TaskDistribution(NamedTuple):
    object_count: float = 5
    """The mean over the tasks that are not empty."""
    error_rate: float = 0.3
    empty_fraction: float = 0
    dispersion: float = 2
    """The shape of the gamma distribution of a task's expected object count. A lower one has a longer tail."""
    half_life: float = np.inf
    """The number of tasks after which the model makes half of its first errors."""


class Scenario(NamedTuple):
    random: TaskDistribution
    ordered_changes: dict


SCENARIOS = {
    "No difference": Scenario(TaskDistribution(), {}),
    "No difference, 90 % empty images": Scenario(TaskDistribution(empty_fraction=0.9), {}),
    "No difference, a few crowded images": Scenario(TaskDistribution(object_count=15, dispersion=0.5), {}),
    "No difference, a fast-learning model": Scenario(TaskDistribution(error_rate=0.9, half_life=50), {}),
    "Ordered: error rate 20 % instead of 10 %": Scenario(TaskDistribution(error_rate=0.1), {"error_rate": 0.2}),
    "Ordered: error rate 45 % instead of 30 %": Scenario(TaskDistribution(), {"error_rate": 0.45}),
    "Ordered: 30 % empty instead of 90 %": Scenario(TaskDistribution(empty_fraction=0.9), {"empty_fraction": 0.3}),
    "Ordered: error rate 15 % instead of 30 %": Scenario(TaskDistribution(), {"error_rate": 0.15}),
    "Ordered: twice the objects": Scenario(TaskDistribution(), {"object_count": 10}),
}


def draw_tasks(distribution, task_count, rng):
    """Return the error counts and the action counts, shape (2, tasks). Half of the objects in error are missed."""
    expected_counts = rng.gamma(
        distribution.dispersion, distribution.object_count / distribution.dispersion, task_count
    )
    object_counts = rng.poisson(expected_counts) * (rng.random(task_count) >= distribution.empty_fraction)
    mean_rates = distribution.error_rate / (1 + np.arange(task_count) / distribution.half_life)
    wrong_counts = rng.binomial(object_counts, rng.beta(4 * mean_rates, 4 * (1 - mean_rates)))
    drawn_counts = rng.binomial(wrong_counts, 0.5)
    deleted_counts = rng.poisson(FALSE_POSITIVE_RATE * mean_rates)
    correction_actions = count_actions(wrong_counts - drawn_counts, 0, deleted_counts, drawn_counts)
    shown_counts = object_counts - drawn_counts + deleted_counts
    return np.stack([wrong_counts + deleted_counts, count_task_actions(correction_actions, shown_counts)])


def simulate_project(scenario, task_count, rng):
    """Return the verdict after each random sample."""
    is_random = np.arange(1, task_count + 1) % RANDOM_SAMPLE_INTERVAL == 0
    ordered_tasks = draw_tasks(scenario.random._replace(**scenario.ordered_changes), task_count, rng)
    tasks = np.where(is_random, draw_tasks(scenario.random, task_count, rng), ordered_tasks)
    return [compare_with_random(is_random[:end], *tasks[:, :end]).verdict for end in np.flatnonzero(is_random) + 1]


def main():
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--runs", type=int, default=200)
    options = parser.parse_args()
    rng = np.random.default_rng(0)
    print_row("Scenario", *(f"Ever more / less, by {count} tasks" for count in TASK_COUNTS))
    for name, scenario in SCENARIOS.items():
        verdicts = np.array([simulate_project(scenario, max(TASK_COUNTS), rng) for _ in range(options.runs)])
        cells = []
        for task_count in TASK_COUNTS:
            readings = verdicts[:, : task_count // RANDOM_SAMPLE_INTERVAL]
            rates = [(readings == verdict).any(axis=1).mean() for verdict in (Verdict.MORE, Verdict.LESS)]
            cells.append(" / ".join(f"{100 * rate:.1f}" for rate in rates) + " %")
        print_row(name, *cells)


if __name__ == "__main__":
    main()
