"""Reads the corrections of the tasks that came through the queue, with the way in which each was chosen."""

import sqlite3
from contextlib import closing
from pathlib import Path
from typing import NamedTuple

from boxloop.label_studio.corrections import CorrectionCounts
from boxloop.storage.database import BUSY_TIMEOUT_SECONDS

QUERY = f"""SELECT control, {", ".join(CorrectionCounts._fields)} FROM efforts CROSS JOIN tasks USING (id)
    WHERE state = 'labeled' AND row_id NOT NULL AND NOT is_conflict AND annotated_at >= ? ORDER BY annotated_at, id"""


class ServedTask(NamedTuple):
    is_random_sample: bool
    corrections: CorrectionCounts


def list_served_tasks(database_path: Path, since: float) -> list[ServedTask]:
    """Return the tasks that were annotated from the Unix time `since` on, oldest first.

    `open_database` must have migrated the file.
    """
    if not database_path.exists():
        return []
    with closing(sqlite3.connect(database_path, timeout=BUSY_TIMEOUT_SECONDS)) as connection:
        return [ServedTask(bool(row[0]), CorrectionCounts(*row[1:])) for row in connection.execute(QUERY, (since,))]
