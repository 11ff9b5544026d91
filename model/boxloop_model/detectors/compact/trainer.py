"""Trains compact models, from the pretrained backbone or with a warm start from a previous compact model.

Some labeled images join the training only after the network has predicted on them. Those prequential predictions give
the thresholds and a score, so no labeled image has to be withheld for validation.
"""

import math
import random
from collections.abc import Iterable, Sequence
from itertools import islice
from pathlib import Path
from typing import NamedTuple

import numpy as np
import torch

from boxloop_model.data.dataset import Label, LabeledImage
from boxloop_model.detectors.compact.backbone import PretrainedBackbone
from boxloop_model.detectors.compact.checkpoint import TrainingCheckpoint
from boxloop_model.detectors.compact.geometry import select_geometry
from boxloop_model.detectors.compact.model import CompactMetadata, CompactModel, PrequentialSample
from boxloop_model.detectors.compact.network import CompactNetwork
from boxloop_model.detectors.compact.samples import create_samples
from boxloop_model.detectors.compact.training import ViewLoader, fine_tune_network, train_head
from boxloop_model.detectors.quick.heads.dense_decoding import CANDIDATE_COUNT
from boxloop_model.detectors.settings import COMPACT, PRELIMINARY_TRAINING_SCALE, DetectorSettings
from boxloop_model.evaluation.splits import count_images_per_class, iterate_holdout
from boxloop_model.evaluation.thresholds import DEFAULT_THRESHOLD, select_thresholds
from boxloop_model.interfaces import DetectionModel, predict_all
from boxloop_model.runtime.device import DeviceConfig
from boxloop_model.utils.hashing import compute_hash
from boxloop_model.utils.progress import ProgressCallback, Stage, ignore_progress

MAX_STEP_COUNT = 4000  # at an effort of 1
MIN_STEP_COUNT = 20
FINE_TUNING_STEP_FRACTION = 0.25  # a step of that phase costs about three times as much as one of the head
HOLDOUT_FRACTION = 0.2
MAX_PREQUENTIAL_SAMPLES = 30
MIN_WARM_START_STEP_FRACTION = 0.25
CANDIDATES_PER_BOX = 12
MIN_CANDIDATE_COUNT = 400


class _TrainingPlan(NamedTuple):
    head_step_count: int
    fine_tuning_step_count: int
    holdout: list[LabeledImage]
    """The images that are predicted on before the fine-tuning, and trained on only in it."""


def compute_step_count(image_count: int, training_scale: float) -> int:
    """Return the steps of a training from scratch on `image_count` labeled and pseudo-labeled images."""
    return max(MIN_STEP_COUNT, round(min(400 * image_count**0.5, MAX_STEP_COUNT) * training_scale))


