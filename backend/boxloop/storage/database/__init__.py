"""A project's SQLite file: a replica of its tasks, and what the cycles have computed about each."""

import logging
import sqlite3
from collections.abc import Iterator
from contextlib import closing, contextmanager, suppress
from pathlib import Path

from boxloop.storage.database.acquisition import AcquisitionStore
from boxloop.storage.database.checkpoints import CheckpointStore
from boxloop.storage.database.image_status import ImageStatusStore
from boxloop.storage.database.queue import QueueStore
from boxloop.storage.database.rankings import RankingStore
from boxloop.storage.database.scan import ScanStore
from boxloop.storage.database.schema import migrate_schema
from boxloop.storage.database.tasks import TaskStore
from boxloop_model.errors import BoxloopError

BUSY_TIMEOUT_SECONDS = 30
DAMAGE_CODES = (sqlite3.SQLITE_CORRUPT, sqlite3.SQLITE_NOTADB)
log = logging.getLogger(__name__)


class DamagedDatabaseError(BoxloopError):
    """The file was found damaged during use, and has been set aside."""


class TaskDatabase:
    """One store per job, all on one connection."""

    def __init__(self, connection: sqlite3.Connection) -> None:
        self.tasks = TaskStore(connection)
        self.images = ImageStatusStore(connection)
        self.queue = QueueStore(connection)
        self.acquisition = AcquisitionStore(connection)
        self.rankings = RankingStore(connection)
        self.scan = ScanStore(connection)
        self.checkpoints = CheckpointStore(connection)


@contextmanager
def open_database(path: Path, in_memory: bool = False) -> Iterator[TaskDatabase]:
    """Open and migrate the database. A damaged file is set aside, and the next cycle rebuilds it.

    With `in_memory`, yield a copy, for work that must neither disturb the cycle nor be disturbed by it.
    """
    try:
        with set_aside_if_damaged(path):
            connection = _connect(path, in_memory)
    except DamagedDatabaseError:
        connection = _connect(path, in_memory)
    with set_aside_if_damaged(path), closing(connection):
        yield TaskDatabase(connection)


@contextmanager
def open_empty_database() -> Iterator[TaskDatabase]:
    """Yield a new database in memory."""
    with closing(_connect(None, in_memory=True)) as connection:
        yield TaskDatabase(connection)


def get_damaged_path(path: Path) -> Path:
    return path.with_name(f"{path.name}.damaged")


def _connect(path: Path | None, in_memory: bool) -> sqlite3.Connection:
    target = ":memory:" if in_memory or path is None else path
    # Threads that decode images record their errors through this connection.
    connection = sqlite3.connect(target, timeout=BUSY_TIMEOUT_SECONDS, check_same_thread=False, autocommit=True)
    try:
        if in_memory and path and path.exists():
            with closing(sqlite3.connect(path, timeout=BUSY_TIMEOUT_SECONDS)) as original:
                original.backup(connection)
        connection.execute("PRAGMA synchronous = NORMAL")
        migrate_schema(connection, str(path))
    except BaseException:
        connection.close()
        raise
    connection.autocommit = sqlite3.LEGACY_TRANSACTION_CONTROL
    return connection


@contextmanager
def set_aside_if_damaged(path: Path) -> Iterator[None]:
    inode = path.stat().st_ino if path.exists() else None
    try:
        yield
    except sqlite3.DatabaseError as error:
        primary_code = getattr(error, "sqlite_errorcode", 0) & 0xFF
        if primary_code not in DAMAGE_CODES:
            raise
        with suppress(FileNotFoundError):
            if path.stat().st_ino == inode:  # else another process has already replaced it
                path.replace(get_damaged_path(path))
                path.with_name(f"{path.name}-journal").unlink(missing_ok=True)
        message = f"{path} was damaged ({error}) and has been set aside. The next cycle rebuilds it."
        log.warning("%s", message)
        raise DamagedDatabaseError(message) from error
