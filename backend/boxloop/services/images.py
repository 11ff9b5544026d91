"""The images of tasks: downloaded in background threads, cached by content, with errors recorded per task."""

import logging
import sqlite3
import threading
import time
from collections.abc import Callable, Iterable, Iterator, Sequence
from concurrent.futures import Future, wait
from contextlib import contextmanager, suppress
from dataclasses import replace
from functools import partial
from typing import NamedTuple

from PIL import Image

from boxloop.label_studio.downloads import Downloader
from boxloop.label_studio.label_config import ImageSource
from boxloop.storage.database import TaskDatabase
from boxloop.storage.database.tasks import ImageDescription, Task
from boxloop_model.data.boxes import Size
from boxloop_model.data.images import LazyImage, compute_content_hash, decode_image, read_image_size
from boxloop_model.data.thumbnails import decode_thumbnail
from boxloop_model.errors import ImageError, ImageUnavailableError
from boxloop_model.utils.cache import Cache

PREFETCH_TASK_COUNT = 4
POLL_SECONDS = 0.1
OUTAGE_FAILURE_COUNT = 10
MAX_CONCURRENT_DECODES = 2  # a decoded image takes up to 240 MB
# How long a finished download is kept for a caller that stopped waiting for it.
RESULT_TTL_SECONDS = 600
ERROR_TTL_SECONDS = 30
MAX_THUMBNAILS_PER_TASK = 8
NO_SOURCE_MESSAGE = "the task's data has no image address under the label config's key; add one"
log = logging.getLogger(__name__)


class ImageFile(NamedTuple):
    """An encoded image that is known to decode. It can be sent to another process."""

    key: str
    size: Size
    content: bytes

    @property
    def description(self) -> ImageDescription:
        return ImageDescription(self.key, self.size)

    def to_image(self) -> LazyImage:
        return LazyImage(self.key, self.size, partial(decode_image, self.content))


class TaskWithImages(NamedTuple):
    position: int
    """The index in the requested task ids."""
    task: Task
    images: list[LazyImage]


class ImageChangedError(ImageError):
    """The file at a task's address differs from the one that was first read."""


class ImageStore:
    """The downloads of one process. They go on after their caller has stopped waiting."""

    def __init__(self, create_downloader: Callable[[], Downloader], cache: Cache) -> None:
        """`create_downloader` is called at the first download, so that cached images need no API token."""
        self.cache = cache
        self._create_downloader = create_downloader
        self._downloader: Downloader | None = None
        self._lock = threading.Lock()
        self._decode_slots = threading.Semaphore(MAX_CONCURRENT_DECODES)
        self._downloads: dict[tuple[int, str], Future[ImageFile]] = {}
        self._expiry_times: dict[tuple[int, str], float] = {}

    def start_download(self, task_id: int, url: str) -> Future[ImageFile]:
        """Start a download, unless it is running or its result has not been collected."""
        with self._lock:
            for expired in [key for key, expiry in self._expiry_times.items() if expiry < time.monotonic()]:
                del self._downloads[expired], self._expiry_times[expired]
            if (task_id, url) not in self._downloads:
                future = self._downloads[task_id, url] = Future()
                # A daemon thread, because an executor would keep the process alive until a slow host answers.
                threading.Thread(target=self._run_download, args=(task_id, url, future), daemon=True).start()
            return self._downloads[task_id, url]

    def download(self, task_id: int, url: str, on_wait: Callable[[], None]) -> ImageFile:
        """Wait for a download. `on_wait` is called every POLL_SECONDS, and may raise to stop waiting."""
        future = self.start_download(task_id, url)
        while not wait([future], POLL_SECONDS).done:
            on_wait()
        with self._lock:
            if self._downloads.get((task_id, url)) is future:
                del self._downloads[task_id, url], self._expiry_times[task_id, url]
        return future.result()

    def start_thumbnails(self, task: Task, side_px: int) -> Future[list[Image.Image]]:
        """Start downloading a task's first images as squares of `side_px`. They bypass the cache, and evict nothing."""
        future: Future[list[Image.Image]] = Future()
        threading.Thread(target=self._run_thumbnail_downloads, args=(task, side_px, future), daemon=True).start()
        return future

    def _run_thumbnail_downloads(self, task: Task, side_px: int, future: Future[list[Image.Image]]) -> None:
        try:
            if not task.sources:
                raise ImageError(NO_SOURCE_MESSAGE)
            thumbnails = []
            for source in task.sources[:MAX_THUMBNAILS_PER_TASK]:
                content = self._fetch_image(task.id, source.url)
                with self._decode_slots:
                    thumbnails.append(decode_thumbnail(content, side_px))
        except Exception as error:
            future.set_exception(error)
        else:
            future.set_result(thumbnails)

    def _run_download(self, task_id: int, url: str, future: Future[ImageFile]) -> None:
        try:
            content = self._fetch_image(task_id, url)
            with self._decode_slots:
                size = decode_image(content).size  # decoded whole, to find a truncated file now
            file = ImageFile(compute_content_hash(content), size, content)
            self.cache.put(file.key, content)
        except Exception as error:
            self._set_expiry(task_id, url, ERROR_TTL_SECONDS)
            future.set_exception(error)
        else:
            self._set_expiry(task_id, url, RESULT_TTL_SECONDS)
            future.set_result(file)

    def _fetch_image(self, task_id: int, url: str) -> bytes:
        with self._lock:
            downloader = self._downloader = self._downloader or self._create_downloader()
        return downloader.fetch_image(task_id, url)

    def _set_expiry(self, task_id: int, url: str, ttl_seconds: float) -> None:
        with self._lock:
            self._expiry_times[task_id, url] = time.monotonic() + ttl_seconds


