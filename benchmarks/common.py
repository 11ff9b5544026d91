"""The data sets, the feature cache, the CPU timer and the table output that the benchmarks share."""

import os
import random
import time
from collections.abc import Iterator
from contextlib import contextmanager
from dataclasses import dataclass
from functools import cache
from pathlib import Path

import platformdirs

from boxloop_model.data.coco import read_coco_dataset
from boxloop_model.data.dataset import Dataset, LabeledImage
from boxloop_model.evaluation.average_precision import ApScores, compute_ap
from boxloop_model.interfaces import DetectionModel
from boxloop_model.utils.cache import Cache

DATA_DIRECTORY = Path(os.environ.get("BOXLOOP_TEST_DATA", Path(__file__).parents[2] / "shared" / "data"))
DATA_SETS = ["bccd", "aquarium", "hit_uav"]
FEATURE_CACHE = Cache(platformdirs.user_cache_path("boxloop") / "benchmark-features")
VALIDATION_IMAGE_COUNT = 70


@cache
def load_split(data_set: str, name: str) -> Dataset:
    """Read the COCO file `name` of a data set. "validation" is a sample of the pool outside pool-100, for tuning."""
    if name != "validation":
        return read_coco_dataset(DATA_DIRECTORY / data_set / f"{name}.json", DATA_DIRECTORY / data_set / "images")
    pool = load_split(data_set, "pool")
    remaining = exclude_examples(pool.examples, load_split(data_set, "pool-100").examples)
    return Dataset(pool.labels, random.Random(0).sample(remaining, VALIDATION_IMAGE_COUNT))


def exclude_examples(examples: list[LabeledImage], excluded: list[LabeledImage]) -> list[LabeledImage]:
    excluded_keys = {example.image.key for example in excluded}
    return [example for example in examples if example.image.key not in excluded_keys]


def evaluate_model(model: DetectionModel, examples: list[LabeledImage]) -> ApScores:
    return compute_ap([example.boxes for example in examples], [model.predict(example.image) for example in examples])


def print_row(*cells: object) -> None:
    """Print one row of a Markdown table."""
    print(f"| {' | '.join(map(str, cells))} |", flush=True)


@dataclass
class CpuTimer:
    """Sums the CPU time of all threads, which other processes disturb less than the wall time."""

    seconds: float = 0.0

    @contextmanager
    def measure(self, is_warm_up: bool = False) -> Iterator[CpuTimer]:
        start_time = time.process_time()
        yield self
        if not is_warm_up:
            self.seconds += time.process_time() - start_time
