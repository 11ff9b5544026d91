"""Which tasks the scan has seen. Workers claim the others in chunks, for a limited time."""

import json
import time
from collections.abc import Iterable, Sequence
from typing import NamedTuple

from boxloop.storage.database.base import SqlStore
from boxloop.storage.database.checkpoints import SCAN_ID
from boxloop.storage.database.tasks import Task

CLAIM_SECONDS = 600  # then the tasks of a killed worker are free again
PENDING = "scan_due_at NOT NULL AND state != 'skipped'"  # the condition of the index by_scan


class PendingCounts(NamedTuple):
    """Of the unlabeled tasks that have no embedding."""

    task_count: int
    failed_count: int


class ScanStore(SqlStore):
    def has_due_tasks(self) -> bool:
        return bool(
            self._select_column(f"SELECT 1 FROM tasks WHERE {PENDING} AND scan_due_at < ? LIMIT 1", time.time())
        )

    def count_pending(self) -> PendingCounts:
        query = (
            f"SELECT count(*), total(has_scan_failed) FROM tasks INDEXED BY by_scan WHERE {PENDING} AND state = 'open'"
        )
        task_count, failed_count = self._connection.execute(query).fetchone()
        return PendingCounts(task_count, int(failed_count))

    def claim_tasks(self, count: int) -> list[int]:
        """Reserve up to `count` due tasks for this worker. They are a random sample, as is a partial scan."""
        statement = f"""UPDATE tasks SET scan_due_at = ?1 + {CLAIM_SECONDS} WHERE id IN (
            SELECT id FROM tasks WHERE {PENDING} AND scan_due_at < ?1 ORDER BY scan_due_at, lot LIMIT ?2
        ) RETURNING id"""
        with self._connection:
            return sorted(self._select_column(statement, time.time(), count))

    def release_tasks(self, task_ids: Iterable[int]) -> None:
        statement = "UPDATE tasks SET scan_due_at = 0 WHERE id = ? AND scan_due_at NOT NULL"
        with self._connection:
            self._connection.executemany(statement, [(task_id,) for task_id in task_ids])

    def mark_scanned(self, tasks: Sequence[Task], scan_id: str) -> None:
        """It has no effect on a task whose sources have changed, or once the embeddings are in another file."""
        statement = """UPDATE tasks SET scan_due_at = NULL, has_scan_failed = 0
            WHERE id = ? AND sources = ? AND (SELECT value FROM facts WHERE name = ?) = ?"""
        rows = [(task.id, json.dumps(task.sources), SCAN_ID.stored_name, SCAN_ID.encode(scan_id)) for task in tasks]
        with self._connection:
            self._connection.executemany(statement, rows)

    def mark_failed(self, task: Task, retry_seconds: float) -> None:
        statement = "UPDATE tasks SET scan_due_at = ?, has_scan_failed = 1 WHERE id = ? AND sources = ?"
        self._write(statement, time.time() + retry_seconds, task.id, json.dumps(task.sources))

    def list_scanned_ids(self, after_id: int, limit: int) -> list[int]:
        """Return the next scanned unlabeled tasks by id, without those that wait for a retry of their image."""
        query = """SELECT id FROM tasks NOT INDEXED
            WHERE id > ? AND state = 'open' AND scan_due_at IS NULL AND retry_at IS NULL ORDER BY id LIMIT ?"""
        return self._select_column(query, after_id, limit)
