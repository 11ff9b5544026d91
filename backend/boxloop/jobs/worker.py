"""`boxloop worker`: runs jobs from Redis."""

import logging
import os
import time
from contextlib import suppress

from redis import RedisError
from rq import SimpleWorker
from rq.serializers import JSONSerializer

from boxloop.jobs.processes import initialize_process
from boxloop.jobs.queues import convert_redis_errors, create_rq_queue
from boxloop.settings import Settings
from boxloop.storage.data_directory import DataDirectory

WORKER_TTL_SECONDS = 30
RECONNECT_SECONDS = 3.0
log = logging.getLogger(__name__)


class _Worker(SimpleWorker):
    """Runs jobs in its own process, so that the weights stay loaded and nothing forks after CUDA is initialized."""

    max_connection_wait_time = RECONNECT_SECONDS

    def request_stop(self, signum: int, frame: object) -> None:
        """Exit at once on SIGINT and SIGTERM, not after the job: a cycle can be interrupted anywhere."""
        os._exit(0)


def run_worker(settings: Settings) -> None:
    queue = create_rq_queue(settings)
    with convert_redis_errors():
        queue.connection.ping()
    _ = settings.token  # a missing token is reported now, not by each job
    slot = DataDirectory(settings).claim_worker_slot()
    initialize_process(settings, is_background=True, worker_index=slot.worker_index)
    log.info("Worker %d is waiting for jobs.", slot.worker_index)
    with slot.lock:
        while True:  # RQ's loop ends on some Redis errors
            with suppress(RedisError):
                worker = _Worker(
                    [queue], connection=queue.connection, serializer=JSONSerializer, worker_ttl=WORKER_TTL_SECONDS
                )
                worker.work(logging_level="WARNING")
            log.warning("The connection to Redis was lost. Trying again.")
            time.sleep(RECONNECT_SECONDS)
