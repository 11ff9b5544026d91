"""Decides when each project's next cycle starts, and gives idle workers the scan."""

import logging
import math
import time
from collections.abc import Callable

from boxloop.jobs.queues import JobQueue
from boxloop.pipeline.preemption import is_worker_needed, needs_helper
from boxloop.storage.data_directory import DataDirectory
from boxloop.storage.job_state import MIN_RESTART_SECONDS, Trigger
from boxloop.storage.locks import is_locked
from boxloop.storage.project_directory import ProjectDirectory
from boxloop.storage.scan_state import get_scan_state
from boxloop_model.errors import BoxloopError

TICK_SECONDS = 0.2
DEBOUNCE_SECONDS = 0.5  # a burst of events has ended after this long without one
MAX_DEBOUNCE_SECONDS = 3.0
HEALTH_CHECK_SECONDS = 2.0
POLL_SECONDS = 4.0  # between the cycles of a project whose webhook Label Studio refuses
log = logging.getLogger(__name__)


class Scheduler:
    def __init__(
        self, data: DataDirectory, queue: JobQueue, sync_seconds: float, on_error_change: Callable[[str | None], None]
    ) -> None:
        """`on_error_change` receives what keeps cycles from running, and None once that is over."""
        self._data = data
        self._queue = queue
        self._sync_seconds = sync_seconds
        self._on_error_change = on_error_change
        self._first_trigger_times: dict[int, float] = {}
        self._enqueue_times: dict[int, float] = {}
        self._scan_times: dict[int, float] = {}

    def run_forever(self) -> None:
        message = None
        checked_at = time.monotonic()
        while True:
            try:
                self.schedule_projects()
                if time.monotonic() - checked_at > HEALTH_CHECK_SECONDS:
                    checked_at = time.monotonic()
                    self._queue.check_health()
                    if message:
                        message = None
                        self._on_error_change(message)
            except Exception as error:  # this thread must outlive any error
                if str(error) != message:
                    message = str(error)
                    log.error("%s", message, exc_info=not isinstance(error, BoxloopError | OSError))
                    self._on_error_change(message)
            time.sleep(TICK_SECONDS)

    def schedule_projects(self) -> None:
        scanned_ids = []
        for project_id in self._data.list_project_ids():
            try:
                directory = self._data.get_project(project_id)
                self._schedule_project(directory)
                if get_scan_state(directory).get_triggers():
                    scanned_ids.append(project_id)
            except OSError as error:  # one project's files must not stop the others
                log.debug("Project %d cannot be scheduled: %s", project_id, error)
        if scanned_ids and not is_worker_needed(self._data):
            project_id = min(scanned_ids, key=lambda each_id: self._scan_times.get(each_id, -math.inf))
            if self._queue.enqueue_scan_job(project_id):
                self._scan_times[project_id] = time.monotonic()

    def _schedule_project(self, directory: ProjectDirectory) -> None:
        job_state = directory.job_state
        is_due = self._is_due(directory)
        state = job_state.read_state()
        if not (is_due or state.stage):
            return
        if is_locked(job_state.lock_path):
            if needs_helper(state):
                self._queue.enqueue_helper_job(directory.id)
            return
        if job_state.get_restart_delay() and Trigger.TRAINING not in job_state.get_triggers():
            return
        if is_due or self._get_idle_seconds(directory.id) > MIN_RESTART_SECONDS:
            job_state.mark_enqueued()
            self._queue.enqueue_cycle(directory.id)
            self._first_trigger_times.pop(directory.id, None)
            self._enqueue_times[directory.id] = time.monotonic()

    def _is_due(self, directory: ProjectDirectory) -> bool:
        if triggers := directory.job_state.get_triggers():
            waited_seconds = time.monotonic() - self._first_trigger_times.setdefault(directory.id, time.monotonic())
            return time.time() - max(triggers.values()) > DEBOUNCE_SECONDS or waited_seconds > MAX_DEBOUNCE_SECONDS
        self._first_trigger_times.pop(directory.id, None)
        idle_seconds = self._get_idle_seconds(directory.id)
        if idle_seconds < min(self._sync_seconds, POLL_SECONDS):
            return False
        is_sync_due = idle_seconds >= self._sync_seconds
        try:
            record = directory.read_record()
        except BoxloopError:
            return is_sync_due  # the cycle reports it
        if directory.job_state.read_state().failing:
            return is_sync_due
        return bool(record and record.connected and (is_sync_due or record.webhook_error))

    def _get_idle_seconds(self, project_id: int) -> float:
        return time.monotonic() - self._enqueue_times.get(project_id, -math.inf)
