"""A job's triggers, lock and progress, in files that outlive any process."""

import math
import time
from contextlib import suppress
from datetime import UTC, datetime
from enum import Enum, StrEnum, auto
from pathlib import Path
from typing import NamedTuple

from boxloop.storage.json_record import JsonRecord
from boxloop.storage.locks import is_locked
from boxloop_model.utils.files import write_atomically
from boxloop_model.utils.progress import Stage
from boxloop_model.utils.stored_keys import store_as

REPORT_INTERVAL_SECONDS = 0.25
MIN_RESTART_SECONDS = 5.0  # after a job was killed; it doubles with each further kill
MAX_RESTART_SECONDS = 1800.0
ENQUEUED_TTL_SECONDS = 60.0  # the job may have been lost with Redis's data


class Trigger(StrEnum):
    """A reason to run a job. Each value is the name of a marker file."""

    EVENT = "event"
    TRAINING = "training"
    """Start Training: read every task again, and train even on few labeled tasks."""
    RESUME = "resume"
    """The last cycle yielded its worker before it had finished."""


class BackgroundJob(StrEnum):
    """Long work that runs beside the cycles, each kind with a job state of its own."""

    CHALLENGER = "challenger"
    AUDIT = "audit"
    COMPACT = "compact"


class ForcedStep(StrEnum):
    """The next step of a cycle that Start Training has forced."""

    SYNC = "sync"
    TRAIN = "train"
    RANK = "rank"


class JobPhase(Enum):
    IDLE = auto()
    WAITING = auto()
    RUNNING = auto()
    KILLED = auto()


class JobProgress(NamedTuple):
    phase: JobPhase
    stage: str | None
    """The stage that is running, or in which the job was killed."""

    def format_stage(self) -> str:
        """Return the text of the `stage` key of `boxloop status --json`."""
        if self.phase == JobPhase.RUNNING:
            return self.stage or Stage.STARTING
        if self.phase == JobPhase.KILLED:
            return f"stopped while {self.stage}"
        return Stage.WAITING if self.phase == JobPhase.WAITING else Stage.IDLE


class JobState(JsonRecord):
    stage: str | None = None
    """None between runs, so a stage without a lock holder means that the run was killed."""
    done: int = 0
    total: int = 0
    status_message: str | None = store_as("note", default=None)
    run_count: int = store_as("cycles", default=0)
    failure_count: int = store_as("failures", default=0)
    busy_seconds: float = 0
    last_error: str | None = None
    last_error_at: datetime | None = None
    failing: bool = False
    """True if the last run ended with `last_error`."""
    forced_step: ForcedStep | None = None
    """Kept until the forced cycle has finished, so that neither an outage nor a kill loses the request."""
    kill_count: int = 0
    """Consecutive runs before the latest that were killed."""


