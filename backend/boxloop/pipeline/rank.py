"""Rank: orders the unlabeled tasks with the project's strategy.

Computing acquisition features for a whole pool takes far longer than a submission. So each cycle computes what it has
time for, and orders by the latest features of each task. Tasks that have none yet follow in random order.
"""

import math
import time
from collections.abc import Callable, Sequence
from contextlib import suppress
from itertools import batched, islice
from typing import NamedTuple, cast

from boxloop.pipeline.context import ProjectContext
from boxloop.pipeline.preemption import PreemptedError, TimeBudget
from boxloop.services.images import PREFETCH_TASK_COUNT, TaskImages
from boxloop.services.models import CurrentModel
from boxloop.services.preannotation import Preannotator
from boxloop.services.queue_listing import (
    RANDOM_SAMPLE_REASON,
    SEARCH_REASON_TEXT,
    SIMILARITY_MEASURE,
    compute_mean_confidence,
)
from boxloop.storage.database.checkpoints import ACQUISITION_HASH
from boxloop.storage.database.tasks import Task
from boxloop.storage.input_hashes import compute_acquisition_hash
from boxloop_model.data.dataset import LabeledImage
from boxloop_model.data.images import LazyImage
from boxloop_model.detectors import select_ranking_model
from boxloop_model.errors import ImageError
from boxloop_model.evaluation.splits import Salt, compute_shuffle_key
from boxloop_model.interfaces import DetectionModel
from boxloop_model.strategies import create_strategy
from boxloop_model.strategies.interface import AcquisitionFeatures, Reason
from boxloop_model.strategies.prediction_recorder import PredictionRecorder
from boxloop_model.strategies.ranking import Explanation, QueueEntry, Ranking, insert_random_samples
from boxloop_model.utils.progress import Stage

# For the stale and for the unscored tasks, even while new annotations wait. Else a busy team's order never improves.
MIN_SECONDS = 1.0
MIN_SCORED_TASK_COUNT = 50  # with fewer, an order is little better than a random one
EARLY_SECONDS = 12  # at most, for unscored tasks before each order, until MIN_SCORED_TASK_COUNT are scored
RESCORED_HEAD_LENGTH = 24  # a new model scores the head of the queue first
BATCH_SIZE = 10  # for strategies that select in batches
MAX_SEARCH_RESULTS = 20  # at the head of the queue
EXPLANATION_BATCH_SIZE = 250  # tasks per transaction
UNSCORED_REASON = Reason("In random order, until it has been ranked")


class TimeLimit(NamedTuple):
    """Between the two, a step ends as soon as other work waits."""

    min_seconds: float
    max_seconds: float


class PendingTasks(NamedTuple):
    stale_ids: list[int]
    """Scored by an older model."""
    unscored_ids: list[int]