class TaskImages:
    """One project's images. Every ImageError, on first sight or on a later read, is recorded on its task."""

    def __init__(self, store: ImageStore, database: TaskDatabase, on_wait: Callable[[], None] = lambda: None) -> None:
        self._store = store
        self._database = database
        self._on_wait = on_wait
        self._consecutive_failures = 0

    @property
    def is_host_down(self) -> bool:
        """True after OUTAGE_FAILURE_COUNT transient errors in a row. Callers then try no further task."""
        return self._consecutive_failures >= OUTAGE_FAILURE_COUNT

    def prefetch(self, task_ids: Iterable[int]) -> None:
        """Start downloading the first image of each task that has not been read yet."""
        for task in filter(None, map(self._database.tasks.find, task_ids)):
            if task.image_descriptions is None and task.sources:
                self._store.start_download(task.id, task.sources[0].url)

    def get_images(self, task: Task) -> list[LazyImage]:
        """Return lazy images. A task that was read before is downloaded again only when its pixels are needed."""
        descriptions = task.image_descriptions or [file.description for file in self.get_files(task)]
        task = replace(task, image_descriptions=descriptions)
        return [
            LazyImage(key, size, partial(self._read_pixels, task, source, key))
            for source, (key, size) in zip(task.sources, descriptions, strict=True)
        ]

    def iterate_images(
        self, task_ids: Sequence[int], on_error: Callable[[int, ImageError], None]
    ) -> Iterator[TaskWithImages]:
        """Yield the readable tasks, while the next ones download. Once the host is down, the rest are errors."""
        for index, task_id in enumerate(task_ids):
            try:
                if self.is_host_down:
                    raise ImageUnavailableError("it was not requested, because the image host does not answer")
                if (task := self._database.tasks.find(task_id)) is None:
                    continue
                self.prefetch(task_ids[index : index + 1 + PREFETCH_TASK_COUNT])
                images = self.get_images(task)
            except ImageError as error:
                on_error(task_id, error)
            else:
                yield TaskWithImages(index, task, images)

    def get_files(self, task: Task) -> list[ImageFile]:
        if task.image_descriptions:
            pairs = zip(task.sources, task.image_descriptions, strict=True)
            return [ImageFile(key, size, self.get_content(task, source, key)) for source, (key, size) in pairs]
        with self._record_errors(task):
            if not task.sources:
                raise ImageError(NO_SOURCE_MESSAGE)
            files = [self._download(task, source) for source in task.sources]
        with suppress(sqlite3.OperationalError):  # on a full disk, pre-annotations are still served
            self._database.images.set_descriptions(task, [file.description for file in files])
        return files

    def get_content(self, task: Task, source: ImageSource, key: str) -> bytes:
        with self._record_errors(task):
            content = self._store.cache.get(key) or self._download(task, source).content
            description = (compute_content_hash(content), read_image_size(content))
        if task.image_descriptions and description not in task.image_descriptions:
            self._database.images.clear_descriptions([task.id])
            raise ImageChangedError("the file has changed since it was first read; it will be read again")
        return content

    def invalidate_uncached(self, task_ids: Iterable[int]) -> None:
        """Make the next `get_images` download those tasks whose files have left the cache."""
        tasks = filter(None, map(self._database.tasks.find, task_ids))
        is_cached = self._store.cache.has
        self._database.images.clear_descriptions(
            [t.id for t in tasks if not all(is_cached(key) for key, _ in t.image_descriptions or [])]
        )

    def _download(self, task: Task, source: ImageSource) -> ImageFile:
        try:
            file = self._store.download(task.id, source.url, self._on_wait)
        except ImageUnavailableError:
            self._consecutive_failures += 1
            raise
        self._consecutive_failures = 0
        return file

    def _read_pixels(self, task: Task, source: ImageSource, key: str) -> Image.Image:
        content = self.get_content(task, source, key)
        with self._record_errors(task):
            return decode_image(content)

    @contextmanager
    def _record_errors(self, task: Task) -> Iterator[None]:
        try:
            yield
        except ImageError as error:
            log.warning("Task %d is left out: %s.", task.id, error)
            with suppress(sqlite3.OperationalError):
                self._database.images.set_error(task, error)
            raise
