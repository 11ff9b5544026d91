"""Runs a job under its lock, and records how it ended."""

import logging
import sqlite3
import time
from collections.abc import Callable

from filelock import FileLock, Timeout

from boxloop.storage.job_state import JobState, JobStateStore
from boxloop_model.errors import BoxloopError
from boxloop_model.utils.progress import Stage

log = logging.getLogger(__name__)


def supervise_job(job_state: JobStateStore, project_id: int, job_name: str, run: Callable[[], None]) -> None:
    """Take the job's triggers and call `run`. If the job is already running, they stay for its next run."""
    try:
        lock = FileLock(job_state.lock_path, timeout=1).acquire()
    except Timeout:
        return
    with lock:
        started = time.monotonic()
        previous = job_state.read_state()
        was_killed = previous.stage is not None

        def start_and_run() -> None:
            kill_count = previous.kill_count + 1 if was_killed else 0
            job_state.update(stage=Stage.STARTING, done=0, total=0, kill_count=kill_count)
            job_state.take_triggers()
            run()

        message = run_and_log_errors(previous, project_id, job_name, start_and_run)
        job_state.finish(message, time.monotonic() - started)


def run_and_log_errors(previous: JobState, project_id: int, job_name: str, run: Callable[[], None]) -> str | None:
    """Return the message of the error that `run` raised, if any. One that `previous` already has is not logged."""
    try:
        run()
    except (BoxloopError, OSError, sqlite3.Error) as error:
        if not previous.failing or previous.last_error != str(error):
            log.error("Project %d: %s", project_id, error)
        return str(error)
    except Exception as error:
        log.exception("Project %d: the %s failed.", project_id, job_name)
        cause = f"{type(error).__name__}: {error}"
        return f"The {job_name} failed unexpectedly ({cause}). The worker's log has details."
    if previous.failing:
        log.info("Project %d: the %s works again.", project_id, job_name)
    return None
