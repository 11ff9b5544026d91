"""The status report. It is read from the data directory alone, so it needs no running server or Label Studio.

The field names are the keys of `boxloop status --json`.
"""

import os
import sqlite3
from datetime import UTC, datetime
from functools import partial

from pydantic import BaseModel

from boxloop.services.scan_progress import ScanProgress, read_scan_progress
from boxloop.settings import Settings
from boxloop.storage.compact_store import CompactStore, CompactSummary
from boxloop.storage.data_directory import DataDirectory
from boxloop.storage.database import get_damaged_path, open_database
from boxloop.storage.initial_model import InitialModelStore
from boxloop.storage.job_state import BackgroundJob, JobState
from boxloop.storage.pinned_test_set import PinnedTestSetStore
from boxloop.storage.project_directory import ProjectDirectory
from boxloop.storage.project_settings import ProjectSettings
from boxloop.storage.scan_state import get_scan_state
from boxloop.storage.version_records import Score
from boxloop_model.errors import BoxloopError
from boxloop_model.utils.progress import Stage

NEXT_TASK_COUNT = 20


class NextTask(BaseModel):
    task_id: int
    control: bool
    """True for a randomly sampled task."""


class TaskImageError(BaseModel):
    task_id: int
    error: str


class BackgroundJobStatus(BaseModel):
    stage: str
    done: int
    total: int
    error: str | None


class ProjectStatus(BaseModel):
    project_id: int
    title: str = ""
    connected: bool = False
    polling: bool = False
    """True if Label Studio refuses the webhook, so that changes are found by polling."""
    model_version: str | None = None
    trained_at: datetime | None = None
    training_seconds: float | None = None
    labels_used: int = 0
    """The number of labeled tasks that the current version was built on."""
    boxes_used: int = 0
    dropped_boxes: int = 0
    tasks: dict[str, int] = {}
    """The task count per state."""
    ranked: int = 0
    scan: ScanProgress | None = None
    """How much of a pool that exceeds the candidate pool has been seen."""
    stage: str
    done: int
    total: int
    note: str | None
    last_error: str | None
    last_error_at: datetime | None
    failing: bool
    next_tasks: list[NextTask] = []
    image_errors: list[TaskImageError] = []
    unavailable_images: list[TaskImageError] = []
    """Tasks whose image host has a transient error. They are retried with backoff."""
    conflict_task_ids: list[int] = []
    """Labeled tasks that are not trained on, because their annotators disagree."""
    unreadable_labeled_tasks: int = 0
    """Labeled tasks that are not trained on, because their image is bad or unavailable."""
    warnings: list[str] = []
    """Problems that do not fail a cycle, such as a stored setting that cannot be used."""
    strategy: str
    detector: str
    threshold: float | None
    paused: bool
    initial_model: str | None = None
    """The name of the model that `boxloop set --init` was given."""
    test_set_size: int = 0
    """The pinned tasks and images."""
    held: bool
    """True if a rollback has pinned the current version."""
    model_detector: str | None = None
    held_out: int = 0
    """The size of the validation set, in tasks."""
    score: Score | None = None
    refusal: str | None = None
    """Why the newest version was not promoted."""
    compact: CompactSummary | None = None
    """The stored compact model, beside its teacher."""
    side_jobs: dict[BackgroundJob, BackgroundJobStatus] = {}
    queued: int = 0
    cycles: int
    failures: int
    busy_seconds: float

    @property
    def bad_images(self) -> int:
        return len(self.image_errors)


class Status(BaseModel):
    server_url: str | None
    server_problem: str | None
    projects: list[ProjectStatus]


def read_status(data: DataDirectory, project_id: int | None) -> Status:
    """Return the status of one project, or with None, of every project that is connected or has tasks."""
    project_ids = data.list_project_ids()
    if project_id is not None and project_id not in project_ids:
        raise data.create_unknown_project_error(project_id)
    if project_id is None:
        projects = [_read_project_status(data, data.get_project(each_id)) for each_id in project_ids]
        projects = [project for project in projects if project.tasks or project.connected or project.failing]
    else:
        projects = [_read_project_status(data, data.get_project(project_id))]
    server = data.get_running_server()
    return Status(
        server_url=server.url if server else None,
        server_problem=data.get_disk_error() or (server.error if server else None),
        projects=projects,
    )


def _read_project_status(data: DataDirectory, project_directory: ProjectDirectory) -> ProjectStatus:
    """An unreadable file marks this project as failing. It raises no error, so other projects are unaffected."""
    status = ProjectStatus(
        project_id=project_directory.id,
        stage="unknown",
        **JobState().model_dump(exclude={"stage"}),
        **data.settings.model_dump(include={"strategy", "detector", "threshold"}),
        paused=False,
        held=False,
    )
    add_task_fields = partial(_add_task_fields, settings=data.settings)
    for add_fields in (_add_job_fields, _add_settings_fields, _add_version_fields, add_task_fields):
        try:
            add_fields(status, project_directory)
        except (BoxloopError, OSError, sqlite3.Error) as error:
            status.failing = True
            status.last_error = f"The files in {project_directory.path} cannot be read: {error}"
            status.last_error_at = datetime.now(UTC)
    status.warnings += data.settings.model_copy(update={"detector": status.detector}).describe_unused_settings()
    return status


