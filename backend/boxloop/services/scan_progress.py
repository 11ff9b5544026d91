"""Whether a project is scanned, and how far the scan has come."""

from pydantic import BaseModel

from boxloop.settings import Settings
from boxloop.storage.database import TaskDatabase


class ScanProgress(BaseModel):
    """The field names are keys of `boxloop status --json`."""

    scanned: int
    unreadable: int
    """Tasks whose image could not be read. They are tried again."""
    total: int
    """The unlabeled tasks."""


def read_scan_progress(settings: Settings, database: TaskDatabase) -> ScanProgress | None:
    """Return None if the scan is off, or the strategy ranks every unlabeled task anyway."""
    unlabeled_count = database.tasks.count_by_state()["open"]
    if not settings.scan or unlabeled_count <= settings.shortlist:
        return None
    pending = database.scan.count_pending()
    scanned_count = max(0, unlabeled_count - pending.task_count)  # a sync may come between the two counts
    return ScanProgress(scanned=scanned_count, unreadable=pending.failed_count, total=unlabeled_count)
