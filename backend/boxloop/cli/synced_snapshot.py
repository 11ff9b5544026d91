"""Opens a project for a command that also works while Label Studio is down, or without its API token."""

from collections.abc import Iterator
from contextlib import ExitStack, contextmanager
from typing import NamedTuple

from boxloop.label_studio.client import LabelStudioError
from boxloop.pipeline.snapshot import Snapshot, open_snapshot
from boxloop.services.container import Services
from boxloop_model.utils.progress import ProgressCallback


class SyncedSnapshot(NamedTuple):
    snapshot: Snapshot
    messages: list[str]


@contextmanager
def open_synced_snapshot(
    services: Services, project_id: int, report_progress: ProgressCallback
) -> Iterator[SyncedSnapshot]:
    """Yield the project as it is now or, if Label Studio cannot be reached, as of its last cycle."""
    cause = None if services.settings.label_studio_api_key else "LABEL_STUDIO_API_KEY is not set."
    with ExitStack() as stack:
        if cause is None:
            try:
                snapshot = stack.enter_context(open_snapshot(services, project_id, report_progress, sync_first=True))
            except LabelStudioError as error:
                cause = str(error)
        if cause is not None:
            snapshot = stack.enter_context(open_snapshot(services, project_id, report_progress, sync_first=False))
        messages = [] if cause is None else [f"The annotations are those of the last cycle. {cause}"]
        yield SyncedSnapshot(snapshot, messages)
