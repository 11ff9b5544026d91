"""Runs `boxloop simulate` on each data set, and compares each strategy with random order.

With `--proxy`, the same replay runs in this process with the detector of proxy_detector.py, in seconds per run. Each
seed then draws its own pool, and a strategy can have settings, as in `cald,cald_beta=1.1`.
"""

import argparse
import json
import os
import random
import subprocess
import sys
import tempfile
from concurrent.futures import ThreadPoolExecutor
from functools import cache
from pathlib import Path

import numpy as np
from matplotlib.figure import Figure

from boxloop_model.data.coco import read_coco_dataset
from boxloop_model.data.dataset import Dataset
from boxloop_model.evaluation.corrections import DRAW_ACTIONS
from boxloop_model.simulation.plots import draw_curves, group_by_strategy
from boxloop_model.simulation.replay import Replay
from boxloop_model.strategies import DEFAULT_STRATEGY, create_strategy
from boxloop_model.strategies.expected_actions import IMAGE_ACTIONS
from boxloop_model.strategies.interface import StrategySettings
from boxloop_model.utils.progress import ignore_progress
from common import DATA_DIRECTORY, DATA_SETS, print_row
from proxy_detector import ProxyTrainer
from proxy_features import BACKBONES, CellFeatures

BUDGETS = (11, 21, 41, 81, 160)  # each less than twice the last, so that it is a warm start, as in a live project
TRAINING_SCALE = 0.35
MAX_POOL_FRACTION = 0.8  # with --proxy, so that the seeds' pools differ
BASELINE_COST_KEYS = {"images": "images", "boxes": "boxes", "actions": "unaided_actions"}
"""For each cost of a strategy, the cost of random order that it is compared with."""


def interpolate_cost(target_ap, costs, aps):
    """Return the cost at which `target_ap` is reached, or NaN. Between budgets, AP is linear in the log of the cost."""
    return np.exp(np.interp(target_ap, np.maximum.accumulate(aps), np.log(costs), right=np.nan))


def report_strategy(data_set, strategy, rows):
    def get_means(key, name):
        """Return the mean over seeds, shape (budgets,)."""
        return group_by_strategy(rows, key)[name].mean(axis=0)

    aps = group_by_strategy(rows, "ap")[strategy]
    mean_aps = aps.mean(axis=0)
    standard_errors = aps.std(axis=0, ddof=1) / len(aps) ** 0.5
    cells = [f"{mean:.1f} ± {error:.1f}" for mean, error in zip(mean_aps, standard_errors, strict=True)]
    cells.append(", ".join(f"{gain:+.1f}" for gain in get_means("ap50", strategy) - get_means("ap50", "random")))
    for cost_key, baseline_key in BASELINE_COST_KEYS.items():
        cost = interpolate_cost(get_means("ap", "random")[-1], get_means(cost_key, strategy), mean_aps)
        cells.append("not reached" if np.isnan(cost) else f"{cost / get_means(baseline_key, 'random')[-1]:.0%}")
    print_row(data_set, strategy, *cells)


def compute_mean_gap(costs, aps, baseline_costs, baseline_aps):
    """Return the mean distance between two learning curves, over the range of log cost that both cover."""
    grid = np.linspace(*np.log([max(costs[0], baseline_costs[0]), min(costs[-1], baseline_costs[-1])]))
    return np.mean(np.interp(grid, np.log(costs), aps) - np.interp(grid, np.log(baseline_costs), baseline_aps))


def report_paired_gains(data_set, strategy, rows):
    """Compare each seed's curve with random order's for the same seed."""
    rows = [row | {"work": row["lenient_actions"] + IMAGE_ACTIONS * row["images"]} for row in rows]
    cells = []
    for metric, cost_key in (("ap", "images"), ("ap", "boxes"), ("ap", "work"), ("ap50", "images")):
        costs = {name: values.clip(1) for name, values in group_by_strategy(rows, cost_key).items()}
        aps = group_by_strategy(rows, metric)
        gains = list(map(compute_mean_gap, costs[strategy], aps[strategy], costs["random"], aps["random"], strict=True))
        cells.append(f"{np.mean(gains):+.1f} ± {np.std(gains, ddof=1) / len(gains) ** 0.5:.1f}")
    final = {key: group_by_strategy(rows, key)[strategy][:, -1].mean() for key in ("ap", "boxes", "lenient_actions")}
    saved_fraction = 1 - final["lenient_actions"] / (DRAW_ACTIONS * final["boxes"])
    missing_classes = group_by_strategy(rows, "missing_classes")[strategy].mean(axis=0)
    cells += [f"{final['ap']:.1f}", f"{final['boxes']:.0f}", f"{saved_fraction:.0%}"]
    print_row(data_set, strategy, *cells, ", ".join(f"{count:.1f}" for count in missing_classes))


def link_data_set(source_directory, options):
    """Link the selected pool and test files under the names that `simulate` expects, and return their directory."""
    directory = options.out / source_directory.name
    directory.mkdir(parents=True, exist_ok=True)
    for name, target in {"images": "images", "pool.json": options.pool, "test.json": options.test}.items():
        (directory / name).unlink(missing_ok=True)
        (directory / name).symlink_to((source_directory / target).resolve())
    return directory


