"""When the compact model trains in the background: only while nobody annotates and no other job needs the machine."""

import time
from contextlib import suppress
from dataclasses import replace

from filelock import FileLock, Timeout

from boxloop.pipeline.challenger import save_challenger
from boxloop.pipeline.compact.training import CompactTraining, compute_config_hash
from boxloop.pipeline.context import ProjectContext
from boxloop.pipeline.dataset import ProjectDataset, load_dataset
from boxloop.pipeline.preemption import PreemptedError, get_seconds_since_activity
from boxloop.services.images import TaskImages
from boxloop.services.models import ModelCache
from boxloop.storage.compact_store import CompactStore, CompactSummary
from boxloop.storage.data_directory import DataDirectory
from boxloop.storage.job_state import BackgroundJob, JobPhase, JobStateStore, Trigger
from boxloop.storage.locks import is_locked
from boxloop.storage.version_records import Version
from boxloop_model.detectors.settings import AUTO, COMPACT
from boxloop_model.errors import BoxloopError
from boxloop_model.utils.progress import Stage

IDLE_SECONDS = 120  # without a submission in any project
MAX_PAUSE_SECONDS = 30  # a longer cycle ends the job, which frees its memory
CHECK_SECONDS = 0.2
RETRAIN_CHANGE_FRACTION = 0.2  # of the teacher's training tasks
FAILURE_RETRY_SECONDS = 3600
ACTIVE_PHASES = (JobPhase.WAITING, JobPhase.RUNNING)


def request_compact_if_due(context: ProjectContext) -> bool:
    """Return True if the background job was triggered. It is called by a cycle that has no work left."""
    job_state = context.directory.get_background_state(BackgroundJob.COMPACT)
    if _find_due_teacher(context) is None or job_state.get_phase() != JobPhase.IDLE:
        return False
    data = DataDirectory(context.settings)
    other_ids = set(data.list_project_ids()) - {context.directory.id}
    if job_state.has_failed_within(FAILURE_RETRY_SECONDS) or _must_stop(context, data) or _has_cycle(data, other_ids):
        return False
    job_state.add_trigger(Trigger.TRAINING)
    return True


def train_compact_when_idle(context: ProjectContext, images: TaskImages, models: ModelCache) -> None:
    """Train until the model is stored or the machine is needed. A later cycle then requests the rest."""
    teacher = _find_due_teacher(context)
    if teacher is None:
        return
    context = replace(context, report_progress=_IdleProgress(context))
    with suppress(PreemptedError, Timeout), FileLock(CompactStore(context.directory).work_lock_path, timeout=1):
        context.report_progress(Stage.STARTING, 0, 0)
        images.invalidate_uncached(context.database.tasks.list_labeled_ids())
        dataset = load_dataset(context, images)
        training = CompactTraining(context, images, models, dataset)
        started = time.monotonic()
        record = training.resume()
        if record is None:
            _check_teacher(context, models, dataset, teacher)
            record = training.start(teacher)
        is_challenger = context.settings.detector == AUTO and _has_outscored_teacher(record.summary)
        if is_challenger and (model := training.load_model(record)):
            save_challenger(context, models, model, dataset.select(record.plan.task_ids), started)


def _check_teacher(context: ProjectContext, models: ModelCache, dataset: ProjectDataset, teacher: Version) -> None:
    teacher_labels = list(models.load_version(context.versions, teacher.number).labels)
    if not dataset.box_count or teacher_labels != context.config.labels:
        raise BoxloopError(
            f"Version {teacher.number} cannot teach a compact model, because the labels or the readable "
            "annotations have changed since its training. It is tried again in an hour."
        )


def _has_outscored_teacher(summary: CompactSummary) -> bool:
    """Prequential scores do not count, because they are from different images."""
    student_score = summary.student.score
    teacher_score = summary.teacher.score
    if student_score is None or teacher_score is None or "recent" in (student_score.basis, teacher_score.basis):
        return False
    return student_score.ap > teacher_score.ap


def _find_due_teacher(context: ProjectContext) -> Version | None:
    """Return the version in use, if a training is unfinished or the stored compact model is outdated."""
    settings = context.settings
    teacher = context.versions.get_current() if settings.compact_training else None
    if teacher is None or teacher.is_preliminary or teacher.detector == COMPACT or not teacher.box_count:
        return None
    if teacher.labeled_task_count < settings.compact_min_labels:
        return None
    store = CompactStore(context.directory)
    record = store.read_record()
    if record is None or store.read_plan() or record.plan.config_hash != compute_config_hash(context):
        return teacher
    previous = record.plan.teacher
    changed_count = len(set(previous.task_ids) ^ set(teacher.task_ids))
    has_changed = changed_count >= RETRAIN_CHANGE_FRACTION * len(previous.task_ids)
    return teacher if has_changed or previous.detector != teacher.detector else None


class _IdleProgress:
    """The job's progress callback. It sleeps during a cycle, and raises PreemptedError when the job must end."""

    def __init__(self, context: ProjectContext) -> None:
        self._context = context
        self._data = DataDirectory(context.settings)
        self._checked_at = time.monotonic() - CHECK_SECONDS

    def __call__(self, stage: str, done: int, total: int) -> None:
        self._context.report_progress(stage, done, total)
        started = time.monotonic()
        if started - self._checked_at < CHECK_SECONDS:
            return
        while not _must_stop(self._context, self._data) and time.monotonic() - started < MAX_PAUSE_SECONDS:
            if not _has_cycle(self._data, set(self._data.list_project_ids())):
                self._checked_at = time.monotonic()
                return
            time.sleep(CHECK_SECONDS)
        raise PreemptedError


def _must_stop(context: ProjectContext, data: DataDirectory) -> bool:
    directory = context.directory
    if directory.read_settings().paused or context.versions.get_pinned_number():
        return True
    if get_seconds_since_activity(data) < IDLE_SECONDS or is_locked(CompactStore(directory).export_lock_path):
        return True
    # A worker runs one background job at a time, so this one must not make an audit wait.
    return any(
        _is_active(data.get_project(project_id).get_background_state(job))
        for project_id in data.list_project_ids()
        for job in set(BackgroundJob) - {BackgroundJob.COMPACT}
    )


def _has_cycle(data: DataDirectory, project_ids: set[int]) -> bool:
    return any(_is_active(data.get_project(project_id).job_state) for project_id in project_ids)


def _is_active(job_state: JobStateStore) -> bool:
    """The files are read first, because a probe of the lock could make the scheduler take it for a running cycle."""
    return bool(job_state.get_triggers() or job_state.read_state().stage) and job_state.get_phase() in ACTIVE_PHASES