class JobStateStore:
    """Any process may add triggers and read. Only the holder of `lock_path` may take triggers and update the state."""

    def __init__(self, directory: Path) -> None:
        self.directory = directory
        self.lock_path = directory / "cycle.lock"
        self.connection_lock_path = directory / "connection.lock"
        self._state_path = directory / "state.json"
        self._enqueued_path = directory / "enqueued"
        self._activity_path = directory / "activity"
        self._written_state: JobState | None = None
        self._reported_at = 0.0

    def add_trigger(self, trigger: Trigger) -> None:
        """Any number of triggers of one kind merge into one."""
        self.directory.mkdir(parents=True, exist_ok=True)
        (self.directory / trigger).touch()

    def get_triggers(self) -> dict[Trigger, float]:
        """Return the pending triggers, each with the Unix time at which it was last added."""
        times = {}
        for trigger in Trigger:
            with suppress(FileNotFoundError):
                times[trigger] = (self.directory / trigger).stat().st_mtime
        return times

    def take_triggers(self) -> set[Trigger]:
        self._enqueued_path.unlink(missing_ok=True)
        triggers = set(self.get_triggers())
        if Trigger.TRAINING in triggers:
            self.update(forced_step=ForcedStep.SYNC)
        for trigger in triggers:
            (self.directory / trigger).unlink(missing_ok=True)
        return triggers

    def mark_enqueued(self) -> None:
        """Record until `take_triggers` that a run waits for a worker. A periodic run has no trigger that shows it."""
        _touch_marker(self._enqueued_path)

    def is_enqueued(self) -> bool:
        return _get_age_seconds(self._enqueued_path) < ENQUEUED_TTL_SECONDS

    def record_activity(self) -> None:
        """Record that an annotator has just submitted or skipped a task."""
        _touch_marker(self._activity_path)

    def get_seconds_since_activity(self) -> float:
        return _get_age_seconds(self._activity_path)

    def read_state(self) -> JobState:
        return JobState.read_if_valid(self._state_path) or JobState()

    def get_forced_step(self) -> ForcedStep | None:
        """Return the lock holder's own value, which may not have reached a full disk."""
        return (self._written_state or self.read_state()).forced_step

    def get_progress(self) -> JobProgress:
        # In this order of reads, a run that starts or ends meanwhile never shows as idle too early.
        had_triggers = bool(self.get_triggers())
        was_locked = is_locked(self.lock_path)
        stage = self.read_state().stage
        if was_locked:
            return JobProgress(JobPhase.RUNNING, stage)
        if stage:
            return JobProgress(JobPhase.RUNNING if is_locked(self.lock_path) else JobPhase.KILLED, stage)
        return JobProgress(JobPhase.WAITING if had_triggers or self.get_triggers() else JobPhase.IDLE, None)

    def get_phase(self) -> JobPhase:
        return self.get_progress().phase

    def get_restart_delay(self) -> float:
        """Return the seconds until a job that is not running may start again. A first kill causes no delay."""
        state = self.read_state()
        if not (state.stage and state.kill_count):
            return 0.0
        backoff_seconds = min(MIN_RESTART_SECONDS * 2 ** min(state.kill_count, 20), MAX_RESTART_SECONDS)
        return max(0.0, self._state_path.stat().st_mtime + backoff_seconds - time.time())

    def has_failed_within(self, seconds: float) -> bool:
        """Return True if the last run ended with an error less than `seconds` ago."""
        state = self.read_state()
        return bool(state.failing and state.last_error_at and time.time() - state.last_error_at.timestamp() < seconds)

    def describe_kill(self, job_name: str) -> str | None:
        """Return why and until when a killed job is not running, or None if it was not killed."""
        if self.get_phase() != JobPhase.KILLED:
            return None
        state = self.read_state()
        return (
            f"The {job_name} was killed while {state.stage} (consecutive kills: {state.kill_count + 1}). "
            "Unless someone stopped it, the usual cause is too little memory. "
            f"It starts again in {self.get_restart_delay():.0f} s or later."
        )

    def update(self, **changes: object) -> None:
        """Change fields of the JobState, by their Python names."""
        self._written_state = (self._written_state or self.read_state()).model_copy(update=changes)
        with suppress(OSError):  # a full disk must not stop work that needs none
            write_atomically(self._state_path, self._written_state.model_dump_json().encode(), durable=False)

    def report_progress(self, stage: str, done: int, total: int) -> None:
        is_new_stage = self._written_state is None or stage != self._written_state.stage
        if is_new_stage or time.monotonic() - self._reported_at > REPORT_INTERVAL_SECONDS:
            self._reported_at = time.monotonic()
            self.update(stage=stage, done=done, total=total)

    def finish(self, error: str | None, duration_seconds: float) -> None:
        previous = self.read_state()
        changes: dict[str, object] = {
            "failing": bool(error),
            "run_count": previous.run_count + 1,
            "busy_seconds": previous.busy_seconds + duration_seconds,
        }
        if error:
            changes["last_error"] = error
            changes["last_error_at"] = datetime.now(UTC)
            changes["failure_count"] = previous.failure_count + 1
        self.update(stage=None, done=0, total=0, kill_count=0, **changes)


def _touch_marker(path: Path) -> None:
    with suppress(OSError):  # a full disk must not stop work that needs none
        path.parent.mkdir(parents=True, exist_ok=True)
        path.touch()


def _get_age_seconds(path: Path) -> float:
    try:
        return time.time() - path.stat().st_mtime
    except FileNotFoundError:
        return math.inf
