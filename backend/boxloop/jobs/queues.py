"""The two job queues: a local child process, and RQ on Redis."""

from collections.abc import Callable, Iterator
from concurrent.futures import Future
from contextlib import contextmanager
from typing import Protocol

from redis import Redis, RedisError
from rq import Queue
from rq.serializers import JSONSerializer

from boxloop.jobs.entry_points import import_model_libraries, run_cycle_job, run_helper_job
from boxloop.jobs.processes import WorkerProcess
from boxloop.jobs.scan_job import run_scan_job
from boxloop.settings import Settings
from boxloop.storage.data_directory import DataDirectory
from boxloop_model.errors import BoxloopError

NO_TIMEOUT = -1  # RQ's default would end a training after 180 s
FAILURE_TTL_SECONDS = 3600


class JobQueue(Protocol):
    def enqueue_cycle(self, project_id: int) -> None:
        """Enqueue a cycle, unless one for the project is still waiting."""

    def enqueue_helper_job(self, project_id: int) -> None:
        """Let an idle worker, if there is one, share the work of the project's running cycle."""

    def enqueue_scan_job(self, project_id: int) -> bool:
        """Let an idle worker scan the project's pool. Return False if there is none."""

    def count_waiting_jobs(self) -> int: ...

    def check_health(self) -> None:
        """Raise a BoxloopError if jobs would not run."""


class LocalJobQueue:
    def __init__(self, settings: Settings) -> None:
        self._process = WorkerProcess(settings, runs_cycles=True)
        self._process.submit(import_model_libraries)
        self._futures: dict[int, Future[None]] = {}
        self._scan_future: Future[None] | None = None

    def enqueue_cycle(self, project_id: int) -> None:
        if project_id not in self._futures or self._futures[project_id].done():
            self._futures[project_id] = self._process.submit(run_cycle_job, project_id)

    def enqueue_helper_job(self, project_id: int) -> None:
        """There is no second worker."""

    def enqueue_scan_job(self, project_id: int) -> bool:
        is_idle = all(future.done() for future in (*self._futures.values(), self._scan_future) if future)
        if is_idle:
            self._scan_future = self._process.submit(run_scan_job, project_id)
        return is_idle

    def count_waiting_jobs(self) -> int:
        unfinished_count = sum(not future.done() for future in list(self._futures.values()))
        return max(0, unfinished_count - 1)

    def check_health(self) -> None:
        for future in self._futures.values():
            if future.done() and (error := future.exception()):
                raise BoxloopError(f"The last job died and will run again; check free memory and disk. {error}")


class RedisJobQueue:
    def __init__(self, settings: Settings) -> None:
        self._queue = create_rq_queue(settings)
        self._data = DataDirectory(settings)
        self._job_ids: dict[int, str] = {}

    def enqueue_cycle(self, project_id: int) -> None:
        with convert_redis_errors():
            if self._job_ids.get(project_id) not in self._queue.job_ids:
                self._job_ids[project_id] = self._enqueue(run_cycle_job, project_id)

    def enqueue_helper_job(self, project_id: int) -> None:
        """Enqueue one only while nothing waits: an idle worker takes it at once."""
        with convert_redis_errors():
            if not self.count_waiting_jobs() and self._data.count_workers() > 1:
                self._enqueue(run_helper_job, project_id)

    def enqueue_scan_job(self, project_id: int) -> bool:
        """Enqueue one only while nothing waits. It ends at once if a cycle has come to wait behind it."""
        with convert_redis_errors():
            is_empty = not self.count_waiting_jobs()
            if is_empty:
                self._enqueue(run_scan_job, project_id)
        return is_empty

    def count_waiting_jobs(self) -> int:
        with convert_redis_errors():
            return self._queue.count

    def check_health(self) -> None:
        with convert_redis_errors():
            self._queue.connection.ping()
        # Workers are counted by their locks, because a flush of Redis makes RQ forget workers that still run.
        if not self._data.count_workers():
            raise BoxloopError("No worker is listening. Start `boxloop worker --redis URL` with the same MODEL_DIR.")

    def _enqueue(self, function: Callable[[int], None], project_id: int) -> str:
        job = self._queue.enqueue(
            function, project_id, job_timeout=NO_TIMEOUT, result_ttl=0, failure_ttl=FAILURE_TTL_SECONDS
        )
        return job.id


def create_rq_queue(settings: Settings) -> Queue:
    if not settings.redis_url:
        raise BoxloopError("A worker needs Redis. Give --redis URL or set BOXLOOP_REDIS_URL.")
    try:
        connection = Redis.from_url(settings.redis_url.get_secret_value(), socket_connect_timeout=5, socket_timeout=30)
    except ValueError as error:
        raise BoxloopError("The Redis address must look like redis://localhost:6379/0.") from error
    # Named after the installation, so that a worker with another data directory takes no jobs.
    name = f"boxloop-{DataDirectory(settings).installation.id}"
    return Queue(name, connection=connection, serializer=JSONSerializer)  # JSON, because a pickle is code


@contextmanager
def convert_redis_errors() -> Iterator[None]:
    try:
        yield
    except RedisError as error:
        raise BoxloopError(f"Redis does not answer ({error}). Start it, or correct the --redis address.") from error
