"""The outcome of reading each task's images: their hashes and sizes, or an error with the time of its retry."""

import json
import math
import time
from collections.abc import Sequence
from typing import NamedTuple

from boxloop.storage.database.base import SqlStore
from boxloop.storage.database.tasks import ImageDescription, Task
from boxloop_model.errors import ImageError, ImageUnavailableError

PERMANENT_ERROR_RETRY_SECONDS = 600  # the file may be replaced
MIN_BACKOFF_SECONDS = 5  # after a transient error; it doubles with each failed attempt
MAX_BACKOFF_SECONDS = 300


class TaskError(NamedTuple):
    task_id: int
    message: str
    is_transient: bool
    is_labeled: bool


class ImageStatusStore(SqlStore):
    """A write for a Task whose sources have changed since it was read has no effect."""

    def set_descriptions(self, task: Task, descriptions: Sequence[ImageDescription]) -> None:
        statement = """UPDATE tasks SET pictures = ?, error = NULL, retry_at = NULL, transient_failures = 0
            WHERE id = ? AND sources = ?"""
        with self._connection:
            if self._select_column("SELECT id FROM tasks WHERE id = ? AND retry_at NOT NULL", task.id):
                self._increment_revision()  # the task rejoins the training set or the pool
            self._connection.execute(statement, (json.dumps(descriptions), task.id, json.dumps(task.sources)))

    def clear_descriptions(self, task_ids: Sequence[int]) -> None:
        with self._connection:
            self._connection.executemany("UPDATE tasks SET pictures = NULL WHERE id = ?", [(i,) for i in task_ids])

    def set_error(self, task: Task, error: ImageError) -> None:
        """Exclude the task until `release_due_retries` lets it back in."""
        failure_count = 0
        delay_seconds: float = PERMANENT_ERROR_RETRY_SECONDS
        if isinstance(error, ImageUnavailableError):
            failure_count = 1 + sum(self._select_column("SELECT transient_failures FROM tasks WHERE id = ?", task.id))
            backoff_seconds = min(MIN_BACKOFF_SECONDS * 2 ** (failure_count - 1), MAX_BACKOFF_SECONDS)
            delay_seconds = max(backoff_seconds, min(error.retry_after_seconds, PERMANENT_ERROR_RETRY_SECONDS))
        statement = """UPDATE tasks SET error = ?, retry_at = ?, transient_failures = ?, pictures = NULL
            WHERE id = ? AND sources = ?"""
        retry_at = time.time() + delay_seconds
        self._write(statement, str(error), retry_at, failure_count, task.id, json.dumps(task.sources))

    def release_due_retries(self, ignore_delay: bool) -> None:
        due_before = math.inf if ignore_delay else time.time()
        with self._connection:
            if self._connection.execute("UPDATE tasks SET retry_at = NULL WHERE retry_at < ?", (due_before,)).rowcount:
                self._increment_revision()

    def list_retry_ids(self) -> list[int]:
        """Return the tasks with a transient error whose backoff has passed."""
        query = """SELECT id FROM tasks WHERE error NOT NULL AND transient_failures AND retry_at IS NULL
            AND state != 'skipped' ORDER BY transient_failures, id"""
        return self._select_column(query)

    def list_errors(self) -> list[TaskError]:
        query = """SELECT id, error, transient_failures > 0, state = 'labeled' AND NOT is_conflict FROM tasks
            WHERE error NOT NULL AND state != 'skipped' ORDER BY id"""
        return [TaskError(*values) for values in self._connection.execute(query)]
