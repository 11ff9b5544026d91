"""Tests whether the tasks that a strategy ordered were more informative per action than the random samples.

A task's information is log2(1 + the boxes that the model had wrong). The logarithm discounts further errors in one
image, which mostly repeat each other; without it, a strategy would gain by merely choosing crowded images.

The model improves while tasks are labeled, so each random sample is compared only with the ordered tasks just before
it. Users read the result again after every task, so the test is a confidence sequence, whose error rate holds over all
readings: the normal mixture boundary, with an estimated variance.
"""

import math
from enum import StrEnum
from typing import NamedTuple

import numpy as np

from boxloop_model.data.boxes import Array

ERROR_RATE = 0.05
"""The probability of ever stating a difference, in either direction, where there is none."""
MIN_BLOCK_COUNT = 10
MIXTURE_BLOCK_COUNT = 5
"""The boundary is narrowest at about eight times this number of blocks."""
MAX_ORDERED_PER_BLOCK = 20
"""Older tasks were labeled with too different a model."""


class Verdict(StrEnum):
    MORE = "more"
    LESS = "less"
    TOO_EARLY = "too_early"


class GroupSummary(NamedTuple):
    task_count: int
    errors_per_task: float
    actions_per_task: float


class OrderComparison(NamedTuple):
    verdict: Verdict
    """About the ordered tasks."""
    ratio: float | None
    """Their information per action over that of the random samples, or None if those had no information."""
    ordered: GroupSummary
    random: GroupSummary


def count_task_actions(correction_action_count: int, shown_box_count: int) -> int:
    """Return a task's actions: its corrections, one to check each pre-annotation, and one to submit."""
    return correction_action_count + shown_box_count + 1


def compare_with_random(is_random: Array, error_counts: Array, action_counts: Array) -> OrderComparison | None:
    """Return None until a random sample has followed an ordered task.

    The arrays have the shape (tasks,), in the order of annotation. `action_counts` are positive.
    """
    blocks = _assign_blocks(is_random)
    is_compared = blocks >= 0
    if not is_compared.any():
        return None
    blocks = blocks[is_compared]
    is_random = is_random[is_compared]
    error_counts = error_counts[is_compared]
    action_counts = action_counts[is_compared]
    information = np.log2(1 + error_counts)
    # The ordered tasks of a block together weigh as much as its random sample.
    weights = np.where(is_random, 1, 1 / (np.bincount(blocks)[blocks] - 1))

    def compute_rate(mask: Array) -> float:
        return float((weights * information)[mask].sum() / (weights * action_counts)[mask].sum())

    def summarize(mask: Array) -> GroupSummary:
        return GroupSummary(int(mask.sum()), float(error_counts[mask].mean()), float(action_counts[mask].mean()))

    residuals = information - compute_rate(np.ones_like(is_random)) * action_counts
    differences = np.bincount(blocks, np.where(is_random, -1, 1) * weights * residuals)
    random_rate = compute_rate(is_random)
    return OrderComparison(
        verdict=_decide(differences, _compute_permutation_variance(blocks, residuals)),
        ratio=compute_rate(~is_random) / random_rate if random_rate else None,
        ordered=summarize(~is_random),
        random=summarize(is_random),
    )


def _assign_blocks(is_random: Array) -> Array:
    """Return each task's block index, or −1. A block is a run of ordered tasks and the random sample that ends it."""
    ends = np.flatnonzero(is_random[1:] & ~is_random[:-1]) + 1
    if not len(ends):
        return np.full(len(is_random), -1)
    indices = np.arange(len(is_random))
    blocks = np.searchsorted(ends, indices).clip(max=len(ends) - 1)
    distances = ends[blocks] - indices
    is_member = (distances == 0) | (~is_random & (distances > 0) & (distances <= MAX_ORDERED_PER_BLOCK))
    return np.where(is_member, blocks, -1)


def _compute_permutation_variance(blocks: Array, residuals: Array) -> float:
    """Return the variance of the summed differences if any task of a block could have been its random sample."""
    sizes = np.bincount(blocks)
    deviations = residuals - (np.bincount(blocks, residuals) / sizes)[blocks]
    return float((np.bincount(blocks, deviations**2) * sizes / (sizes - 1) ** 2).sum())


def _decide(differences: Array, permutation_variance: float) -> Verdict:
    """`differences` has the shape (blocks,), and the mean 0 if both groups are equally informative per action."""
    block_count = len(differences)
    # The first holds where most tasks have no error, the second where the random samples vary more than the others.
    variance = max(permutation_variance, block_count * float(differences.var()))
    scale = 1 + block_count / MIXTURE_BLOCK_COUNT
    squared_boundary = scale / (scale - 1) * math.log(scale / ERROR_RATE**2)
    total = round(float(differences.sum()), 9)  # rounding errors must not count where all tasks are equal
    if block_count < MIN_BLOCK_COUNT or total**2 <= squared_boundary * variance:
        return Verdict.TOO_EARLY
    return Verdict.MORE if total > 0 else Verdict.LESS
