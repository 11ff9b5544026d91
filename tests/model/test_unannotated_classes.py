"""An image that was annotated before a class existed is no negative for that class, in any package."""

import random
from dataclasses import replace
from types import SimpleNamespace

import numpy as np
import pytest
import torch

from boxloop_model.analysis.label_audit import find_label_issues, predict_out_of_fold
from boxloop_model.data.boxes import Boxes
from boxloop_model.data.dataset import LabeledImage
from boxloop_model.data.images import LazyImage, compute_content_hash
from boxloop_model.detectors.quick import network as network_module
from boxloop_model.detectors.quick.heads import dense_training
from boxloop_model.detectors.quick.heads.dense import DenseOutput
from boxloop_model.detectors.quick.heads.dense_loss import compute_dense_loss
from boxloop_model.detectors.quick.network import QuickNetwork
from boxloop_model.detectors.quick.samples import create_training_samples, split_into_tiles
from boxloop_model.detectors.quick.warm_starts import _has_undertrained_class
from boxloop_model.evaluation.comparison import Evaluator
from boxloop_model.features.tiling import TilingConfig
from boxloop_model.strategies import create_strategy
from boxloop_model.strategies.hybrid import compute_foreground_weights
from boxloop_model.utils.progress import ignore_progress
from support.images import SHAPE_LABELS, create_shapes_example

NEW_CLASS = 2
UNANNOTATED = frozenset({NEW_CLASS})
OBJECTS = Boxes.from_classes([(10, 10, 50, 50), (100, 20, 150, 70)], [0, NEW_CLASS], 3)


def create_example(index, boxes=OBJECTS):
    return LabeledImage(LazyImage(str(index), (200, 100), None), boxes)


def remove_new_class(example, unannotated_classes=UNANNOTATED):
    return LabeledImage(example.image, example.boxes[example.boxes.classes != NEW_CLASS], unannotated_classes)


class PerfectModel:
    batch_size = 1
    labels = SHAPE_LABELS

    def prefetch(self, images):
        pass

    def predict(self, image):
        return OBJECTS.scale_scores(0.9)

    def compute_name_scores(self, image):
        return None

    def compute_embeddings(self, image, boxes):
        return np.ones(4), np.ones((len(boxes), 4))


def test_fingerprint_changes_only_with_unannotated_classes():
    example = create_example(7, OBJECTS[:1])
    assert example.fingerprint == compute_content_hash(b"7 [([10.0, 10.0, 50.0, 50.0], 0)]")  # as in release 0.2.2
    assert remove_new_class(example).fingerprint != example.fingerprint
    assert replace(example, unannotated_classes=frozenset({0, 1})).unannotated_classes == {1}  # class 0 has a box


def test_tiles_keep_unannotated_classes():
    example = LabeledImage(LazyImage("large", (2000, 2000), None), OBJECTS[:1], UNANNOTATED)
    tiles = split_into_tiles(example, TilingConfig(tile_scale=3))
    assert len(tiles) > 1
    assert {tile.unannotated_classes for tile in tiles} == {UNANNOTATED}


def test_dense_loss_ignores_only_background_cells_of_the_unannotated_class():
    quality_logits = torch.ones(2, 3, requires_grad=True)  # two images, with one confident cell per class
    output = DenseOutput(torch.zeros(2, 3, 4), quality_logits, 20 * torch.eye(3).expand(2, 3, 3), torch.zeros(3, 2))
    compute_dense_loss(output, [Boxes.empty(3)] * 2, torch.ones(3), [UNANNOTATED, frozenset()]).backward()
    gradients = quality_logits.grad / quality_logits.grad[1, 0]
    assert gradients.flatten().tolist() == pytest.approx([1, 1, 0, 1, 1, 1], abs=1e-4)


