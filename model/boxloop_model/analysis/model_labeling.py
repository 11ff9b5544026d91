"""Leaving tasks to the model: the rule that selects them, and how often a selected task is wholly right."""

from collections.abc import Sequence
from dataclasses import dataclass
from typing import NamedTuple

from boxloop_model.data.boxes import Boxes
from boxloop_model.evaluation.corrections import LENIENT_ACCEPTED_IOU, count_corrections

CONFIDENCE_LEVEL = 0.95


class SampleTask(NamedTuple):
    """A labeled task on which the model was not trained."""

    predictions: Sequence[Boxes]
    """The pre-annotations of each image, by descending confidence."""
    ground_truths: Sequence[Boxes]


@dataclass(frozen=True)
class Proportion:
    """A fraction of a sample, with its Clopper-Pearson interval at CONFIDENCE_LEVEL."""

    count: int
    fraction: float
    low: float
    high: float


@dataclass(frozen=True)
class LabelingRates:
    """The field names of this class and of Proportion are stored, and are keys of `boxloop estimate --json`."""

    min_confidence: float
    selected: Proportion
    """Of all tasks, those that `is_task_selected`."""
    right: Proportion
    """Of all tasks, those that are selected and wholly right."""
    precision: Proportion | None
    """Of the selected tasks, those that are wholly right. None if no task is selected."""


def is_task_selected(predictions: Sequence[Boxes], min_confidence: float) -> bool:
    """Return whether a task's images have pre-annotations, all with at least `min_confidence`.

    A task with a less confident box is omitted as a whole: without that box, its object would be taught as background.
    """
    return any(map(len, predictions)) and all((boxes.confidences >= min_confidence).all() for boxes in predictions)


def estimate_labeling_rates(sample: Sequence[SampleTask], min_confidences: Sequence[float]) -> list[LabelingRates]:
    """Return the rates at each of `min_confidences`. `sample` is a random sample, and not empty."""
    right_flags = [_is_wholly_right(task) for task in sample]
    rates = []
    for min_confidence in min_confidences:
        pairs = zip(sample, right_flags, strict=True)
        selected_flags = [is_right for task, is_right in pairs if is_task_selected(task.predictions, min_confidence)]
        selected_count = len(selected_flags)
        right_count = sum(selected_flags)
        rates.append(
            LabelingRates(
                min_confidence,
                selected=_estimate_proportion(selected_count, len(sample)),
                right=_estimate_proportion(right_count, len(sample)),
                precision=_estimate_proportion(right_count, selected_count) if selected_count else None,
            )
        )
    return rates


def _is_wholly_right(task: SampleTask) -> bool:
    """Return whether no box needs to be drawn, deleted, relabeled or moved."""
    pairs = zip(task.predictions, task.ground_truths, strict=True)
    return not any(count_corrections(*pair, LENIENT_ACCEPTED_IOU)["actions"] for pair in pairs)


def _estimate_proportion(count: int, total_count: int) -> Proportion:
    from scipy.stats import binomtest  # on first use, since importing it takes a second

    low, high = binomtest(count, total_count).proportion_ci(CONFIDENCE_LEVEL, method="exact")
    return Proportion(count, round(count / total_count, 4), round(float(low), 4), round(float(high), 4))