class CompactTrainer:
    """The `DetectorTrainer` of the compact detector."""

    def __init__(self, settings: DetectorSettings) -> None:
        self._settings = settings
        self._device_config = DeviceConfig.select(settings.device)

    def warm_up(self) -> None:
        """Do nothing, because a saved compact model contains all its weights."""

    def find_backbone(self) -> PretrainedBackbone:
        """Return the configured backbone, and download it if necessary."""
        return PretrainedBackbone.find(self._settings.compact_backbone)

    def has_pretrained_class(self, labels: Sequence[Label]) -> bool:
        """Return False, because only the backbone is pretrained. Raises WeightsError if that is unavailable."""
        self.find_backbone()
        return False

    def load(self, directory: Path) -> CompactModel:
        return CompactModel.load(directory, self._device_config)

    def train(
        self,
        labels: Sequence[Label],
        examples: Sequence[LabeledImage],
        previous_models: Iterable[DetectionModel] = (),
        report_progress: ProgressCallback = ignore_progress,
        pseudo_labeled: Sequence[LabeledImage] = (),
        checkpoint_path: Path | None = None,
    ) -> CompactModel:
        """Train on `examples` and on `pseudo_labeled`, the examples from `create_pseudo_labels`.

        With `checkpoint_path`, a call with the same arguments continues where an earlier one was interrupted.
        """
        metadata = self._create_metadata(labels, examples, pseudo_labeled)
        warm_start = next((model for model in previous_models if _is_valid_warm_start(model, metadata)), None)
        assert warm_start is None or isinstance(warm_start, CompactModel)
        if warm_start and warm_start.metadata.input_hash == metadata.input_hash:
            return warm_start
        rng = random.Random(f"{self._settings.seed} {len(examples)}")
        with torch.random.fork_rng(devices=[]):
            torch.manual_seed(rng.getrandbits(63))
            network = CompactNetwork(metadata, self._device_config)
            if warm_start:
                network.model.load_state_dict(warm_start.network.model.state_dict())
            else:
                self.find_backbone().load_into(network.model.backbone)
            model = CompactModel(network, metadata)
            if not model.can_detect:
                return model
            step_count = compute_step_count(len(examples) + len(pseudo_labeled), self._settings.effort)
            if warm_start:
                plan = _plan_warm_start(warm_start, examples, step_count)
            else:
                plan = _plan_from_scratch(examples, step_count, rng)
            checkpoint = TrainingCheckpoint(checkpoint_path, model)
            new_samples = _test_then_train(model, plan, examples, pseudo_labeled, rng, checkpoint, report_progress)
        previous_samples = warm_start.prequential_samples if warm_start else ()
        return _select_model_thresholds(model, [*previous_samples, *new_samples][-MAX_PREQUENTIAL_SAMPLES:])

    def train_preliminary(
        self,
        labels: Sequence[Label],
        examples: Sequence[LabeledImage],
        report_progress: ProgressCallback = ignore_progress,
    ) -> CompactModel:
        settings = self._settings.model_copy(update={"effort": self._settings.effort * PRELIMINARY_TRAINING_SCALE})
        model = CompactTrainer(settings).train(labels, examples, (), report_progress)
        model.metadata.trained_fingerprints = []  # so that it is never used as a warm start
        return model

    def _create_metadata(
        self, labels: Sequence[Label], examples: Sequence[LabeledImage], pseudo_labeled: Sequence[LabeledImage]
    ) -> CompactMetadata:
        settings = self._settings
        backbone = self.find_backbone()
        has_labeled_box = any(len(example.boxes) for example in examples)
        geometry = select_geometry(examples if has_labeled_box else pseudo_labeled, settings.image_size)
        classes = {index for example in (*examples, *pseudo_labeled) for index in example.boxes.classes.tolist()}
        max_box_count = max((len(example.boxes) for example in examples), default=0)
        fingerprints = sorted({example.fingerprint for example in examples})
        return CompactMetadata(
            detector=COMPACT,
            class_count=len(labels),
            size=geometry.size,
            tiling=geometry.tiling,
            candidate_count=min(max(CANDIDATES_PER_BOX * max_box_count, MIN_CANDIDATE_COUNT), CANDIDATE_COUNT),
            architecture=backbone.architecture,
            mean=backbone.mean,
            std=backbone.std,
            labels=list(labels),
            thresholds=[DEFAULT_THRESHOLD] * len(labels),
            enabled_classes=[index in classes for index in range(len(labels))],
            checkpoint_source=backbone.weights.source,
            backbone_fingerprint=backbone.weights.fingerprint,
            trained_fingerprints=fingerprints,
            pseudo_labeled_count=len(pseudo_labeled),
            prequential_sample_count=0,
            input_hash=compute_hash(
                backbone.weights.fingerprint,
                [settings.effort, settings.seed, settings.image_size],
                fingerprints,
                sorted(example.fingerprint for example in pseudo_labeled),
            ),
        )


def _is_valid_warm_start(model: DetectionModel, metadata: CompactMetadata) -> bool:
    """The layers are convolutional, so a model of another input size or tiling is valid too."""
    if not isinstance(model, CompactModel):
        return False
    trained_fingerprints = set(model.metadata.trained_fingerprints)
    return (
        model.can_detect
        and model.metadata.labels == metadata.labels
        and model.metadata.backbone_fingerprint == metadata.backbone_fingerprint
        and bool(trained_fingerprints)
        # Further training cannot reliably undo an annotation that has since been edited or deleted.
        and trained_fingerprints.issubset(metadata.trained_fingerprints)
    )