class Ranker:
    def __init__(
        self,
        context: ProjectContext,
        images: TaskImages,
        time_budget: TimeBudget,
        current: CurrentModel,
        create_untrained_model: Callable[[], DetectionModel] | None = None,
    ) -> None:
        """Without a current model, `create_untrained_model` serves the strategies that can start with one."""
        self._context = context
        self._database = context.database
        self._images = images
        self._time_budget = time_budget
        self._version_number = current.version_number
        self._strategy = create_strategy(context.settings.strategy, context.settings)
        model = current.model
        if model is None and self._strategy.starts_untrained and create_untrained_model:
            model = create_untrained_model()
        self._model = select_ranking_model(model) if model else None
        if self._model and not (self._model.can_detect or self._strategy.starts_untrained):
            self._model = None
        self._acquisition_hash = compute_acquisition_hash(context.settings, self._model)
        self._candidate_count = 0
        self._pending_count = 0
        self._ranking: Ranking | None = None
        self._queued_ids: set[int] = set()

    def update_features(self, time_limit_seconds: float) -> bool:
        """Compute acquisition features for the candidate tasks that are stale or unscored.

        `time_limit_seconds` applies to each of the two kinds. Return True if no task is left.
        """
        self._database.checkpoints.update(ACQUISITION_HASH, self._acquisition_hash)
        if self._model is None:
            return True
        self._database.acquisition.clear_claims()
        pending = self._find_pending_tasks()
        limit = TimeLimit(MIN_SECONDS, time_limit_seconds)
        is_early = self._candidate_count - len(pending.unscored_ids) < MIN_SCORED_TASK_COUNT
        unscored_limit = TimeLimit(MIN_SECONDS, EARLY_SECONDS) if is_early else limit
        is_stale_done = self._score_tasks(pending.stale_ids, limit)
        is_unscored_done = self._score_tasks(pending.unscored_ids, unscored_limit)
        if not (is_stale_done and is_unscored_done):
            return False
        # What helper jobs have claimed but not delivered by now is done here after all.
        return all(self._score_tasks(task_ids, limit, use_claims=False) for task_ids in self._find_pending_tasks())

    def help_update_features(self) -> None:
        """Take a share of the work from another worker, while the cycle is in `update_features`."""
        if self._model and self._has_valid_features():
            pending = self._find_pending_tasks()
            self._score_tasks(pending.stale_ids + pending.unscored_ids, TimeLimit(MIN_SECONDS, math.inf))

    def create_queue(self, labeled_images: Sequence[LabeledImage]) -> list[QueueEntry]:
        """Return the head of the queue, and store the explanation of each task in it."""
        settings = self._context.settings
        acquisition = self._database.acquisition
        shuffled_ids = list(acquisition.get_candidates(settings.shortlist))  # uniform, unlike the candidate pool
        candidate_ids = acquisition.get_shortlist(settings.shortlist)
        # Random samples come from the front of `shuffled_ids`, so ties are broken by another permutation.
        task_ids = sorted(candidate_ids, key=lambda task_id: compute_shuffle_key(task_id, Salt.TIES))
        features = {i: acquisition.get_features(i) for i in task_ids} if self._has_valid_features() else {}
        labeled_features = self._compute_labeled_features(labeled_images)
        self._ranking = Ranking(self._strategy, task_ids, features, labeled_features, settings.queue_length, BATCH_SIZE)
        search_results = dict(islice(acquisition.get_similarities().items(), MAX_SEARCH_RESULTS))
        ordered_ids = list(dict.fromkeys([*search_results, *self._ranking.head_ids]))
        queue = insert_random_samples(ordered_ids, shuffled_ids, *self._database.queue.count_served())
        queue = queue[: settings.queue_length]

        def explain(entry: QueueEntry) -> Explanation:
            if entry.is_random_sample:
                return self._explain_task(entry.id)._replace(reason=RANDOM_SAMPLE_REASON)
            if (similarity := search_results.get(entry.id)) is not None:
                reason = Reason(SEARCH_REASON_TEXT, SIMILARITY_MEASURE, similarity)
                return Explanation(reason, SIMILARITY_MEASURE, similarity)
            return self._explain_task(entry.id)

        self._database.rankings.set_explanations({entry.id: explain(entry) for entry in queue})
        self._queued_ids = {entry.id for entry in queue}
        return queue

    def explain_remaining_tasks(self) -> bool:
        """Store the explanations of the tasks that `create_queue` left out. Return False if an event came first."""
        assert self._ranking is not None
        task_ids = [task_id for task_id in self._ranking.scored_ids if task_id not in self._queued_ids]
        for batch in batched(task_ids, EXPLANATION_BATCH_SIZE, strict=False):
            if self._time_budget.get_last_event_time() is not None:
                return False
            self._database.rankings.set_explanations({task_id: self._explain_task(task_id) for task_id in batch})
        return True

    def _explain_task(self, task_id: int) -> Explanation:
        assert self._ranking is not None
        labels = self._model.labels if self._model else []
        return self._ranking.explain(task_id, labels) or Explanation(UNSCORED_REASON)

    def _has_valid_features(self) -> bool:
        return self._database.checkpoints.get(ACQUISITION_HASH) == self._acquisition_hash

    def _find_pending_tasks(self) -> PendingTasks:
        versions_by_id = self._database.acquisition.get_shortlist(self._context.settings.shortlist)
        head_ids = {queued.id for queued in self._database.queue.list_head(RESCORED_HEAD_LENGTH)}
        stale_ids = [i for i, version in versions_by_id.items() if version not in (None, self._version_number)]
        stale_ids.sort(key=lambda task_id: (task_id not in head_ids, versions_by_id[task_id]))
        # From the back, because the front becomes the random samples, whose features change nothing.
        unscored_ids = [task_id for task_id, version in reversed(versions_by_id.items()) if version is None]
        self._candidate_count = len(versions_by_id)
        self._pending_count = len(stale_ids) + len(unscored_ids)
        return PendingTasks(stale_ids, unscored_ids)

    def _compute_labeled_features(self, labeled_images: Sequence[LabeledImage]) -> list[AcquisitionFeatures]:
        # If training has failed since the label config changed, the model's classes are not those of the images.
        if self._model is None or list(self._model.labels) != self._context.config.labels:
            return []
        try:
            return self._strategy.recall_all(self._model, labeled_images)
        except ImageError:  # the next cycle finds out which other images are gone, and leaves them out
            self._images.invalidate_uncached(self._database.tasks.list_labeled_ids())
            return []

    def _score_tasks(self, task_ids: list[int], limit: TimeLimit, use_claims: bool = True) -> bool:
        """Return False if the time ran out before the last task."""
        assert self._model is not None
        started = time.monotonic()
        batch_size = self._model.batch_size
        for batch_index, batch in enumerate(batched(task_ids, batch_size, strict=False)):
            elapsed_seconds = time.monotonic() - started
            may_yield = elapsed_seconds > limit.min_seconds
            if elapsed_seconds > limit.max_seconds or (may_yield and self._time_budget.should_yield(started)):
                return False
            if self._images.is_host_down:
                break
            done_count = self._candidate_count - self._pending_count
            self._context.report_progress(Stage.RANKING, done_count, self._candidate_count)
            self._pending_count -= len(batch)
            start = batch_index * batch_size
            self._images.prefetch(task_ids[start : start + batch_size + PREFETCH_TASK_COUNT])
            try:
                self._score_batch([i for i in batch if not use_claims or self._database.acquisition.claim_task(i)])
            except PreemptedError:
                return False
        return True

    def _score_batch(self, task_ids: Sequence[int]) -> None:
        assert self._model is not None
        tasks = {task.id: task for task in filter(None, map(self._database.tasks.find, task_ids))}
        images_by_task = {}
        for task in tasks.values():
            with suppress(ImageError):
                images_by_task[task.id] = self._images.get_images(task)
        if not images_by_task:
            return
        all_images = [image for images in images_by_task.values() for image in images]
        recorder = PredictionRecorder(self._model, all_images)
        try:
            features = iter(self._strategy.assess_batch(cast(DetectionModel, recorder), all_images))
        except ImageError:
            if len(images_by_task) > 1:  # one by one, so that only the unreadable task is left out
                for task_id in images_by_task:
                    self._score_batch([task_id])
            return
        for task_id, images in images_by_task.items():
            task_features = list(islice(features, len(images)))
            self._database.acquisition.set_features(
                task_id, self._version_number, task_features, self._acquisition_hash
            )
            self._database.rankings.set_confidence(task_id, self._compute_confidence(recorder, tasks[task_id], images))

    def _compute_confidence(self, recorder: PredictionRecorder, task: Task, images: list[LazyImage]) -> float | None:
        """Return the mean confidence of the task's pre-annotations, unless the strategy has not predicted them."""
        if not all(map(recorder.has_prediction, images)):
            return None
        model = cast(DetectionModel, recorder)
        preannotator = Preannotator(model, self._context.config, self._context.settings.threshold)
        return compute_mean_confidence(preannotator.create_regions(task.sources, images))
