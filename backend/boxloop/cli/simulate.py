"""`boxloop simulate`: compares strategies on a labeled data set."""

import json
import sys
from collections.abc import Iterator, Mapping, Sequence
from itertools import pairwise
from pathlib import Path

import numpy as np

from boxloop.cli.echo import Echo
from boxloop.cli.progress import show_progress_bars
from boxloop.cli.simulation_data import SimulationData, read_simulation_data
from boxloop.cli.trainer_factory import create_cached_trainer
from boxloop.cli.unused_settings import check_training_settings
from boxloop.settings import Settings
from boxloop_model.data.shapes import Shape
from boxloop_model.detectors.settings import DetectorSettings
from boxloop_model.errors import BoxloopError
from boxloop_model.simulation.plots import group_by_strategy, plot_curves
from boxloop_model.simulation.replay import CurveRow, Replay
from boxloop_model.strategies import DEFAULT_STRATEGY, create_strategy
from boxloop_model.strategies.interface import Strategy, StrategySettings
from boxloop_model.utils.files import write_atomically
from boxloop_model.utils.progress import ProgressCallback, Stage

CURVES_FILE = "curves.json"
PLOT_FILE = "curves.png"
AP_HEADINGS = {"ap": "AP at", "mask_ap": "Mask AP at"}


def run_simulation(
    settings: Settings,
    source: Path,
    strategy_names: Sequence[str],
    budget_text: str,
    seed_count: int,
    output_directory: Path,
    echo: Echo,
    image_directory: Path | None = None,
    shape: Shape = Shape.BOX,
) -> None:
    """Replay each strategy with `seed_count` seeds from `settings.seed` on, and write the learning curves."""
    budgets = parse_budgets(budget_text)
    strategy_settings = StrategySettings.model_validate(settings.model_dump())
    strategies = {name: create_strategy(name, strategy_settings) for name in strategy_names}
    with show_progress_bars() as report_progress:
        data = read_simulation_data(source, report_progress, image_directory, shape)
    for message in data.messages:
        echo(message)
    pool_size = len(data.pool.examples)
    if budgets[-1] > pool_size:
        raise BoxloopError(
            f"The pool of {source} has {pool_size} images, but --budgets goes up to {budgets[-1]}. "
            f"Lower it to at most {pool_size}."
        )
    for line in check_training_settings(settings, budgets[-1], strategy_names):
        echo(line)

    rows: list[CurveRow] = []
    with show_progress_bars() as report_progress:
        output_directory.mkdir(parents=True, exist_ok=True)
        row_count = seed_count * len(strategies) * len(budgets)
        report_progress(Stage.SIMULATING, 0, row_count)
        for seed in range(settings.seed, settings.seed + seed_count):
            replay = _create_replay(settings, seed, data, output_directory / "rounds", report_progress)
            for row in _replay_strategies(replay, strategies, budgets):
                rows.append(row)
                report_progress(Stage.SIMULATING, len(rows), row_count)
                if not sys.stderr.isatty():
                    echo(f"{row['strategy']}, seed {seed}, {row['images']} images: AP {row['ap']:.1f}")

    json_lines = ",\n".join(json.dumps(row) for row in rows)
    write_atomically(output_directory / CURVES_FILE, f"[\n{json_lines}\n]\n".encode())
    plot_curves(rows, output_directory / PLOT_FILE)
    for key, heading in AP_HEADINGS.items():
        if key in rows[0]:
            for line in _format_ap_table(rows, budgets, key, heading):
                echo(line)
    echo(f"Wrote {CURVES_FILE} and {PLOT_FILE} to {output_directory}.")


def parse_budgets(text: str) -> list[int]:
    """Parse comma-separated image counts, which must be positive and strictly increasing."""
    try:
        budgets = [int(part) for part in text.split(",")]
    except ValueError:
        budgets = []
    if not budgets or any(budget <= previous for previous, budget in pairwise([0, *budgets])):
        raise BoxloopError(f"--budgets must be rising numbers of labeled images, such as 10,20,40, but is {text!r}.")
    return budgets


def _create_replay(
    settings: Settings, seed: int, data: SimulationData, cache_directory: Path, report_progress: ProgressCallback
) -> Replay:
    from boxloop_model.detectors.segmentation.trainer import TwoStageTrainer

    settings = settings.model_copy(update={"seed": seed})
    registry = create_cached_trainer(settings)
    trainer = TwoStageTrainer(registry, registry.region_trainer)
    settings_json = DetectorSettings.model_validate(settings.model_dump()).model_dump_json()
    return Replay(
        data.pool, data.test, trainer, settings_json, seed, settings.shortlist, cache_directory, report_progress
    )


def _replay_strategies(
    replay: Replay, strategies: Mapping[str, Strategy], budgets: Sequence[int]
) -> Iterator[CurveRow]:
    for name, strategy in strategies.items():
        includes_random_samples = name.lower() == DEFAULT_STRATEGY
        for row in replay.run(strategy, budgets, includes_random_samples):
            yield {"strategy": name, **row}


def _format_ap_table(rows: list[CurveRow], budgets: Sequence[int], key: str, heading: str) -> Iterator[str]:
    """Yield a header, and a line per strategy with its mean AP over the seeds at each budget."""
    aps_by_strategy = group_by_strategy(rows, key)
    name_width = max(len(name) for name in [heading, *aps_by_strategy])
    yield heading.ljust(name_width) + "".join(f"{budget:>8}" for budget in budgets)
    for name, aps in aps_by_strategy.items():
        yield name.ljust(name_width) + "".join(f"{ap:8.1f}" for ap in np.mean(aps, axis=0))