def test_proposal_head_gets_no_negatives_of_the_unannotated_class(low_step_trainer, monkeypatch):
    monkeypatch.setattr(network_module, "train_dense_head", lambda *_: None)
    untrained_model = low_step_trainer.train(SHAPE_LABELS, [])
    targets = []
    for unannotated_classes in (frozenset(), UNANNOTATED):
        examples = [create_shapes_example(0), remove_new_class(create_shapes_example(3), unannotated_classes)]
        samples = create_training_samples(examples, untrained_model.tiling, untrained_model.feature_store, 0.05)
        network = QuickNetwork.create_calibrated(samples, untrained_model.feature_store.device_config, random.Random(0))
        monkeypatch.setattr(network.proposals, "fit", lambda _, qualities, *__: targets.append(qualities))
        network.fit([], samples, 2, random.Random(0), ignore_progress)
    complete_targets, partial_targets = targets
    assert (partial_targets > 0).sum() == (complete_targets > 0).sum()
    assert len(partial_targets) < len(complete_targets)


def test_training_masks_the_loss_and_the_prequential_samples(low_step_trainer, monkeypatch, tmp_path):
    batches = []

    def record_batch(*arguments):
        batches.append(arguments[3])
        return compute_dense_loss(*arguments)

    monkeypatch.setattr(dense_training, "compute_dense_loss", record_batch)
    complete = [create_shapes_example(0), create_shapes_example(1)]
    previous_model = low_step_trainer.train(SHAPE_LABELS, complete)
    partial = remove_new_class(create_shapes_example(3))
    assert previous_model.predict_heads(partial.image).proposals.class_scores[:, NEW_CLASS].any()
    low_step_trainer.train(SHAPE_LABELS, [*complete, partial], [previous_model]).save(tmp_path / "model")
    assert {classes for batch in batches for classes in batch} == {UNANNOTATED, frozenset()}
    sample = low_step_trainer.load(tmp_path / "model").prequential_samples[-1]
    assert np.array_equal(sample.ground_truth.xyxy_px, partial.boxes.xyxy_px)
    assert not any(boxes.class_scores[:, NEW_CLASS].any() for boxes in vars(sample.predictions).values())


@pytest.mark.parametrize(
    ("trained_count", "total_count", "expected"),
    [(0, 0, False), (0, 1, True), (1, 2, True), (2, 3, False), (2, 4, True), (4, 9, False)],
)
def test_training_restarts_while_an_added_class_has_few_images(trained_count, total_count, expected):
    new_examples = [create_example(index) for index in range(total_count)]
    for unannotated_classes, should_restart in ((UNANNOTATED, expected), (frozenset(), False)):
        old_example = remove_new_class(create_example("old"), unannotated_classes)
        fingerprints = frozenset(example.fingerprint for example in [old_example, *new_examples[:trained_count]])
        assert _has_undertrained_class(fingerprints, [old_example, *new_examples]) == should_restart


@pytest.mark.parametrize(("unannotated_classes", "expected_ap"), [(UNANNOTATED, 100), (frozenset(), 50)])
def test_evaluation_ignores_detections_of_an_unannotated_class(unannotated_classes, expected_ap):
    examples = [remove_new_class(create_example(0), unannotated_classes), create_example(1)]
    assert Evaluator(examples).compute_ap(PerfectModel()).ap_by_class[NEW_CLASS] == pytest.approx(expected_ap)


@pytest.mark.parametrize(("unannotated_classes", "expected_indices"), [(UNANNOTATED, []), (frozenset(), [0])])
def test_audit_reports_no_missing_box_of_an_unannotated_class(unannotated_classes, expected_indices):
    examples = [remove_new_class(create_example(0), unannotated_classes), *map(create_example, range(1, 40))]
    trainer = SimpleNamespace(train_preliminary=lambda *_: PerfectModel())
    predictions = predict_out_of_fold(trainer, SHAPE_LABELS, examples)
    issues = find_label_issues([example.boxes for example in examples], predictions)
    assert [issue.example_index for issue in issues] == expected_indices


@pytest.mark.parametrize(("unannotated_classes", "expected_weight"), [(UNANNOTATED, 1), (frozenset(), 0.5)])
def test_default_strategy_counts_only_completely_annotated_images_as_empty(unannotated_classes, expected_weight):
    example = remove_new_class(create_example(0, OBJECTS[1:]), unannotated_classes)
    labeled = create_strategy("default").recall(PerfectModel(), example)
    assert compute_foreground_weights([{"scores": np.zeros((0, 4))}], [labeled]).tolist() == [expected_weight]
