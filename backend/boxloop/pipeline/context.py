"""The state of one project that pipeline steps read."""

from dataclasses import dataclass

from boxloop.label_studio.label_config import LabelConfig
from boxloop.settings import Settings
from boxloop.storage.database import TaskDatabase
from boxloop.storage.model_versions import VersionStore
from boxloop.storage.project_directory import ProjectDirectory
from boxloop_model.utils.progress import ProgressCallback, ignore_progress


@dataclass(frozen=True)
class ProjectContext:
    directory: ProjectDirectory
    database: TaskDatabase
    config: LabelConfig
    settings: Settings
    """The server's settings, with the project's own applied."""
    report_progress: ProgressCallback = ignore_progress

    @property
    def versions(self) -> VersionStore:
        return self.directory.versions
