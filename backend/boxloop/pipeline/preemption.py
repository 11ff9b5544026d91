"""When a long step gives up its worker, so that new annotations and other projects need not wait for it."""

import math
import time

from boxloop.services.images import POLL_SECONDS
from boxloop.storage.data_directory import DataDirectory
from boxloop.storage.job_state import JobPhase, JobState, JobStateStore, Trigger
from boxloop.storage.project_directory import ProjectDirectory
from boxloop_model.utils.progress import Stage

TIME_SLICE_SECONDS = 30  # after this long in one step, other projects get the worker
# How long a step waits for downloads. They go on without it, and the next cycle collects them.
DOWNLOAD_WAIT_SECONDS = 10
CONTENDED_DOWNLOAD_WAIT_SECONDS = 1  # while another project needs the worker
OTHER_PROJECTS_CHECK_SECONDS = 1
SHARED_STAGES = (Stage.ENCODING, Stage.RANKING)  # those in which idle workers help a cycle
MIN_ITEMS_FOR_HELPER = 8
PRELIMINARY_MESSAGE = "A preliminary model serves. Its full training follows when nobody is annotating."


class PreemptedError(Exception):
    """A step gave up its worker. It is no failure: the cycle is resumed. The message becomes the project's status."""


class TimeBudget:
    def __init__(self, job_state: JobStateStore) -> None:
        self._job_state = job_state

    def get_last_event_time(self) -> float | None:
        """Return the Unix time of the latest event, if any came after this cycle began."""
        return _get_last_event_time(self._job_state)

    def is_slice_over(self, started: float) -> bool:
        """`started` is the `time.monotonic()` at which the step began."""
        return time.monotonic() - started > TIME_SLICE_SECONDS

    def should_yield(self, started: float) -> bool:
        return self.get_last_event_time() is not None or self.is_slice_over(started)


class DownloadWaitBudget:
    """The `on_wait` callback for downloads on a worker that other projects share. It raises PreemptedError."""

    def __init__(self, data: DataDirectory, project_id: int) -> None:
        self._data = data
        self._project_id = project_id
        self._waited_seconds = 0.0

    def __call__(self) -> None:
        self._waited_seconds += POLL_SECONDS
        is_contended = self._waited_seconds > CONTENDED_DOWNLOAD_WAIT_SECONDS and self._is_other_project_waiting()
        if is_contended or self._waited_seconds > DOWNLOAD_WAIT_SECONDS:
            self._waited_seconds = 0.0
            raise PreemptedError("Waiting for images to download.")

    def _is_other_project_waiting(self) -> bool:
        return bool(_list_waiting_jobs(self._data, self._project_id))


class IdleGuard:
    """The progress callback of a training that runs only while nobody annotates. It raises PreemptedError."""

    def __init__(self, data: DataDirectory, directory: ProjectDirectory) -> None:
        self._data = data
        self._project_id = directory.id
        self._job_state = directory.job_state
        self._checked_at = time.monotonic()
        self._was_other_project_waiting = False

    def __call__(self, stage: str, done: int, total: int) -> None:
        self._job_state.report_progress(stage, done, total)
        if _get_last_event_time(self._job_state) is not None or self._is_other_project_delayed():
            raise PreemptedError(PRELIMINARY_MESSAGE)

    def _is_other_project_delayed(self) -> bool:
        """An event must wait at two consecutive checks, because another worker may take it in between."""
        if time.monotonic() - self._checked_at < OTHER_PROJECTS_CHECK_SECONDS:
            return False
        self._checked_at = time.monotonic()
        was_waiting = self._was_other_project_waiting
        waiting_jobs = _list_waiting_jobs(self._data, self._project_id)
        self._was_other_project_waiting = any(map(_get_last_event_time, waiting_jobs))
        return was_waiting and self._was_other_project_waiting


def needs_helper(state: JobState) -> bool:
    """Return True if a running cycle in this state has enough work to share."""
    return state.stage in SHARED_STAGES and state.total - state.done >= MIN_ITEMS_FOR_HELPER


def is_worker_needed(data: DataDirectory, counts_periodic_cycles: bool = True) -> bool:
    """Return True if any project's cycle waits for a worker or has work for a helper."""
    for job_state in list_cycle_states(data):
        if counts_periodic_cycles and job_state.is_enqueued():
            return True
        has_work = job_state.get_triggers() or needs_helper(job_state.read_state())
        if has_work and job_state.get_phase() in (JobPhase.WAITING, JobPhase.RUNNING):
            return True
    return False


def get_seconds_since_activity(data: DataDirectory) -> float:
    """Return the time since the last submission in any project, because all share Label Studio and this machine."""
    return min((job_state.get_seconds_since_activity() for job_state in list_cycle_states(data)), default=math.inf)


def list_cycle_states(data: DataDirectory) -> list[JobStateStore]:
    return [data.get_project(project_id).job_state for project_id in data.list_project_ids()]


def _get_last_event_time(job_state: JobStateStore) -> float | None:
    triggers = job_state.get_triggers()
    return max((added_at for trigger, added_at in triggers.items() if trigger != Trigger.RESUME), default=None)


def _list_waiting_jobs(data: DataDirectory, own_project_id: int) -> list[JobStateStore]:
    """Return the states of the other projects whose cycle waits for a worker."""
    other_ids = set(data.list_project_ids()) - {own_project_id}
    job_states = (data.get_project(project_id).job_state for project_id in other_ids)
    return [job_state for job_state in job_states if job_state.get_phase() == JobPhase.WAITING]
