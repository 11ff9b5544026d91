"""Publish: writes the order into Label Studio as queue predictions with boxes, the first task first."""

import time
from collections.abc import Callable, Sequence
from typing import NamedTuple

from boxloop.label_studio.client import LabelStudioClient
from boxloop.label_studio.queue_scores import MAX_RANK, QueuePrediction, compute_queue_score, write_queue_prediction
from boxloop.pipeline.context import ProjectContext
from boxloop.pipeline.preemption import TimeBudget
from boxloop.services.images import TaskImages
from boxloop.services.models import CurrentModel
from boxloop.services.preannotation import Preannotator
from boxloop.storage.database.checkpoints import PREANNOTATION_HASH, REFRESH_TARGET, SERVED_COUNT, RefreshTarget
from boxloop.storage.database.queue import QueuePosition
from boxloop.storage.database.tasks import Task
from boxloop.storage.input_hashes import compute_display_hash, compute_preannotation_hash
from boxloop.storage.model_versions import NO_MODEL
from boxloop_model.errors import ImageError
from boxloop_model.strategies.ranking import QueueEntry
from boxloop_model.utils.hashing import compute_hash
from boxloop_model.utils.progress import Stage

MIN_WRITE_COUNT = 12  # written even while new annotations wait
WRITES_PER_SUBMISSION = 2  # and this many more for each task that was served since the last publication
# Images that are not yet encoded take seconds each. After this time and count, new annotations go first.
MAX_HEAD_SECONDS = 4
MIN_SLOW_WRITE_COUNT = 2
LAST_POSITION = QueuePosition(generation=1, rank=MAX_RANK)


class PublishResult(NamedTuple):
    is_complete: bool
    """False if it stopped early, so that another cycle must go on."""


class _StartingPoint(NamedTuple):
    position: QueuePosition
    """Where the next write goes."""
    kept_count: int
    """How many entries of the new queue are already published."""


class Publisher:
    def __init__(
        self,
        context: ProjectContext,
        images: TaskImages,
        time_budget: TimeBudget,
        current: CurrentModel,
        client: LabelStudioClient,
        backend_title: str,
        sync: Callable[[], object],
    ) -> None:
        """`sync` reads the latest changes. It is called after each event, so that no annotated task is written."""
        self._context = context
        self._database = context.database
        self._images = images
        self._time_budget = time_budget
        self._version_number = current.version_number
        self._preannotator = current.model and Preannotator(current.model, context.config, context.settings.threshold)
        self._display_hash = compute_display_hash(context.config, context.settings.threshold)
        self._client = client
        self._backend_title = backend_title
        self._sync = sync
        self._synced_event_time: float | None = None

    def publish(self, queue: Sequence[QueueEntry], is_final: bool) -> PublishResult:
        """Write the queue. Unless `is_final`, a better order is about to follow, so only the head is written."""
        self._invalidate_outdated_predictions()
        (generation, rank), kept_count = self._find_starting_point(queue)
        served_count = self._database.queue.count_served().task_count
        newly_served_count = max(0, served_count - (self._database.checkpoints.get(SERVED_COUNT) or 0))
        self._database.checkpoints.update(SERVED_COUNT, served_count)
        head_length = MIN_WRITE_COUNT + WRITES_PER_SUBMISSION * newly_served_count
        started = time.monotonic()
        for index, entry in enumerate(queue[kept_count:], kept_count):
            may_stop = index >= head_length or self._time_budget.is_slice_over(started)  # tiled images are slow
            if may_stop and (not is_final or self._time_budget.should_yield(started)):
                return PublishResult(is_complete=False)
            is_slow = index >= kept_count + MIN_SLOW_WRITE_COUNT and time.monotonic() - started > MAX_HEAD_SECONDS
            if is_slow and self._time_budget.should_yield(started):
                return PublishResult(is_complete=False)
            self._context.report_progress(Stage.PUBLISHING, index, len(queue))
            if task := self._find_unlabeled_task(entry.id):
                self._write_prediction(task, QueuePosition(generation, rank), entry.is_random_sample)
                rank += 1
        return PublishResult(is_complete=True)

    def refresh(self, labeled_task_count: int) -> PublishResult:
        """Renew the boxes of the queue predictions behind the head, which a task opened from the table starts from.

        For a new model that is done each time the labeled tasks have doubled, so its cost per annotation stays small.
        """
        self._invalidate_outdated_predictions()
        target = self._database.checkpoints.get(REFRESH_TARGET) or RefreshTarget(NO_MODEL, 0)
        is_count_similar = target.labeled_task_count // 2 < labeled_task_count < 2 * target.labeled_task_count
        if target.version_number != self._version_number and not is_count_similar:
            target = RefreshTarget(self._version_number, labeled_task_count)
            self._database.checkpoints.update(REFRESH_TARGET, target)
        task_ids = self._database.queue.list_outdated_ids(min(target.version_number, self._version_number))
        started = time.monotonic()
        for index, task_id in enumerate(task_ids):
            if self._time_budget.should_yield(started):
                return PublishResult(is_complete=False)
            self._context.report_progress(Stage.REFRESHING, index, len(task_ids))
            if task := self._find_unlabeled_task(task_id):
                previous = task.queue_prediction
                position = QueuePosition(previous.generation, previous.rank) if previous else LAST_POSITION
                self._write_prediction(task, position, task.is_random_sample)
        return PublishResult(is_complete=True)

    def _invalidate_outdated_predictions(self) -> None:
        has_model = self._preannotator is not None
        input_hash = compute_hash(self._display_hash, has_model, self._context.versions.get_rollback_state())
        self._database.checkpoints.update(PREANNOTATION_HASH, input_hash)

    def _find_starting_point(self, queue: Sequence[QueueEntry]) -> _StartingPoint:
        """Continue the newest generation if `queue` begins with what is left of it. Otherwise start a new one."""
        generation, last_rank = self._database.queue.get_last_position()
        published = [task for task in self._database.queue.list_head(len(queue)) if task.generation == generation]
        is_prefix = all(
            (task.id, task.is_random_sample, task.version_number) == (*entry, self._version_number)
            for task, entry in zip(published, queue, strict=False)
        )
        if generation and is_prefix and last_rank + len(queue) < MAX_RANK:
            return _StartingPoint(QueuePosition(generation, last_rank + 1), len(published))
        return _StartingPoint(QueuePosition(generation + 1, 0), 0)

    def _find_unlabeled_task(self, task_id: int) -> Task | None:
        """An annotated task's queue prediction records what its annotator started from, so it must not change."""
        event_time = self._time_budget.get_last_event_time()
        if event_time != self._synced_event_time:
            self._synced_event_time = event_time
            self._sync()
        task = self._database.tasks.find(task_id)
        return task if task and task.results is None else None

    def _write_prediction(self, task: Task, position: QueuePosition, is_random_sample: bool) -> None:
        results = []
        if self._preannotator:
            try:
                results = self._preannotator.create_regions(task.sources, self._images.get_images(task))
            except ImageError:
                return
            input_hash = compute_preannotation_hash(self._version_number, self._display_hash, task.sources)
            self._database.queue.set_preannotations(task.id, input_hash, results)
        previous_id = task.queue_prediction.id if task.queue_prediction else None
        score = compute_queue_score(position.generation, position.rank)
        prediction_id = write_queue_prediction(self._client, task.id, previous_id, self._backend_title, score, results)
        if prediction_id:
            prediction = QueuePrediction(prediction_id, position.generation, position.rank)
            self._database.queue.set_prediction(task.id, prediction, self._version_number, is_random_sample)
