"""The files of one project."""

import time
from pathlib import Path
from typing import Any

from filelock import FileLock
from pydantic import ValidationError

from boxloop.storage.job_state import BackgroundJob, JobStateStore, Trigger
from boxloop.storage.json_record import JsonRecord
from boxloop.storage.model_versions import VersionStore
from boxloop.storage.project_settings import ProjectSettings
from boxloop_model.detectors.settings import check_detector
from boxloop_model.errors import BoxloopError, format_validation_error
from boxloop_model.strategies import create_strategy


class ProjectRecord(JsonRecord):
    created: int
    """Unix time of the project's creation, which tells it from a project with the same id in another database."""
    title: str
    label_config: str
    connected: bool = False
    replaced_settings: dict[str, Any]
    """Label Studio's values from before boxloop changed them."""
    webhook_error: str | None = None
    """Why Label Studio refuses the webhook. While it is set, the scheduler polls at a short interval."""


class ProjectDirectory:
    def __init__(self, root: Path, project_id: int, installation_id: str) -> None:
        self.id = project_id
        self.path = root / "projects" / str(project_id)
        self.versions = VersionStore(self.path, installation_id)
        self.job_state = JobStateStore(root / "run" / str(project_id))
        self.database_path = self.path / "tasks.sqlite3"
        self.settings_path = self.path / "choices.json"
        self.class_history_path = self.path / "classes.json"
        self.audit_path = self.path / "audit.json"
        self.dismissals_path = self.path / "dismissals.json"
        self.estimate_path = self.path / "estimate.json"
        self.challenger_directory = self.path / "challenger"
        self.uploads_directory = self.path / "references"
        self._record_path = self.path / "project.json"

    def get_background_state(self, job: BackgroundJob) -> JobStateStore:
        return JobStateStore(self.job_state.directory / job)

    def get_estimate_state(self) -> JobStateStore:
        return JobStateStore(self.job_state.directory / "estimate")

    def read_record(self) -> ProjectRecord | None:
        return ProjectRecord.read(self._record_path)

    def write_record(self, record: ProjectRecord) -> None:
        if record != self.read_record():
            record.write(self._record_path)

    def read_settings(self) -> ProjectSettings:
        return ProjectSettings.read_if_valid(self.settings_path) or ProjectSettings()

    def validate_settings(self, **changes: Any) -> ProjectSettings:
        """Return the settings with `changes`, which are fields of ProjectSettings by their Python names."""
        if changes.get("strategy") is not None:
            create_strategy(changes["strategy"])
        if changes.get("detector") is not None:
            changes["detector"] = check_detector(changes["detector"])
        try:
            return ProjectSettings.model_validate(dict(self.read_settings()) | changes)
        except ValidationError as error:
            raise BoxloopError(f"This cannot be set ({format_validation_error(error)}).") from error

    def update_settings(self, **changes: Any) -> ProjectSettings:
        """Store the result of `validate_settings`, and trigger a cycle."""
        with FileLock(self.path / "choices.lock"):
            settings = self.validate_settings(**changes)
            settings.write(self.settings_path)
        self.job_state.add_trigger(Trigger.EVENT)
        return settings

    def pin_version(self, number: int | None) -> None:
        self.versions.pin(number)
        self.job_state.add_trigger(Trigger.EVENT)

    def unpin_version(self) -> None:
        self.versions.unpin()
        self.job_state.add_trigger(Trigger.EVENT)

    def archive(self) -> None:
        """Rename the directory, for when its id has come to name another project."""
        self.path.rename(self.path.with_name(f"{self.id}-replaced-{time.time_ns()}"))
