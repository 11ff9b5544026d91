"""The format of dismissals.json: the entries of the review queue that a user has dismissed."""

from collections.abc import Iterator
from contextlib import contextmanager
from pathlib import Path
from typing import Literal

from filelock import FileLock
from pydantic import BaseModel

from boxloop.storage.audit_report import AuditIssueKind
from boxloop.storage.json_record import JsonRecord

ReviewKind = Literal[AuditIssueKind, "conflict"]


class Dismissal(BaseModel, frozen=True):
    """It hides each entry with equal fields, also that of a later audit."""

    task_id: int
    kind: ReviewKind
    label: str | None
    """The suggested class, or None for a conflict."""
    fingerprint: str
    """Of the task's annotation when it was dismissed."""


class Dismissals(JsonRecord):
    entries: set[Dismissal] = set()


@contextmanager
def edit_dismissals(path: Path) -> Iterator[set[Dismissal]]:
    """Yield the stored dismissals under a lock, and store the set afterwards. A damaged file raises, and is kept."""
    with FileLock(path.with_suffix(".lock")):
        dismissals = Dismissals.read(path) or Dismissals()
        yield dismissals.entries
        dismissals.write(path)