def run_simulation(directory, seed, options):
    output_directory = directory / str(seed)
    command = [sys.executable, "-m", "boxloop", "simulate", directory, "--out", output_directory, "--seeds", "1"]
    command += [f"--strategy={name}" for name in [*options.strategies, "random"]]
    command += ["--budgets", ",".join(map(str, options.budgets))]
    settings = {"BOXLOOP_SEED": str(seed), "BOXLOOP_EFFORT": str(options.effort)}
    subprocess.run(command, check=True, env=os.environ | settings)
    return json.loads((output_directory / "curves.json").read_text())


@cache
def load_proxy_inputs(directory, backbone):
    pool, test_set = (read_coco_dataset(directory / name, directory / "images") for name in ("pool.json", "test.json"))
    return pool, test_set, CellFeatures(backbone, [example.image for example in pool.examples])


def run_proxy_simulation(directory, seed, options):
    """Each strategy's rows are stored. Delete them after a change of the code or of the other options."""
    pool, test_set, features = load_proxy_inputs(directory, options.proxy)
    sample_size = min(options.pool_size, round(MAX_POOL_FRACTION * len(pool.examples)))
    pool = Dataset(pool.labels, random.Random(seed).sample(pool.examples, sample_size))
    rows = []
    with tempfile.TemporaryDirectory() as rounds_directory:
        trainer = ProxyTrainer(features, seed)
        replay = Replay(pool, test_set, trainer, "", seed, sample_size, Path(rounds_directory), ignore_progress)
        for specification in [*options.strategies, "random"]:
            path = directory / f"{options.proxy}-{seed}-{specification.replace('/', '-')}.json"
            if not path.exists():
                name, *assignments = specification.split(",")
                settings = StrategySettings.model_validate(dict(each.split("=") for each in assignments))
                curve = replay.run(create_strategy(name, settings), options.budgets, name == DEFAULT_STRATEGY)
                path.write_text(json.dumps(list(curve)))
            rows += [row | {"strategy": specification} for row in json.loads(path.read_text())]
    return rows


def plot_curves(rows_by_data_set, path):
    figure = Figure(figsize=(12, 3 * len(rows_by_data_set)), layout="constrained")
    grid = figure.subplots(len(rows_by_data_set), len(BASELINE_COST_KEYS), squeeze=False)
    for axes_row, (data_set, rows) in zip(grid, rows_by_data_set.items(), strict=True):
        for axes, cost_key in zip(axes_row, BASELINE_COST_KEYS, strict=True):
            draw_curves(axes, rows, cost_key, "ap")
            axes.set_title(data_set)
    figure.axes[0].legend()
    figure.savefig(path, dpi=80)


def main():
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("data_sets", nargs="*", default=DATA_SETS, help="names, or absolute paths of directories")
    parser.add_argument("--pool", default="pool.json")
    parser.add_argument("--test", default="test.json")
    parser.add_argument("--strategies", nargs="+", default=["default"])
    parser.add_argument("--budgets", nargs="+", type=int, default=BUDGETS)
    parser.add_argument("--effort", type=float, default=TRAINING_SCALE)
    parser.add_argument("--proxy", choices=BACKBONES, help="the detector whose frozen features the proxy uses")
    parser.add_argument("--pool-size", type=int, default=140, help="the most images that a seed draws with --proxy")
    parser.add_argument("--seeds", type=int, default=5)
    parser.add_argument("--jobs", type=int, default=1, help="concurrent runs; set OMP_NUM_THREADS to match")
    parser.add_argument("--out", type=Path, required=True, help="a directory, from which a rerun resumes")
    options = parser.parse_args()
    directories = [link_data_set(DATA_DIRECTORY / name, options) for name in options.data_sets]
    if options.proxy and options.jobs > 1:
        parser.error(f"--proxy seeds PyTorch's global generator, so --jobs must be 1, not {options.jobs}")
    simulate = run_proxy_simulation if options.proxy else run_simulation
    futures = {}
    with ThreadPoolExecutor(options.jobs) as executor:
        for seed in range(options.seeds):
            for directory in directories:
                futures[directory.name, seed] = executor.submit(simulate, directory, seed, options)
    rows_by_data_set = {}
    for (data_set, _), future in futures.items():
        rows_by_data_set.setdefault(data_set, []).extend(future.result())
    print_row(
        "Data set", "Order", "AP by budget", "AP50 over random", "To random's last AP: images", "Boxes", "Actions"
    )
    for data_set, rows in rows_by_data_set.items():
        for strategy in group_by_strategy(rows, "ap"):
            report_strategy(data_set, strategy, rows)
    gain_headings = ("AP gained at equal images", "Boxes", "Work", "AP50 at equal images")
    print_row("Data set", "Order", *gain_headings, "Last AP", "Boxes", "Actions saved", "Missing classes by budget")
    for data_set, rows in rows_by_data_set.items():
        for strategy in group_by_strategy(rows, "ap"):
            report_paired_gains(data_set, strategy, rows)
    plot_curves(rows_by_data_set, options.out / "ordering.png")


if __name__ == "__main__":
    main()
