"""Decides which tasks are prepared for clicks before anyone clicks on them."""

import logging
import sqlite3
import threading
from collections.abc import Callable, Sequence
from concurrent.futures import ThreadPoolExecutor
from concurrent.futures.process import BrokenProcessPool

from boxloop.label_studio.label_config import parse_config
from boxloop.storage.database import open_database
from boxloop.storage.project_directory import ProjectDirectory
from boxloop_model.errors import BoxloopError

QUEUE_HEAD_LENGTH = 3
_PREPARATION_ERRORS = (BoxloopError, BrokenProcessPool, OSError, sqlite3.Error)
log = logging.getLogger(__name__)


class ClickPreparer:
    """A project is prepared if it has a smart point and outlines, or once someone has clicked in it."""

    def __init__(self, prepare_task: Callable[[ProjectDirectory, int], None]) -> None:
        self._prepare_task = prepare_task
        self._clicked_project_ids: set[int] = set()
        self._open_task_ids: dict[int, Sequence[int]] = {}
        """By project, for those that wait for the executor."""
        self._lock = threading.Lock()
        self._executor = ThreadPoolExecutor(1, "prepare")

    def record_click(self, project_id: int) -> None:
        self._clicked_project_ids.add(project_id)

    def schedule(self, directory: ProjectDirectory, open_task_ids: Sequence[int] = ()) -> None:
        """Prepare the open tasks and the head of the queue in another thread. Waiting calls are merged."""
        with self._lock:
            waiting_ids = self._open_task_ids.get(directory.id)
            self._open_task_ids[directory.id] = open_task_ids[:QUEUE_HEAD_LENGTH] or waiting_ids or ()
        if waiting_ids is None:
            self._executor.submit(self._prepare_project, directory)

    def _prepare_project(self, directory: ProjectDirectory) -> None:
        with self._lock:
            open_task_ids = self._open_task_ids.pop(directory.id)
        try:
            for task_id in self._list_task_ids(directory, open_task_ids):
                self._prepare_task(directory, task_id)
        except _PREPARATION_ERRORS as error:  # a click meets the same error, and reports it
            log.debug("Project %d is not prepared for clicks. %s", directory.id, error)

    def _list_task_ids(self, directory: ProjectDirectory, open_task_ids: Sequence[int]) -> list[int]:
        record = directory.read_record()
        if not (record and record.connected):
            return []
        config = parse_config(record.label_config)
        if directory.id not in self._clicked_project_ids and not (config.has_smart_point and config.has_outline_tool):
            return []
        with open_database(directory.database_path) as database:
            head_ids = [task.id for task in database.queue.list_head(QUEUE_HEAD_LENGTH)]
        return list(dict.fromkeys([*open_task_ids, *head_ids]))
