"""Downloads and embeds one chunk of tasks."""

import logging
import time
from collections import deque
from collections.abc import Callable, Iterator, Sequence
from concurrent.futures import Future, wait
from dataclasses import dataclass
from typing import TYPE_CHECKING, NamedTuple

from PIL import Image

from boxloop.pipeline.image_outages import ImageOutageError
from boxloop.services.images import OUTAGE_FAILURE_COUNT, POLL_SECONDS, ImageStore
from boxloop.storage.database import TaskDatabase
from boxloop.storage.database.tasks import Task
from boxloop.storage.scan_embeddings import EmbeddingStore
from boxloop_model.data.boxes import Array
from boxloop_model.errors import ImageError, ImageUnavailableError

if TYPE_CHECKING:
    from boxloop_model.analysis.pool_scan.embedder import ScanEmbedder

CHUNK_SIZE = 128  # tasks
BATCH_SIZE = 8  # tasks per forward pass
MAX_CONCURRENT_DOWNLOADS = 4
TRANSIENT_ERROR_RETRY_SECONDS = 600
PERMANENT_ERROR_RETRY_SECONDS = 86400  # the file may be replaced
log = logging.getLogger(__name__)


class _Download(NamedTuple):
    task: Task
    future: Future[list[Image.Image]]


@dataclass(frozen=True)
class ChunkScanner:
    database: TaskDatabase
    store: EmbeddingStore
    image_store: ImageStore
    embedder: ScanEmbedder
    should_yield: Callable[[], bool]
    get_download_interval: Callable[[], float]
    """Returns the minimum seconds between two downloads. Above 0, they also run one at a time."""

    def scan_chunk(self, scan_id: str) -> bool:
        """Return False if no task was left. What is done is stored even if the chunk is interrupted."""
        task_ids = self.database.scan.claim_tasks(CHUNK_SIZE)
        unfinished_ids = set(task_ids)
        tasks = list(filter(None, map(self.database.tasks.find, task_ids)))
        embeddings_by_id: dict[int, Array] = {}
        batch: dict[int, list[Image.Image]] = {}
        consecutive_failure_count = 0
        try:
            for task, future in self._iterate_downloads(tasks):
                try:
                    batch[task.id] = future.result()
                    consecutive_failure_count = 0
                except ImageError as error:
                    unfinished_ids.remove(task.id)
                    consecutive_failure_count += isinstance(error, ImageUnavailableError)
                    self._record_failure(task, error, consecutive_failure_count)
                if len(batch) == BATCH_SIZE:
                    embeddings_by_id |= self._embed_batch(batch)
                    batch = {}
            embeddings_by_id |= self._embed_batch(batch)
        finally:
            self.database.scan.release_tasks(unfinished_ids - embeddings_by_id.keys())
            self.store.write(embeddings_by_id)
            self.database.scan.mark_scanned([task for task in tasks if task.id in embeddings_by_id], scan_id)
        return bool(task_ids)

    def _iterate_downloads(self, tasks: Sequence[Task]) -> Iterator[_Download]:
        """Yield the finished downloads, until `should_yield`. Those that are running then are abandoned."""
        from boxloop_model.analysis.pool_scan.embedder import THUMBNAIL_SIDE_PX

        waiting_tasks = deque(tasks)
        downloads: deque[_Download] = deque()
        started_at = time.monotonic()
        while (waiting_tasks or downloads) and not self.should_yield():
            interval_seconds = self.get_download_interval()
            max_count = 1 if interval_seconds else MAX_CONCURRENT_DOWNLOADS
            if waiting_tasks and len(downloads) < max_count and time.monotonic() - started_at >= interval_seconds:
                started_at = time.monotonic()
                task = waiting_tasks.popleft()
                downloads.append(_Download(task, self.image_store.start_thumbnails(task, THUMBNAIL_SIDE_PX)))
            elif not downloads:
                time.sleep(POLL_SECONDS)
            elif wait([downloads[0].future], POLL_SECONDS).done:
                yield downloads.popleft()

    def _embed_batch(self, thumbnails_by_id: dict[int, list[Image.Image]]) -> dict[int, Array]:
        """A task with several images gets each channel's maximum."""
        if not thumbnails_by_id:
            return {}
        rows = self.embedder.compute_embeddings([each for group in thumbnails_by_id.values() for each in group])
        embeddings_by_id = {}
        for task_id, thumbnails in thumbnails_by_id.items():
            embeddings_by_id[task_id] = rows[: len(thumbnails)].max(axis=0)
            rows = rows[len(thumbnails) :]
        return embeddings_by_id

    def _record_failure(self, task: Task, error: ImageError, consecutive_failure_count: int) -> None:
        """It is not recorded as the task's image error, or every cycle would retry thousands of downloads."""
        log.debug("Task %d cannot be scanned: %s.", task.id, error)
        is_transient = isinstance(error, ImageUnavailableError)
        retry_seconds = TRANSIENT_ERROR_RETRY_SECONDS if is_transient else PERMANENT_ERROR_RETRY_SECONDS
        self.database.scan.mark_failed(task, retry_seconds)
        if consecutive_failure_count >= OUTAGE_FAILURE_COUNT:
            raise ImageOutageError(f"{consecutive_failure_count} downloads in a row failed. Task {task.id}: {error}.")
