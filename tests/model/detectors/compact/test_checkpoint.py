from pathlib import Path

import pytest
import torch

from boxloop_model.detectors.compact import trainer
from boxloop_model.detectors.settings import DetectorSettings
from support.images import SHAPE_LABELS, create_shapes_example

PATH = Path("checkpoint.safetensors")
HEAD = "training"
BACKBONE = "training the backbone"


@pytest.fixture(scope="module")
def examples():
    return [create_shapes_example(seed) for seed in range(4)]


@pytest.fixture(autouse=True)
def shorten_training(monkeypatch):
    """To six steps for the head and two for the backbone."""
    monkeypatch.setattr(trainer, "MAX_STEP_COUNT", 8)
    monkeypatch.setattr(trainer, "MIN_STEP_COUNT", 8)


def train(examples, reports, interrupted_at=None):
    def report_progress(stage, done, total):
        reports.append((stage, done))
        if (stage, done) == interrupted_at:
            raise InterruptedError

    compact_trainer = trainer.CompactTrainer(DetectorSettings(device="cpu", image_size=96))
    return compact_trainer.train(SHAPE_LABELS, examples, (), report_progress, checkpoint_path=PATH)


def test_an_interrupted_training_repeats_no_step_and_keeps_its_weights_and_predictions(examples):
    reports = []
    for interrupted_at in ((HEAD, 4), (BACKBONE, 1)):
        with pytest.raises(InterruptedError):
            train(examples, reports, interrupted_at)
    model = train(examples, reports)
    assert [done for stage, done in reports if stage == HEAD] == [0, 1, 2, 3, 4, 4, 5, 6]
    assert [done for stage, done in reports if stage == BACKBONE] == [0, 1, 1, 2]
    assert len(model.prequential_samples) == 1

    restored_model = train(examples, reports, interrupted_at=(BACKBONE, 1))
    torch.testing.assert_close(restored_model.network.model.state_dict(), model.network.model.state_dict())


def test_a_damaged_checkpoint_or_one_of_other_annotations_is_ignored(examples):
    PATH.write_bytes(b"damaged")
    for subset in (examples, examples[1:]):
        reports = []
        with pytest.raises(InterruptedError):
            train(subset, reports, (HEAD, 1))
        assert reports == [(HEAD, 0), (HEAD, 1)]
