from dataclasses import replace
from pathlib import Path

import pytest

from boxloop_model.data.boxes import Boxes
from boxloop_model.data.dataset import Dataset
from boxloop_model.simulation.replay import Replay
from boxloop_model.strategies import create_strategy
from boxloop_model.utils.progress import Stage, ignore_progress
from support.images import SHAPE_LABELS, create_shapes_example

EXAMPLES = [create_shapes_example(seed) for seed in range(8)]


def create_replay(examples, trainer, directory, report_progress=ignore_progress):
    return Replay(
        pool=Dataset(SHAPE_LABELS, examples),
        test_set=Dataset(SHAPE_LABELS, [create_shapes_example(100)]),
        trainer=trainer,
        trainer_settings="low step count",
        seed=0,
        candidate_pool_size=2000,
        directory=Path(directory),
        report_progress=report_progress,
    )


class EvaluationCounter:
    """A progress callback that counts the evaluations, and optionally interrupts one at its start."""

    def __init__(self, interrupt_at=None):
        self.count = 0
        self._interrupt_at = interrupt_at

    def __call__(self, stage, done, total):
        if stage == Stage.SCORING and done == 0:
            self.count += 1
            if self.count == self._interrupt_at:
                raise KeyboardInterrupt


def test_interrupted_run_resumes_with_the_same_rows(low_step_trainer):
    def run_replay(directory, report_progress=ignore_progress):
        replay = create_replay(EXAMPLES, low_step_trainer, directory, report_progress)
        return list(replay.run(create_strategy("default"), [2, 3], with_random_samples=True))

    with pytest.raises(KeyboardInterrupt):
        run_replay("interrupted", EvaluationCounter(interrupt_at=2))
    resumed_evaluations = EvaluationCounter()
    assert run_replay("interrupted", resumed_evaluations) == run_replay("uninterrupted")
    assert resumed_evaluations.count == 1


def test_selection_does_not_depend_on_the_boxes_of_unlabeled_images(low_step_trainer):
    def list_selections(examples):
        replay = create_replay(examples, low_step_trainer, "rounds")
        return [row["picked"] for row in replay.run(create_strategy("default"), [1, 2], with_random_samples=False)]

    pool = EXAMPLES[:6]
    expected = list_selections(pool)
    (labeled_index,) = expected[0]
    wrong_boxes = Boxes.from_classes([0, 0, 50, 50], [0], 3)
    corrupted_pool = [replace(example, boxes=wrong_boxes) for example in pool]
    corrupted_pool[labeled_index] = pool[labeled_index]
    assert list_selections(corrupted_pool) == expected
