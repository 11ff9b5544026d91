"""Lets the first task of a new project wait for the model that needs no annotation."""

import threading
import time

from boxloop.storage.database import open_database
from boxloop.storage.database.checkpoints import ORDER_INPUTS
from boxloop.storage.job_state import JobPhase
from boxloop.storage.project_directory import ProjectDirectory

MAX_WAIT_SECONDS = 20  # per project, over all of its requests; downloading the weights takes longer
MAX_WAITING_REQUESTS = 4
POLL_SECONDS = 0.1


class FirstVersionWaiter:
    def __init__(self) -> None:
        self._deadlines: dict[int, float] = {}
        self._request_slots = threading.Semaphore(MAX_WAITING_REQUESTS)

    def wait_for_version(self, project_directory: ProjectDirectory) -> int:
        """Return the current version's number or 0, as soon as the project's first cycle has passed its training."""
        deadline = self._deadlines.setdefault(project_directory.id, time.monotonic() + MAX_WAIT_SECONDS)
        if self._request_slots.acquire(blocking=False):
            try:
                while time.monotonic() < deadline and _is_first_version_pending(project_directory):
                    time.sleep(POLL_SECONDS)
            finally:
                self._request_slots.release()
        return project_directory.versions.get_current_number()


def _is_first_version_pending(project_directory: ProjectDirectory) -> bool:
    job_state = project_directory.job_state
    if project_directory.versions.get_current_number() or job_state.read_state().failing:
        return False
    if job_state.get_phase() not in (JobPhase.WAITING, JobPhase.RUNNING):
        return False
    with open_database(project_directory.database_path) as database:
        return database.checkpoints.get(ORDER_INPUTS) is None  # ranking sets it, and follows training
