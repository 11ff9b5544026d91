"""The typed state that one cycle leaves for the next.

A checkpoint that describes stored rows names the statements that discard them. They run in the transaction that
changes it, so that a kill can never leave old rows marked as valid.
"""

from collections.abc import Sequence
from contextlib import suppress
from dataclasses import dataclass
from typing import NamedTuple

from pydantic import BaseModel, TypeAdapter, ValidationError

from boxloop.storage.database.base import SqlStore


@dataclass(frozen=True)
class Checkpoint[Value]:
    stored_name: str
    adapter: TypeAdapter[Value]
    invalidations: Sequence[str] = ()
    """SQL statements that discard the rows computed for the previous value."""

    def encode(self, value: Value) -> str:
        return self.adapter.dump_json(value).decode()


class SyncCursor(BaseModel):
    reader_hash: str
    """Hash of the data keys and the backend's title. If it changes, every task is read again."""
    config_hash: str
    prediction_count: int
    read_at: str
    """When the sync began, by Label Studio's clock."""
    changed_since: str
    """`read_at` less the overlap."""
    late_read_after_id: int | None
    """Tasks above this id were read after the overlap had passed, so they need none."""


class RescanCursor(NamedTuple):
    after_id: int
    due_at: float
    """Unix time."""


class UpToDateState(NamedTuple):
    input_hash: str
    version_number: int


class OrderInputs(NamedTuple):
    version_number: int
    query_hash: str | None


class RefreshTarget(NamedTuple):
    version_number: int
    labeled_task_count: int


class ChallengerInputs(NamedTuple):
    config_hash: str
    fingerprints: list[str]


class SelectionState(NamedTuple):
    """The inputs of the last round in which the scan selected candidates."""

    settings_hash: str
    query_hash: str | None
    scanned_count: int
    labeled_count: int
    remaining_round_count: int


REVISION = Checkpoint("revision", TypeAdapter(int))
"""Incremented by every write that changes an input of the cycle."""
SYNC_CURSOR = Checkpoint("sync", TypeAdapter(SyncCursor))
RESCAN_CURSOR = Checkpoint("rescan", TypeAdapter(RescanCursor))
BACKEND_TITLE = Checkpoint("title", TypeAdapter(str))
IS_PAUSED = Checkpoint("paused", TypeAdapter(bool))
UP_TO_DATE = Checkpoint("settled", TypeAdapter(UpToDateState))
"""The inputs for which no work is left."""
CHALLENGER_INPUTS = Checkpoint("challenged", TypeAdapter(ChallengerInputs))
"""What the last challenger was requested for."""
ACQUISITION_HASH = Checkpoint(
    "assessing",
    TypeAdapter(str),
    [
        "DELETE FROM assessments",
        "DELETE FROM rankings",
        "UPDATE tasks SET assessed_version = NULL WHERE assessed_version NOT NULL",
    ],
)
QUERY_HASH = Checkpoint("searching", TypeAdapter(str), ["DELETE FROM likeness"])
SCAN_ID = Checkpoint(
    "scan",
    TypeAdapter(str),
    ["UPDATE tasks SET scan_due_at = 0, has_scan_failed = 0 WHERE scan_due_at IS NOT 0"],
)
"""The id of the file that holds the embeddings of the scanned tasks."""
SELECTION_STATE = Checkpoint("selection", TypeAdapter(SelectionState))
ANNOTATED_COUNT = Checkpoint("annotated", TypeAdapter(int))
"""The labeled and skipped tasks at the last sync. A change means that annotators are working."""
MALFORMED_REGION_COUNTS = Checkpoint("malformed regions", TypeAdapter(dict[int, int]))
"""By task id, as of the last data set that a cycle has read."""
ORDER_INPUTS = Checkpoint("ordered for", TypeAdapter(OrderInputs))
PREANNOTATION_HASH = Checkpoint(
    "showing", TypeAdapter(str), ["UPDATE tasks SET row_version = NULL WHERE row_version NOT NULL"]
)
"""Hash of what the boxes of all queue predictions depend on, besides the model version."""
SERVED_COUNT = Checkpoint("served", TypeAdapter(int))
"""How many tasks had come through the queue at the last publication."""
REFRESH_TARGET = Checkpoint("refreshed", TypeAdapter(RefreshTarget))
"""The oldest version whose boxes may stay in queue predictions."""


class CheckpointStore(SqlStore):
    def get[Value](self, checkpoint: Checkpoint[Value]) -> Value | None:
        """Return the value, or None if there is none or it cannot be parsed."""
        for text in self._select_column("SELECT value FROM facts WHERE name = ?", checkpoint.stored_name):
            with suppress(ValidationError):
                return checkpoint.adapter.validate_json(text)
        return None

    def update[Value](self, checkpoint: Checkpoint[Value], value: Value) -> bool:
        """Store `value` and discard what depended on the previous one. Return True if the value has changed."""
        if self.get(checkpoint) == value:
            return False
        self._replace(checkpoint, checkpoint.encode(value))
        return True

    def clear[Value](self, checkpoint: Checkpoint[Value]) -> None:
        self._replace(checkpoint, "null")

    def _replace[Value](self, checkpoint: Checkpoint[Value], text: str) -> None:
        with self._connection:
            self._connection.execute("REPLACE INTO facts VALUES (?, ?)", (checkpoint.stored_name, text))
            for statement in checkpoint.invalidations:
                self._connection.execute(statement)
