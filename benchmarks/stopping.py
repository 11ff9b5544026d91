"""How often the expected gain in AP held, in the runs that ordering.py has stored in a directory.

The estimate has what a young project has: each model's prequential score. It is compared with the gain that up to 100
more labeled images then gave on the test file.
"""

import argparse
import json
from collections import defaultdict
from itertools import groupby
from pathlib import Path
from typing import NamedTuple

import numpy as np

from boxloop_model.analysis.learning_curve import CurvePoint, ExpectedGain, extrapolate_learning_curve
from boxloop_model.detectors import create_trainer
from boxloop_model.detectors.settings import DetectorSettings
from boxloop_model.evaluation.comparison import evaluate_prequential
from boxloop_model.simulation.replay import Replay
from boxloop_model.utils.progress import ignore_progress
from common import DATA_SETS, FEATURE_CACHE, load_split, print_row
from ordering import TRAINING_SCALE

ADDITIONAL_IMAGE_COUNT = 100


class GainEstimate(NamedTuple):
    image_count: int
    expected: ExpectedGain
    actual: float


def iterate_estimates(data_set, rows, rounds_directory):
    """Yield an estimate for each round but the last of one run, if there is enough data for one."""
    settings = DetectorSettings(effort=TRAINING_SCALE, seed=rows[0]["seed"])
    replay = Replay(
        load_split(data_set, "pool"),
        load_split(data_set, "test"),
        create_trainer(settings, FEATURE_CACHE),
        settings.model_dump_json(),
        settings.seed,
        0,
        rounds_directory,
        ignore_progress,
    )
    budgets = [row["images"] for row in rows]
    aps = [row["ap"] for row in rows]
    curve = []
    for round_count, row in enumerate(rows[:-1], start=1):
        model = replay.load_model([each["picked"] for each in rows[:round_count]])
        result = evaluate_prequential(*model.get_prequential_predictions())
        if result is None:
            continue
        curve.append(CurvePoint(row["images"], result.scores.ap, result.standard_error))
        later_count = min(row["images"] + ADDITIONAL_IMAGE_COUNT, budgets[-1])
        if expected := extrapolate_learning_curve(curve, later_count - row["images"], same_images=False):
            later_ap = np.interp(np.log(later_count), np.log(budgets), aps)
            yield GainEstimate(row["images"], expected, later_ap - row["ap"])


def report_estimates(data_set, directory):
    estimates_by_count = defaultdict(list)
    for path in sorted(directory.glob("*/curves.json")):
        for _, rows in groupby(json.loads(path.read_text()), key=lambda row: row["strategy"]):
            for estimate in iterate_estimates(data_set, list(rows), path.parent / "rounds"):
                estimates_by_count[estimate.image_count].append(estimate)
    for image_count, estimates in sorted(estimates_by_count.items()):
        inside_count = sum(each.expected.low <= each.actual <= each.expected.high for each in estimates)
        mean = ExpectedGain(*np.mean([each.expected for each in estimates], axis=0))
        print_row(
            data_set,
            image_count,
            f"{inside_count} of {len(estimates)}",
            f"{mean.likely:+.1f} ({mean.low:.1f} to {mean.high:.1f})",
            f"{np.mean([each.actual for each in estimates]):+.1f}",
        )


def main():
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("directory", type=Path)
    options = parser.parse_args()
    print_row("Data set", "Labeled images", "Inside the range", "Mean estimate", "Mean actual gain")
    for data_set in DATA_SETS:
        report_estimates(data_set, options.directory / data_set)


if __name__ == "__main__":
    main()
