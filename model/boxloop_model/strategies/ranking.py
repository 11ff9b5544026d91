"""Builds the labeling queue from acquisition features, for live projects and for simulations."""

import math
from collections import deque
from collections.abc import Mapping, Sequence
from itertools import chain
from typing import NamedTuple

from boxloop_model.data.dataset import Label
from boxloop_model.evaluation.splits import RANDOM_SAMPLE_INTERVAL
from boxloop_model.strategies.interface import AcquisitionFeatures, Reason, ScoredOrder, Strategy


class QueueEntry(NamedTuple):
    id: int
    is_random_sample: bool


class Explanation(NamedTuple):
    reason: Reason
    measure: str | None = None
    """The name of `score`."""
    score: float | None = None
    """What the strategy orders by, or None if it gives no finite number."""


class Ranking:
    """The order of items. An item is a task, with features for each of its images, and ranks as its best image."""

    def __init__(
        self,
        strategy: Strategy,
        item_ids: Sequence[int],
        features_by_id: Mapping[int, Sequence[AcquisitionFeatures]],
        labeled_features: Sequence[AcquisitionFeatures],
        length: int,
        batch_size: int,
    ) -> None:
        """The order of `item_ids` breaks ties. Items without features rank last."""
        self._strategy = strategy
        self._labeled_features = labeled_features
        self._image_features = [features for item_id in item_ids for features in features_by_id.get(item_id, ())]
        item_id_by_image = [item_id for item_id in item_ids for _ in features_by_id.get(item_id, ())]
        self._image_indices_by_id: dict[int, list[int]] = {}
        for index, item_id in enumerate(item_id_by_image):
            self._image_indices_by_id.setdefault(item_id, []).append(index)
        self._order = strategy.order(self._image_features, labeled_features, batch_size) if item_id_by_image else ()
        ranked_ids: dict[int, None] = {}  # an ordered set
        for item_id in chain((item_id_by_image[index] for index in self._order), item_ids):
            ranked_ids[item_id] = None
            if len(ranked_ids) == length:
                break
        self.head_ids = list(ranked_ids)
        """The first `length` items."""

    @property
    def scored_ids(self) -> list[int]:
        """The items that have features."""
        return list(self._image_indices_by_id)

    def explain(self, item_id: int, labels: Sequence[Label]) -> Explanation | None:
        """Return the explanation of the item's image with the highest score, or None if it has no features."""
        explanations = [self._explain_image(index, labels) for index in self._image_indices_by_id.get(item_id, ())]
        return max(explanations, key=lambda each: -math.inf if each.score is None else each.score, default=None)

    def _explain_image(self, index: int, labels: Sequence[Label]) -> Explanation:
        text, measure, value = self._strategy.explain(self._image_features[index], self._labeled_features, labels)
        has_value = measure is not None and value is not None and math.isfinite(value)
        reason = Reason(text, measure, float(value or 0)) if has_value else Reason(text)
        if isinstance(self._order, ScoredOrder) and math.isfinite(self._order.scores[index]):
            return Explanation(reason, self._order.measure, float(self._order.scores[index]))
        return Explanation(reason, reason.measure, reason.value)


def rank_items(
    strategy: Strategy,
    item_ids: Sequence[int],
    features_by_id: Mapping[int, Sequence[AcquisitionFeatures]],
    labeled_features: Sequence[AcquisitionFeatures],
    length: int,
    batch_size: int,
) -> list[int]:
    """Return the first `length` of `item_ids` in the order of their Ranking."""
    return Ranking(strategy, item_ids, features_by_id, labeled_features, length, batch_size).head_ids


def insert_random_samples(
    ranked_ids: Sequence[int], shuffled_ids: Sequence[int], served_count: int, served_sample_count: int
) -> list[QueueEntry]:
    """Return `ranked_ids` as a queue, with random samples from the front of `shuffled_ids`, the whole pool.

    `served_count` tasks have been served so far, `served_sample_count` of them as random samples. A queue is replaced
    after one or two tasks, so a fixed tenth position would seldom be reached. Instead, a random sample is due whenever
    fewer than a tenth of the tasks before it were random samples, but not directly after another.
    """
    missing_sample_count = max(0, (served_count + len(ranked_ids)) // RANDOM_SAMPLE_INTERVAL - served_sample_count)
    sample_ids = shuffled_ids[: min(missing_sample_count, len(ranked_ids) // 2 + 1)]
    sample_id_set = set(sample_ids)
    pending_sample_ids = deque(sample_ids)
    pending_ranked_ids = deque(item_id for item_id in ranked_ids if item_id not in sample_id_set)

    queue: list[QueueEntry] = []
    sample_count = served_sample_count
    while pending_ranked_ids or pending_sample_ids:
        expected_sample_count = (served_count + len(queue) + 1) // RANDOM_SAMPLE_INTERVAL
        follows_sample = bool(queue) and queue[-1].is_random_sample
        is_sample_due = sample_count < expected_sample_count and not follows_sample
        if pending_sample_ids and (is_sample_due or not pending_ranked_ids):
            queue.append(QueueEntry(pending_sample_ids.popleft(), is_random_sample=True))
            sample_count += 1
        else:
            queue.append(QueueEntry(pending_ranked_ids.popleft(), is_random_sample=False))
    return queue
