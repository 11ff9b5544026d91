"""Requests a label audit."""

from boxloop.label_studio.label_config import LabelConfig
from boxloop.pipeline.audit import count_auditable_images, describe_requirement
from boxloop.server.dashboard.projects import read_label_config
from boxloop.storage.database import TaskDatabase, open_database
from boxloop.storage.job_state import BackgroundJob, Trigger
from boxloop.storage.project_directory import ProjectDirectory
from boxloop_model.errors import BoxloopError


def describe_unmet_requirement(database: TaskDatabase, config: LabelConfig) -> str | None:
    """Return a message if the project has too few labeled images for an audit, else None."""
    image_count = count_auditable_images(database, config, include_unread=True)
    return describe_requirement(image_count)


def request_audit(project_directory: ProjectDirectory) -> None:
    """Trigger the audit job, and a cycle to start it. Raise BoxloopError if there are too few labeled images."""
    with open_database(project_directory.database_path) as database:
        requirement = describe_unmet_requirement(database, read_label_config(project_directory))
    if requirement:
        raise BoxloopError(requirement)
    project_directory.get_background_state(BackgroundJob.AUDIT).add_trigger(Trigger.TRAINING)
    project_directory.job_state.add_trigger(Trigger.EVENT)
