import os

import numpy as np
import pytest

from boxloop_model.utils.cache import Cache, NoCache


def test_cache_stays_within_its_limit_and_evicts_the_least_recently_used_entry(tmp_path):
    cache = Cache(tmp_path, limit_bytes=10_000)
    for index in range(30):
        cache.put(str(index), np.random.default_rng(index).bytes(1000))
        for path in tmp_path.glob("*/*"):  # the file system's clock is too coarse to order these writes
            os.utime(path, (0, path.stat().st_mtime - 10))
        assert cache.get("0")
        assert sum(path.stat().st_size for path in tmp_path.glob("*/*")) <= 10_000
    assert cache.get("29")
    assert cache.get("1") is None


@pytest.mark.parametrize("corrupt", [lambda stored: stored[:-1], lambda stored: b"", lambda stored: bytes(len(stored))])
def test_corrupt_entry_reads_as_missing(tmp_path, corrupt):
    Cache(tmp_path).put("key", b"content")
    (path,) = tmp_path.glob("*/*")
    path.write_bytes(corrupt(path.read_bytes()))
    assert Cache(tmp_path).get("key") is None


def test_no_cache_stores_nothing():
    cache = NoCache()
    cache.put("key", b"content")
    assert not cache.has("key")
    assert cache.get("key") is None
