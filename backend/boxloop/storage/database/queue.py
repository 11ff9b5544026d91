"""The published order, and the pre-annotations of the tasks in it."""

import json
from collections.abc import Iterable
from typing import NamedTuple

from boxloop.label_studio.queue_scores import QueuePrediction
from boxloop.label_studio.results.regions import Result
from boxloop.storage.database.base import SqlStore


class QueuedTask(NamedTuple):
    id: int
    is_random_sample: bool
    version_number: int | None
    """The model whose boxes its queue prediction holds, or None if they are outdated."""
    generation: int


class QueuePosition(NamedTuple):
    generation: int
    rank: int


class ServedCounts(NamedTuple):
    """Of the tasks that came through the queue and were annotated or skipped."""

    task_count: int
    random_sample_count: int


class QueueStore(SqlStore):
    def list_head(self, limit: int) -> list[QueuedTask]:
        """Return the unlabeled tasks in the order in which Label Studio will serve them."""
        query = """SELECT id, control, row_version, generation FROM tasks
            WHERE state = 'open' AND generation NOT NULL ORDER BY generation DESC, rank LIMIT ?"""
        return [QueuedTask(*values) for values in self._connection.execute(query, (limit,))]

    def count_queued(self) -> int:
        return int(self._select_column("SELECT count(*) FROM tasks WHERE state = 'open' AND generation NOT NULL")[0])

    def count_served(self) -> ServedCounts:
        query = "SELECT count(*), total(control) FROM tasks WHERE state IN ('labeled', 'skipped') AND row_id NOT NULL"
        task_count, random_sample_count = self._connection.execute(query).fetchone()
        return ServedCounts(task_count, int(random_sample_count))

    def get_last_position(self) -> QueuePosition:
        """Return the newest generation and its last rank. Generation 0 means that nothing was published."""
        query = """SELECT generation, rank FROM tasks WHERE generation NOT NULL
            ORDER BY generation DESC, rank DESC LIMIT 1"""
        return QueuePosition(*(self._connection.execute(query).fetchone() or (0, 0)))

    def set_prediction(
        self, task_id: int, prediction: QueuePrediction, version_number: int, is_random_sample: bool
    ) -> None:
        statement = """UPDATE tasks SET row_id = ?, generation = ?, rank = ?, row_version = ?, control = ?, wanted = 0
            WHERE id = ?"""
        self._write(statement, *prediction, version_number, is_random_sample, task_id)

    def mark_pending(self, task_ids: Iterable[int]) -> None:
        """Record that Label Studio asked for these tasks' pre-annotations and got none in time."""
        with self._connection:
            self._connection.executemany("UPDATE tasks SET wanted = 1 WHERE id = ?", [(i,) for i in task_ids])
            self._increment_revision()

    def list_outdated_ids(self, min_version_number: int) -> list[int]:
        """Return the unlabeled tasks that are pending, or whose queue prediction is from an older version."""
        query = """SELECT id FROM tasks WHERE state = 'open' AND retry_at IS NULL
            AND (wanted OR row_id NOT NULL AND ifnull(row_version, -1) < ?)
            ORDER BY wanted DESC, generation DESC, rank"""
        return self._select_column(query, min_version_number)

    def get_preannotations(self, task_id: int, input_hash: str) -> list[Result] | None:
        texts = self._select_column("SELECT results FROM prelabels WHERE id = ? AND stamp = ?", task_id, input_hash)
        return json.loads(texts[0]) if texts else None

    def set_preannotations(self, task_id: int, input_hash: str, results: list[Result]) -> None:
        self._write("REPLACE INTO prelabels VALUES (?, ?, ?)", task_id, input_hash, json.dumps(results))
