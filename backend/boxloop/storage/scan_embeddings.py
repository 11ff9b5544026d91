"""A project's scan embeddings. They have a SQLite file of their own, because jobs copy the task database."""

import json
import secrets
import sqlite3
from collections.abc import Iterable, Iterator, Mapping
from contextlib import closing, contextmanager

import numpy as np

from boxloop.storage.database import BUSY_TIMEOUT_SECONDS, get_damaged_path, set_aside_if_damaged
from boxloop.storage.project_directory import ProjectDirectory
from boxloop_model.analysis.pool_scan.selection import EmbeddingBlock
from boxloop_model.data.boxes import Array

FILE_NAME = "scan.sqlite3"
FORMAT_VERSION = 1  # raise it if the same network gives other embeddings
SCHEMA = """
PRAGMA page_size = 16384;
PRAGMA synchronous = NORMAL;
CREATE TABLE IF NOT EXISTS embeddings (id INTEGER PRIMARY KEY, embedding BLOB NOT NULL);
CREATE TABLE IF NOT EXISTS origin (network TEXT NOT NULL, scan_id TEXT NOT NULL);
"""


class EmbeddingStore:
    def __init__(self, connection: sqlite3.Connection, network_name: str) -> None:
        self._connection = connection
        self._network = f"{FORMAT_VERSION} {network_name}"

    def find_scan_id(self) -> str | None:
        """Return the file's random id, or None if it is new or has another network's embeddings."""
        rows = self._connection.execute("SELECT scan_id FROM origin WHERE network = ?", (self._network,)).fetchall()
        return rows[0][0] if rows else None

    def reset(self) -> str:
        """Delete all embeddings, and return the file's new id."""
        scan_id = secrets.token_hex(8)
        with self._connection:
            self._connection.execute("DELETE FROM embeddings")
            self._connection.execute("DELETE FROM origin")
            self._connection.execute("INSERT INTO origin VALUES (?, ?)", (self._network, scan_id))
        return scan_id

    def write(self, embeddings_by_id: Mapping[int, Array]) -> None:
        """Store uint8 embeddings, unless another process has reset the file for another network."""
        statement = "REPLACE INTO embeddings SELECT ?, ? FROM origin WHERE network = ?"
        rows = [(task_id, embedding.tobytes(), self._network) for task_id, embedding in embeddings_by_id.items()]
        with self._connection:
            self._connection.executemany(statement, rows)

    def read(self, task_ids: Iterable[int]) -> EmbeddingBlock:
        """Return those of the tasks that have an embedding, in the order of `task_ids`."""
        query = """SELECT embeddings.id, embedding FROM json_each(?) AS requested
            CROSS JOIN embeddings ON embeddings.id = requested.value"""
        rows = self._connection.execute(query, (json.dumps(list(task_ids)),)).fetchall()
        (channel_count,) = self._connection.execute("SELECT length(embedding) FROM embeddings LIMIT 1").fetchone() or (
            0,
        )
        embeddings = np.frombuffer(b"".join(content for _, content in rows), np.uint8)
        ids = np.array([task_id for task_id, _ in rows], np.int64)
        return EmbeddingBlock(ids, embeddings.reshape(len(rows), channel_count))


@contextmanager
def open_embeddings(directory: ProjectDirectory, network_name: str) -> Iterator[EmbeddingStore]:
    """A damaged file raises DamagedDatabaseError and is removed, so that the scan starts again."""
    path = directory.path / FILE_NAME
    try:
        with set_aside_if_damaged(path), closing(sqlite3.connect(path, timeout=BUSY_TIMEOUT_SECONDS)) as connection:
            connection.executescript(SCHEMA)
            yield EmbeddingStore(connection, network_name)
    finally:
        get_damaged_path(path).unlink(missing_ok=True)
