"""Plots the learning curves of a simulation, with their range over seeds."""

from collections import defaultdict
from collections.abc import Sequence
from pathlib import Path

import numpy as np
from matplotlib.axes import Axes
from matplotlib.figure import Figure

from boxloop_model.data.boxes import Array
from boxloop_model.simulation.replay import CurveRow

# The axis label for each key of a CurveRow.
COST_LABELS = {"images": "Images", "boxes": "Boxes", "seconds": "Modeled seconds", "actions": "Box actions"}
METRIC_LABELS = {"ap": "AP", "ap50": "AP50"}


def group_by_strategy(rows: Sequence[CurveRow], key: str) -> dict[str, Array]:
    """Return the values of `key` for each strategy, as an array of shape (seeds, budgets)."""
    values: dict[str, dict[int, list[float]]] = defaultdict(lambda: defaultdict(list))
    for row in rows:
        values[row["strategy"]][row["seed"]].append(row[key])
    return {strategy: np.array(list(values_by_seed.values())) for strategy, values_by_seed in values.items()}


def plot_curves(rows: Sequence[CurveRow], path: Path) -> None:
    """Write an image with one plot for each pair of a metric and a cost."""
    figure = Figure(figsize=(15, 7.5), layout="constrained")
    axes_grid = figure.subplots(len(METRIC_LABELS), len(COST_LABELS), sharey="row")
    for axes_row, metric_key in zip(axes_grid, METRIC_LABELS, strict=True):
        for axes, cost_key in zip(axes_row, COST_LABELS, strict=True):
            draw_curves(axes, rows, cost_key, metric_key)
    axes_grid[0, 0].legend()
    figure.suptitle("Means over seeds. Bands: lowest to highest seed. Dashed: the same images without pre-annotations.")
    figure.savefig(path, dpi=90)


def draw_curves(axes: Axes, rows: Sequence[CurveRow], cost_key: str, metric_key: str) -> None:
    """Draw each strategy's metric against its cumulative cost."""
    unaided_cost_key = f"unaided_{cost_key}"
    for strategy, metrics in group_by_strategy(rows, metric_key).items():
        mean_costs = group_by_strategy(rows, cost_key)[strategy].mean(axis=0)
        mean_metrics = metrics.mean(axis=0)
        (line,) = axes.plot(mean_costs, mean_metrics, marker="o", markersize=4, label=strategy)
        color = line.get_color()
        axes.fill_between(mean_costs, metrics.min(axis=0), metrics.max(axis=0), color=color, alpha=0.15, linewidth=0)
        if unaided_cost_key in rows[0]:
            unaided_costs = group_by_strategy(rows, unaided_cost_key)[strategy].mean(axis=0)
            axes.plot(unaided_costs, mean_metrics, "--", color=color)
    axes.set(xlabel=COST_LABELS[cost_key], ylabel=METRIC_LABELS[metric_key])
    axes.set_xlim(left=0)
    axes.grid(alpha=0.3)