def _plan_from_scratch(examples: Sequence[LabeledImage], step_count: int, rng: random.Random) -> _TrainingPlan:
    """Hold out random images with boxes, but at most half of the images of any class."""
    candidates = [example for example in rng.sample(examples, len(examples)) if len(example.boxes)]
    max_count = min(MAX_PREQUENTIAL_SAMPLES, round(HOLDOUT_FRACTION * len(candidates)))
    holdout = list(islice(iterate_holdout(candidates, count_images_per_class(examples) // 2), max_count))
    fine_tuning_step_count = math.ceil(FINE_TUNING_STEP_FRACTION * step_count)
    return _TrainingPlan(step_count - fine_tuning_step_count, fine_tuning_step_count, holdout)


def _plan_warm_start(warm_start: CompactModel, examples: Sequence[LabeledImage], step_count: int) -> _TrainingPlan:
    """Only fine-tune, for longer the more of the images are new."""
    trained_fingerprints = set(warm_start.metadata.trained_fingerprints)
    new_examples = [example for example in examples if example.fingerprint not in trained_fingerprints]
    step_fraction = max(MIN_WARM_START_STEP_FRACTION, len(new_examples) / len(examples))
    fine_tuning_step_count = math.ceil(step_fraction * FINE_TUNING_STEP_FRACTION * step_count)
    return _TrainingPlan(0, fine_tuning_step_count, new_examples[-MAX_PREQUENTIAL_SAMPLES:])


def _test_then_train(
    model: CompactModel,
    plan: _TrainingPlan,
    examples: Sequence[LabeledImage],
    pseudo_labeled: Sequence[LabeledImage],
    rng: random.Random,
    checkpoint: TrainingCheckpoint,
    report_progress: ProgressCallback,
) -> Sequence[PrequentialSample]:
    """Train the network of `model` in place, and return its predictions for `plan.holdout`."""
    samples = create_samples([*examples, *pseudo_labeled], model.metadata.size, model.metadata.tiling)
    labeled_examples = set(examples)
    labeled_samples = [sample for sample in samples if sample.example in labeled_examples]
    pseudo_labeled_samples = samples[len(labeled_samples) :]
    network = model.network
    report_step = checkpoint.wrap_progress(report_progress)
    if checkpoint.step:  # so that a resumed training does not draw the same views again
        rng.seed(rng.getrandbits(63) + checkpoint.step)
    if checkpoint.prequential_samples is None:
        if head_steps := range(checkpoint.step, plan.head_step_count):
            initial_samples = [sample for sample in labeled_samples if sample.example not in plan.holdout]
            train_head(
                network, ViewLoader(network, initial_samples, pseudo_labeled_samples, rng), head_steps, report_step
            )
        checkpoint.start_fine_tuning(_predict_holdout(model, plan.holdout, report_progress))
    loader = ViewLoader(network, labeled_samples, pseudo_labeled_samples, rng)
    fine_tune_network(network, loader, range(checkpoint.step, plan.fine_tuning_step_count), report_step)
    return checkpoint.prequential_samples or []


def _predict_holdout(
    model: CompactModel, holdout: Sequence[LabeledImage], report_progress: ProgressCallback
) -> list[PrequentialSample]:
    images = [example.image for example in holdout]
    predictions = predict_all(model, images, Stage.PREQUENTIAL_EVALUATION, report_progress)
    return [
        PrequentialSample(example.boxes, boxes.drop_classes(example.unannotated_classes))
        for example, boxes in zip(holdout, predictions, strict=True)
    ]


def _select_model_thresholds(model: CompactModel, samples: Sequence[PrequentialSample]) -> CompactModel:
    """Return `model` with the prequential `samples`, and with the thresholds that are best on them."""
    thresholds = select_thresholds(
        [sample.prediction for sample in samples],
        [sample.ground_truth for sample in samples],
        np.array(model.thresholds),
    )
    changes = {"thresholds": thresholds.tolist(), "prequential_sample_count": len(samples)}
    return CompactModel(model.network, model.metadata.model_copy(update=changes), samples)
