from functools import partial

import pytest
import torch

from boxloop_model.errors import BoxloopError
from boxloop_model.runtime.batching import AdaptiveBatcher, map_with_prefetch


def run_with_memory_limit(batch, max_batch_size):
    if len(batch) > max_batch_size:
        raise torch.OutOfMemoryError
    return list(batch)


def test_batch_size_halves_until_the_batch_fits():
    batcher = AdaptiveBatcher(8)
    assert batcher.map(partial(run_with_memory_limit, max_batch_size=3), range(5)) == [[0, 1], [2, 3], [4]]
    with pytest.raises(BoxloopError, match="out of memory with a batch of one image"):
        batcher.map(partial(run_with_memory_limit, max_batch_size=0), range(5))


def test_prefetching_keeps_the_order_and_reads_exactly_buffer_size_items_ahead():
    """In training, shuffling and augmentation share one random generator, so the read-ahead affects the model."""
    items = iter(range(10))
    results = map_with_prefetch(str, items, buffer_size=3)
    assert [next(results), next(results)] == ["0", "1"]
    assert next(items) == 5
    assert list(results) == ["2", "3", "4", "6", "7", "8", "9"]
