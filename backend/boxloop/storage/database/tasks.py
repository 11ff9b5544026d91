"""The replica of Label Studio's tasks and annotations."""

import json
from collections.abc import Iterable
from dataclasses import dataclass
from enum import StrEnum
from typing import NamedTuple

from boxloop.label_studio.corrections import CorrectionCounts
from boxloop.label_studio.label_config import ImageSource
from boxloop.label_studio.queue_scores import QueuePrediction
from boxloop.label_studio.results.regions import Result
from boxloop.storage.database.base import SqlStore
from boxloop_model.data.boxes import Size
from boxloop_model.evaluation.splits import Salt, compute_shuffle_key

UPSERT_TASK = """
INSERT INTO tasks (id, lot, state, results, sources, annotated_at, is_conflict, row_id, generation, rank)
VALUES (?1, ?2, ?3, ?4, ?5, ?6, ?7, ?8, ?9, ?10)
ON CONFLICT DO UPDATE
SET (state, results, sources, annotated_at, is_conflict, row_id, generation, rank) = (?3, ?4, ?5, ?6, ?7, ?8, ?9, ?10)
WHERE (state, results, sources, annotated_at, is_conflict, row_id, generation, rank)
    IS NOT (?3, ?4, ?5, ?6, ?7, ?8, ?9, ?10)
"""


class TaskState(StrEnum):
    UNLABELED = "open"
    LABELED = "labeled"
    SKIPPED = "skipped"


class ImageDescription(NamedTuple):
    content_hash: str
    size: Size


class SyncedTask(NamedTuple):
    """A task as it was read from Label Studio."""

    id: int
    sources: list[ImageSource]
    results: list[Result] | None
    """The regions of the selected annotation, or None if there is no annotation."""
    is_skipped: bool
    queue_prediction: QueuePrediction | None
    corrections: CorrectionCounts | None = None
    annotated_at: float | None = None
    is_conflict: bool = False

    @property
    def state(self) -> TaskState:
        if self.results is not None:
            return TaskState.LABELED
        return TaskState.SKIPPED if self.is_skipped else TaskState.UNLABELED


@dataclass(frozen=True)
class Task:
    id: int
    sources: list[ImageSource]
    image_descriptions: list[ImageDescription] | None = None
    """One per source, once the images have been read."""
    results: list[Result] | None = None
    queue_prediction: QueuePrediction | None = None
    is_random_sample: bool = False
    annotated_at: float | None = None
    """Unix time of the annotation's last change, by Label Studio's clock."""


class TaskStore(SqlStore):
    def upsert(self, tasks: Iterable[SyncedTask]) -> None:
        with self._connection:
            for task in tasks:
                values = (
                    task.id,
                    compute_shuffle_key(task.id, Salt.POOL),
                    task.state,
                    None if task.results is None else json.dumps(task.results),
                    json.dumps(task.sources),
                    task.annotated_at,
                    task.is_conflict,
                    *(task.queue_prediction or (None, None, None)),
                )
                if self._connection.execute(UPSERT_TASK, values).rowcount:
                    self._increment_revision()
                if task.corrections:
                    statement = "REPLACE INTO efforts VALUES (?, ?, ?, ?, ?, ?, ?, ?, ?)"
                    self._connection.execute(statement, (task.id, *task.corrections))

    def delete(self, task_ids: Iterable[int]) -> None:
        with self._connection:
            self._connection.executemany("DELETE FROM tasks WHERE id = ?", [(task_id,) for task_id in task_ids])
            self._increment_revision()

    def find(self, task_id: int) -> Task | None:
        query = """SELECT sources, pictures, results, control, annotated_at, row_id, generation, rank
            FROM tasks WHERE id = ?"""
        if not (rows := self._connection.execute(query, (task_id,)).fetchall()):
            return None
        sources, images, results, is_random_sample, annotated_at, prediction_id, generation, rank = rows[0]
        return Task(
            id=task_id,
            sources=[ImageSource(*source) for source in json.loads(sources)],
            image_descriptions=images and [ImageDescription(key, tuple(size)) for key, size in json.loads(images)],
            results=results and json.loads(results),
            queue_prediction=None if prediction_id is None else QueuePrediction(prediction_id, generation, rank),
            is_random_sample=bool(is_random_sample),
            annotated_at=annotated_at,
        )

    def get(self, task_id: int) -> Task:
        """Return a task whose id was just listed. Only the cycle deletes tasks, so it can rely on that."""
        task = self.find(task_id)
        assert task is not None, f"task {task_id} was deleted during the cycle"
        return task

    def get_ids(self) -> set[int]:
        return set(self._select_column("SELECT id FROM tasks"))

    def count_by_state(self) -> dict[str, int]:
        counts = dict(self._connection.execute("SELECT state, count(*) FROM tasks GROUP BY state"))
        return {state.value: counts.get(state, 0) for state in TaskState}

    def count_all(self) -> int:
        return sum(self.count_by_state().values())

    def list_labeled_ids(self) -> list[int]:
        """Return the labeled tasks without a conflict, less those that wait for a retry of their image."""
        query = "SELECT id FROM tasks WHERE state = 'labeled' AND retry_at IS NULL AND NOT is_conflict ORDER BY id"
        return self._select_column(query)

    def list_conflict_ids(self) -> list[int]:
        return self._select_column("SELECT id FROM tasks WHERE is_conflict ORDER BY id")

    def list_corrections(self) -> list[CorrectionCounts]:
        query = "SELECT efforts.* FROM efforts CROSS JOIN tasks USING (id) WHERE state = 'labeled'"
        return [CorrectionCounts(*values) for _, *values in self._connection.execute(query)]
