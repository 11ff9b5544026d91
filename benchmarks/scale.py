"""Training time from 100 to 1,000 labeled images, and a process's peak memory with 5,000.

The images beyond the first 100 are copies under other keys. Each is held in memory separately, but its features come
from the original's cache entry. So the times leave out encoding, which is the same for every image.
"""

import re
import resource
import sys
import tempfile
import time
from dataclasses import replace
from itertools import count, islice
from pathlib import Path

from boxloop_model.detectors import create_trainer
from boxloop_model.detectors.settings import DetectorSettings
from boxloop_model.utils.cache import Cache
from boxloop_model.utils.progress import Stage
from common import CpuTimer, load_split


class CopyAwareCache(Cache):
    """Reads the original's entry for a copy, whose key has the suffix ~N."""

    def get(self, key):
        return super().get(re.sub(r"~\d+", "", key))


def iterate_with_copies(examples):
    yield from examples
    for copy_index in count():
        for example in examples:
            yield replace(example, image=replace(example.image, key=f"{example.image.key}~{copy_index}"))


def repeat_examples(examples, example_count):
    return list(islice(iterate_with_copies(examples), example_count))


def measure_training(trainer, train_set, example_count):
    stage_start_times = {}

    def record_stage(stage, done, total):
        stage_start_times.setdefault(stage, time.process_time())

    model = trainer.train(train_set.labels, repeat_examples(train_set.examples, example_count), (), record_stage)
    scratch_seconds = time.process_time() - stage_start_times[Stage.TRAINING]
    with CpuTimer().measure() as warm_start:
        trainer.train(train_set.labels, repeat_examples(train_set.examples, example_count + 5), [model])
    print(f"{example_count} images: from scratch {scratch_seconds:.0f} s, five more {warm_start.seconds:.1f} s")


def measure_peak_memory(cache, train_set):
    """Few steps are enough here, because the earlier runs in this process have set the peak of a long training."""
    examples = repeat_examples(train_set.examples, 5000)
    model = create_trainer(DetectorSettings(device="cpu", effort=0.05), cache).train(train_set.labels, examples)
    for example in examples:
        model.predict(example.image)
    bytes_per_unit = 1 if sys.platform == "darwin" else 1024
    peak_bytes = resource.getrusage(resource.RUSAGE_SELF).ru_maxrss * bytes_per_unit
    print(f"Peak memory after training on and predicting 5,000 images: {peak_bytes / 10**9:.2f} GB (target: 4)")


def main():
    train_set = load_split("aquarium", "pool-100")
    with tempfile.TemporaryDirectory() as directory:
        cache = CopyAwareCache(Path(directory))
        trainer = create_trainer(DetectorSettings(device="cpu"), cache)
        for example_count in (100, 1000):
            measure_training(trainer, train_set, example_count)
        measure_peak_memory(cache, train_set)


if __name__ == "__main__":
    main()