def _add_job_fields(status: ProjectStatus, project_directory: ProjectDirectory) -> None:
    status.stage = project_directory.job_state.get_progress().format_stage()
    state = project_directory.job_state.read_state()
    status.done = state.done
    status.total = state.total
    status.note = state.status_message
    status.cycles = state.run_count
    status.failures = state.failure_count
    status.busy_seconds = state.busy_seconds
    status.failing = state.failing
    status.last_error = state.last_error
    status.last_error_at = state.last_error_at
    if kill_message := project_directory.job_state.describe_kill("cycle"):
        status.warnings.append(kill_message)
    for job in BackgroundJob:
        if job_status := _read_background_job_status(project_directory, job):
            status.side_jobs[job] = job_status


def _read_background_job_status(project_directory: ProjectDirectory, job: BackgroundJob) -> BackgroundJobStatus | None:
    """Return None if the job is idle and its last run succeeded."""
    store = project_directory.get_background_state(job)
    stage = store.get_progress().format_stage()
    state = store.read_state()
    if stage == Stage.IDLE and not state.failing:
        return None
    error = state.last_error if stage == Stage.IDLE else store.describe_kill(f"{job} job")
    return BackgroundJobStatus(stage=stage, done=state.done, total=state.total, error=error)


def _add_settings_fields(status: ProjectStatus, project_directory: ProjectDirectory) -> None:
    try:
        settings = ProjectSettings.read(project_directory.settings_path) or ProjectSettings()
    except BoxloopError as error:
        settings = ProjectSettings()
        status.warnings.append(f"{error} The server's settings apply until the project's are set again.")
    overrides = settings.model_dump(include={"strategy", "detector", "threshold", "paused"}, exclude_none=True)
    for name, value in overrides.items():
        setattr(status, name, value)
    if pointer := InitialModelStore(project_directory).read_pointer():
        status.initial_model = pointer.name
    test_set = PinnedTestSetStore(project_directory).read()
    status.test_set_size = len(test_set.task_ids) + test_set.image_count
    if record := project_directory.read_record():
        status.title = record.title
        status.connected = record.connected
        status.polling = record.connected and bool(record.webhook_error)


def _add_version_fields(status: ProjectStatus, project_directory: ProjectDirectory) -> None:
    versions = project_directory.versions
    status.held = bool(versions.get_pinned_number())
    for number in versions.list_damaged_numbers():
        path = versions.get_directory(number) / "version.json"
        status.warnings.append(f"Version {number} is skipped: {path} is damaged or from a newer boxloop.")
    newest = versions.get(max(versions.list_numbers(), default=0))
    is_rejected = newest and newest.rejection_reason and not newest.is_outperformed
    if newest and is_rejected and newest.number != versions.get_current_number():
        status.refusal = f"Version {newest.number} was refused: {newest.rejection_reason}."
    if compact_record := CompactStore(project_directory).read_record():
        status.compact = compact_record.summary
    if current := versions.get_current():
        status.model_version = versions.format_name(current.number)
        status.model_detector = current.detector
        status.trained_at = current.created_at
        status.training_seconds = current.training_seconds
        status.labels_used = current.labeled_task_count
        status.boxes_used = current.box_count
        status.dropped_boxes = current.excluded_box_count
        status.held_out = len(current.validation_task_ids)
        status.score = current.score


def _add_task_fields(status: ProjectStatus, project_directory: ProjectDirectory, settings: Settings) -> None:
    path = project_directory.database_path
    if path.exists():
        # An in-memory copy can be migrated where the file cannot be written.
        with open_database(path, in_memory=not os.access(path, os.W_OK)) as database:
            status.tasks = database.tasks.count_by_state()
            status.queued = database.queue.count_queued()
            status.scan = read_scan_progress(settings, database)
            if status.scan and (scan_state := get_scan_state(project_directory).read_state()).failing:
                status.warnings.append(f"The scan of the pool is interrupted, and is retried. {scan_state.last_error}")
            if status.model_version:
                version_number = project_directory.versions.get_current_number()
                status.ranked = database.acquisition.count_with_features(version_number)
            queue_head = database.queue.list_head(NEXT_TASK_COUNT)
            status.next_tasks = [NextTask(task_id=task.id, control=task.is_random_sample) for task in queue_head]
            status.conflict_task_ids = database.tasks.list_conflict_ids()
            for error in database.images.list_errors():
                errors = status.unavailable_images if error.is_transient else status.image_errors
                errors.append(TaskImageError(task_id=error.task_id, error=error.message))
                status.unreadable_labeled_tasks += error.is_labeled
    if (damaged_path := get_damaged_path(path)).exists():
        status.warnings.append(
            f"The task database was damaged, and is rebuilt from Label Studio. Delete {damaged_path} to dismiss this."
        )
