"""Input prefetching in threads, and batch sizes that adapt to the GPU's memory."""

import os
from collections.abc import Callable, Iterable, Iterator, Sequence
from concurrent.futures import ThreadPoolExecutor
from itertools import batched

import torch

from boxloop_model.errors import BoxloopError

PREFETCH_THREAD_COUNT = min(12, os.process_cpu_count() or 1)


def map_with_prefetch[Item, Result](
    function: Callable[[Item], Result], items: Iterable[Item], buffer_size: int
) -> Iterator[Result]:
    """Yield `function(item)` for each item in order, while threads compute up to `buffer_size` later results."""
    with ThreadPoolExecutor(PREFETCH_THREAD_COUNT) as executor:
        yield from executor.map(function, items, buffersize=buffer_size)


class AdaptiveBatcher:
    """Halves `batch_size` whenever the GPU runs out of memory, and keeps the lower value for later calls."""

    def __init__(self, batch_size: int) -> None:
        self.batch_size = batch_size

    def map[Item, Result](self, function: Callable[[Sequence[Item]], Result], items: Sequence[Item]) -> list[Result]:
        """Split `items` into batches, and return the result of `function` for each batch."""

        def run_batches() -> list[Result]:
            return [function(batch) for batch in batched(items, self.batch_size, strict=False)]

        return self.retry_on_out_of_memory(run_batches)

    def retry_on_out_of_memory[Result](self, function: Callable[[], Result]) -> Result:
        """Call `function` until it fits in memory. It must read `batch_size` on each call and be safe to restart."""
        while True:
            try:
                return function()
            except torch.OutOfMemoryError as error:
                if self.batch_size == 1:
                    raise BoxloopError(
                        "The GPU ran out of memory with a batch of one image. Free its memory, "
                        "lower BOXLOOP_IMAGE_SIZE, or set BOXLOOP_DEVICE=cpu."
                    ) from error
            self.batch_size //= 2
            # The failed call's tensors are released only after the `except` block, with the traceback.
            torch.cuda.empty_cache()
