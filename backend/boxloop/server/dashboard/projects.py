"""Project lookups that several parts of the API share."""

from boxloop.label_studio.client import Json
from boxloop.label_studio.label_config import LabelConfig, parse_config
from boxloop.pipeline.context import ProjectContext
from boxloop.settings import Settings
from boxloop.storage.database import TaskDatabase
from boxloop.storage.project_directory import ProjectDirectory
from boxloop_model.errors import BoxloopError


def read_label_config(project_directory: ProjectDirectory) -> LabelConfig:
    record = project_directory.read_record()
    if record is None:
        raise BoxloopError(f"No cycle has read project {project_directory.id} from Label Studio yet.")
    return parse_config(record.label_config)


def create_context(settings: Settings, project_directory: ProjectDirectory, database: TaskDatabase) -> ProjectContext:
    """`settings` are the server's."""
    project_settings = project_directory.read_settings().apply_to(settings)
    return ProjectContext(project_directory, database, read_label_config(project_directory), project_settings)


def create_task_link(settings: Settings, project_id: int, task_id: int) -> Json:
    return {"task_id": task_id, "url": settings.get_task_url(project_id, task_id)}
