"""CPU time for one image's acquisition features, beside plain CALD: float32, five passes, no cache, a loop."""

import argparse
import tempfile
from pathlib import Path
from unittest.mock import patch

import numpy as np
import torch

from boxloop_model.detectors import create_trainer
from boxloop_model.detectors.settings import DetectorSettings
from boxloop_model.strategies import create_strategy
from boxloop_model.utils.cache import Cache, NoCache
from common import DATA_SETS, FEATURE_CACHE, CpuTimer, load_split, print_row
from reference_loops import compute_plain_cald_metric

SETTINGS = DetectorSettings(device="cpu", open_vocabulary=False)  # ranking does without it
STRATEGY_NAMES = ("cald", "default")


def measure_ranking(data_set, image_count, directory):
    train_set = load_split(data_set, "pool-10")
    model_directory = directory / "model"
    create_trainer(SETTINGS, FEATURE_CACHE).train(train_set.labels, train_set.examples).save(model_directory)
    with patch.object(torch.cpu, "get_capabilities", dict):
        plain_model = create_trainer(SETTINGS, NoCache()).load(model_directory)
    strategies = {name: create_strategy(name) for name in STRATEGY_NAMES}
    models = {name: create_trainer(SETTINGS, Cache(directory / name)).load(model_directory) for name in STRATEGY_NAMES}
    plain_timer = CpuTimer()
    timers = {(name, cache_state): CpuTimer() for name in STRATEGY_NAMES for cache_state in ("cold", "warm")}
    differences = []
    for index, example in enumerate(load_split(data_set, "validation").examples[: image_count + 1]):
        with plain_timer.measure(is_warm_up=index == 0):
            plain_metric = compute_plain_cald_metric(plain_model, example.image)
        features = {}
        for (name, _), timer in timers.items():
            with timer.measure(is_warm_up=index == 0):
                features[name] = strategies[name].assess(models[name], example.image)
        differences.append(abs(plain_metric - features["cald"]["metric"].item()))
    print_row(
        data_set,
        f"{plain_timer.seconds / image_count:.1f} s",
        *(f"{plain_timer.seconds / timer.seconds:.1f}×" for timer in timers.values()),
        f"{np.mean(differences):.3f}, at most {max(differences):.3f}",
    )


def main():
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("data_sets", nargs="*", default=DATA_SETS)
    parser.add_argument("--images", type=int, default=12)
    options = parser.parse_args()
    print_row("", "Plain", "CALD, new image", "Cached", "Default, new image", "Cached", "Difference in CALD's metric")
    for data_set in options.data_sets:
        with tempfile.TemporaryDirectory() as directory:
            measure_ranking(data_set, options.images, Path(directory))


if __name__ == "__main__":
    main()
