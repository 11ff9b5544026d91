"""A size-bounded store of bytes on disk that several processes can share."""

import hashlib
import os
import shutil
import zlib
from contextlib import suppress
from pathlib import Path
from typing import NamedTuple

from boxloop_model.utils.files import write_atomically

CHECKSUM_BYTES = 4
RESERVE_BYTES = 300 * 10**6
"""The free disk space that the cache leaves to data that cannot be recomputed."""
HEADROOM_FRACTION = 0.05
"""The fraction of the size limit that is written between two scans of the directory."""


class _CacheFile(NamedTuple):
    last_used_ns: int
    byte_count: int
    path: Path


class Cache:
    """A key-value store that evicts the least recently used entries. A corrupt entry reads as a missing one.

    If `directory` is None, the cache is disabled and stores nothing.
    """

    def __init__(self, directory: Path | None, limit_bytes: int = 10 * 10**9) -> None:
        self._directory = directory
        self._limit_bytes = limit_bytes
        self._headroom_bytes = 0.0

    def get(self, key: str) -> bytes | None:
        if self._directory is None:
            return None
        path = _get_entry_path(self._directory, key)
        try:
            stored = path.read_bytes()
            os.utime(path)  # eviction goes by the modification time
        except FileNotFoundError:
            return None
        content = stored[CHECKSUM_BYTES:]
        return content if stored[:CHECKSUM_BYTES] == _compute_checksum(content) else None

    def has(self, key: str) -> bool:
        return self._directory is not None and _get_entry_path(self._directory, key).exists()

    def put(self, key: str, content: bytes) -> None:
        """Store `content`, unless the disk has less than RESERVE_BYTES free."""
        if self._directory is None:
            return
        with suppress(FileNotFoundError):
            if shutil.disk_usage(self._directory).free < RESERVE_BYTES:
                return
        write_atomically(_get_entry_path(self._directory, key), _compute_checksum(content) + content, durable=False)
        self._headroom_bytes -= len(content)
        if self._headroom_bytes < 0:
            _evict_entries(self._directory, target_bytes=self._limit_bytes * (1 - HEADROOM_FRACTION))
            self._headroom_bytes = self._limit_bytes * HEADROOM_FRACTION


class NoCache(Cache):
    """A disabled cache, for images that are processed only once."""

    def __init__(self) -> None:
        super().__init__(directory=None)


def _get_entry_path(directory: Path, key: str) -> Path:
    name = hashlib.sha256(key.encode()).hexdigest()
    return directory / name[:2] / name


def _evict_entries(directory: Path, target_bytes: float) -> None:
    """Delete the least recently used entries until the others take at most `target_bytes`."""
    files = []
    for path in directory.glob("??/*"):
        with suppress(FileNotFoundError):  # another process may be evicting too
            status = path.stat()
            files.append(_CacheFile(status.st_mtime_ns, status.st_size, path))
    excess_bytes = sum(file.byte_count for file in files) - target_bytes
    for file in sorted(files):
        if excess_bytes <= 0:
            break
        file.path.unlink(missing_ok=True)
        excess_bytes -= file.byte_count


def _compute_checksum(content: bytes) -> bytes:
    return zlib.crc32(content, 1).to_bytes(CHECKSUM_BYTES)
