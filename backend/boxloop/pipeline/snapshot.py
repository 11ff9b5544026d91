"""A private copy of a project, for work outside its cycle: the challenger, audits and exports."""

from collections.abc import Iterator
from contextlib import contextmanager
from typing import NamedTuple

from boxloop.label_studio.label_config import parse_config
from boxloop.pipeline.context import ProjectContext
from boxloop.pipeline.sync import TaskSynchronizer
from boxloop.services.connection import DEFAULT_BACKEND_TITLE
from boxloop.services.container import Services
from boxloop.services.images import TaskImages
from boxloop.storage.database import open_database, open_empty_database
from boxloop.storage.database.checkpoints import BACKEND_TITLE
from boxloop_model.utils.progress import ProgressCallback


class Snapshot(NamedTuple):
    context: ProjectContext
    images: TaskImages


@contextmanager
def open_snapshot(
    services: Services, project_id: int, report_progress: ProgressCallback, sync_first: bool
) -> Iterator[Snapshot]:
    """Yield the project as of its last cycle or, with `sync_first`, as it is now. Then it need not be connected."""
    directory = services.data.get_project(project_id)
    project = services.client.get_project(project_id) if sync_first else None
    record = directory.read_record()
    source = project or record
    if source is None:
        raise services.data.create_unknown_project_error(project_id)
    is_stored = record is not None and record.created == source.created
    with open_database(directory.database_path, in_memory=True) if is_stored else open_empty_database() as database:
        settings = directory.read_settings().apply_to(services.settings)
        context = ProjectContext(directory, database, parse_config(source.label_config), settings, report_progress)
        if project:
            TaskSynchronizer(
                context, services.client, database.checkpoints.get(BACKEND_TITLE) or DEFAULT_BACKEND_TITLE
            ).sync(project)
        yield Snapshot(context, TaskImages(services.image_store, database))
