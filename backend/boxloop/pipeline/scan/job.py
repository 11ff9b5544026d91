"""One scan job. It takes an idle worker for a time slice, and ends as soon as a cycle needs that worker."""

import shutil
import time
from contextlib import suppress
from functools import lru_cache, partial
from typing import TYPE_CHECKING

from filelock import FileLock, Timeout

from boxloop.label_studio.label_config import parse_config
from boxloop.pipeline.context import ProjectContext
from boxloop.pipeline.preemption import (
    TIME_SLICE_SECONDS,
    DownloadWaitBudget,
    PreemptedError,
    get_seconds_since_activity,
    is_worker_needed,
)
from boxloop.pipeline.scan.chunks import ChunkScanner
from boxloop.pipeline.scan.plan import find_progress, plan_round
from boxloop.pipeline.scan.rounds import run_round
from boxloop.pipeline.search import encode_queries
from boxloop.services.container import Services
from boxloop.services.images import TaskImages
from boxloop.storage.data_directory import DataDirectory
from boxloop.storage.database import open_database
from boxloop.storage.database.checkpoints import SCAN_ID
from boxloop.storage.job_state import Trigger
from boxloop.storage.scan_embeddings import EmbeddingStore, open_embeddings
from boxloop.storage.scan_state import get_scan_state
from boxloop_model.data.boxes import Array
from boxloop_model.data.images import LazyImage
from boxloop_model.errors import BoxloopError
from boxloop_model.utils.cache import RESERVE_BYTES

if TYPE_CHECKING:
    from boxloop_model.analysis.pool_scan.embedder import ScanEmbedder

CHECK_SECONDS = 0.1  # between two looks at the projects' job states
ACTIVITY_SECONDS = 120  # annotators count as working for this long after a submission
BUSY_TASKS_PER_SECOND = 2  # for all workers together, while annotators are working


class _ScanPacer:
    """Tells a scan when to stop, and how fast it may download."""

    def __init__(self, data: DataDirectory) -> None:
        self._data = data
        self._started = time.monotonic()
        self._checked_at = self._started - CHECK_SECONDS
        self._should_yield = False
        self._interval_seconds = 0.0
        self._worker_count = max(1, data.count_workers())

    def should_yield(self) -> bool:
        now = time.monotonic()
        if not self._should_yield and now - self._checked_at >= CHECK_SECONDS:
            self._checked_at = now
            self._should_yield = now - self._started > TIME_SLICE_SECONDS or is_worker_needed(self._data)
            is_busy = get_seconds_since_activity(self._data) < ACTIVITY_SECONDS
            self._interval_seconds = self._worker_count / BUSY_TASKS_PER_SECOND if is_busy else 0
        return self._should_yield

    def get_download_interval(self) -> float:
        return self._interval_seconds


def scan_project(services: Services, project_id: int) -> bool:
    """Run a due selection round, or else scan chunks. Return True if work is left that no cycle has to precede."""
    directory = services.data.get_project(project_id)
    record = directory.read_record()
    if record is None or not record.connected:
        return False
    pacer = _ScanPacer(services.data)
    if pacer.should_yield():
        return True
    settings = directory.read_settings().apply_to(services.settings)
    with open_database(directory.database_path) as database:
        context = ProjectContext(directory, database, parse_config(record.label_config), settings)
        if find_progress(context) is None:
            return False
        with open_embeddings(directory, settings.compact_backbone) as store:
            scan_id = store.find_scan_id()
            if scan_id is None or scan_id != database.checkpoints.get(SCAN_ID):
                return False  # the next cycle resets the scan
            if shutil.disk_usage(directory.path).free < RESERVE_BYTES:
                raise BoxloopError(
                    f"The disk of {directory.path} has under {RESERVE_BYTES // 10**6} MB free. Free space."
                )
            with suppress(PreemptedError):
                if not _run_due_round(services, context, store) and database.scan.has_due_tasks():
                    embedder = _load_embedder(settings.compact_backbone, services.models.device)
                    scanner = ChunkScanner(
                        database, store, services.image_store, embedder, pacer.should_yield, pacer.get_download_interval
                    )
                    while not pacer.should_yield() and scanner.scan_chunk(scan_id):
                        pass
            progress = find_progress(context)
            return progress is not None and bool(database.scan.has_due_tasks() or plan_round(context, progress))


def _run_due_round(services: Services, context: ProjectContext, store: EmbeddingStore) -> bool:
    """Return False if no round is due, or another worker runs it."""

    def embed_example(image: LazyImage, xyxy_normalized: Array) -> Array:
        embedder = _load_embedder(context.settings.compact_backbone, services.models.device)
        return embedder.embed_example(image.get_pixels(), xyxy_normalized)

    directory = context.directory
    with suppress(Timeout), FileLock(get_scan_state(directory).lock_path, timeout=0):
        progress = find_progress(context)
        if progress and (planned_round := plan_round(context, progress)):
            images = TaskImages(services.image_store, context.database, DownloadWaitBudget(services.data, directory.id))
            examples = encode_queries(context, images, directory.read_settings().similarity_queries, embed_example)
            # A round cannot be resumed, so periodic cycles wait for it. Else a large pool's would never finish.
            should_yield = partial(is_worker_needed, services.data, counts_periodic_cycles=False)
            run_round(context, store, planned_round, examples, should_yield)
            directory.job_state.add_trigger(Trigger.RESUME)
            return True
    return False


@lru_cache(maxsize=1)
def _load_embedder(backbone_source: str, device_name: str) -> ScanEmbedder:
    from boxloop_model.analysis.pool_scan.embedder import ScanEmbedder

    return ScanEmbedder(backbone_source, device_name)
