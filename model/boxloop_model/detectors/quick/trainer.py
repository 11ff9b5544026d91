"""Trains quick models: from scratch, with a warm start from a previous model, or by a brief update of one.

All end with prequential (test-then-train) evaluation: the model predicts images that it has not been trained on, and
is then trained on them. Those predictions select the ensemble weights, the calibration and the thresholds, so no
labeled image has to be withheld for validation.
"""

import copy
import random
from collections.abc import Iterable, Iterator, Sequence
from contextlib import contextmanager
from dataclasses import replace
from functools import partial
from itertools import chain, islice
from pathlib import Path

import numpy as np
import torch

from boxloop_model.data.boxes import Array, Boxes
from boxloop_model.data.dataset import Label, LabeledImage
from boxloop_model.data.images import LazyImage
from boxloop_model.detectors.initial.model import InitialModel, InitialModelLoader
from boxloop_model.detectors.open_vocabulary.trainer import OpenVocabularyTrainer
from boxloop_model.detectors.pretrained_classes import compute_class_map
from boxloop_model.detectors.quick import schedules
from boxloop_model.detectors.quick.ensemble import EnsembleWeights, PrequentialSample
from boxloop_model.detectors.quick.ensemble_selection import calibrate_ensemble
from boxloop_model.detectors.quick.model import MAX_OPEN_VOCABULARY_EXAMPLES, QuickModel
from boxloop_model.detectors.quick.network import QuickNetwork
from boxloop_model.detectors.quick.samples import TrainingSample, create_training_samples, list_examples
from boxloop_model.detectors.quick.serialization import QuickModelMetadata
from boxloop_model.detectors.quick.tuning import (
    compute_default_thresholds,
    remove_open_vocabulary,
    select_pretrained_classes,
    tune_model,
)
from boxloop_model.detectors.quick.warm_starts import change_labels, collect_fingerprints, find_warm_start
from boxloop_model.detectors.settings import PRELIMINARY_TRAINING_SCALE, DetectorSettings
from boxloop_model.evaluation.splits import count_images_per_class, iterate_holdout
from boxloop_model.features.store import FeatureStore
from boxloop_model.features.tiling import TilingConfig, select_tiling
from boxloop_model.features.types import ImageFeatures
from boxloop_model.interfaces import DetectionModel
from boxloop_model.runtime.device import DeviceConfig
from boxloop_model.utils.cache import Cache
from boxloop_model.utils.progress import ProgressCallback, Stage, ignore_progress, track_progress

# Training from scratch has two phases. The first omits a fraction of the examples, for prequential evaluation.
HOLDOUT_FRACTION = 0.3
FIRST_PHASE_STEP_FRACTION = 0.55
MAX_PREQUENTIAL_SAMPLES = 30
MAX_PREQUENTIAL_INPUTS = 300  # a tiled image has many inputs to encode
MIN_STEP_COUNT = 10
PREFETCH_SAMPLE_COUNT = 128
MAX_RETILED_EXAMPLES = 20  # an update of a larger model keeps its tiling, since a change needs new features

MAX_OPEN_VOCABULARY_CLASSES = 200  # each class adds to the time of every fit


class QuickTrainer:
    """The `DetectorTrainer` of the quick detector. `cache` holds the frozen networks' features."""

    def __init__(self, settings: DetectorSettings, cache: Cache, initial_models: InitialModelLoader) -> None:
        self._settings = settings
        self._cache = cache
        self._initial_models = initial_models
        self._initial_model: InitialModel | None = None
        self.open_vocabulary_trainer = OpenVocabularyTrainer(settings, cache)
        self._device_config = DeviceConfig.select(settings.device)
        self._feature_stores: dict[tuple[str, str], FeatureStore] = {}

    def copy_with_initial_model(self, initial_model: InitialModel) -> QuickTrainer:
        """Return a trainer whose models take the boxes of `initial_model` until their own are better."""
        trainer = copy.copy(self)  # shares the loaded networks
        trainer._initial_model = initial_model
        return trainer

    def warm_up(self) -> None:
        self._get_feature_store().load_networks()

    def has_pretrained_class(self, labels: Sequence[Label]) -> bool:
        return bool(self._find_pretrained_classes(labels).any()) or self._needs_open_vocabulary(labels, None)

    def load(self, directory: Path) -> QuickModel:
        return QuickModel.load(
            directory, self._select_feature_store, self.open_vocabulary_trainer, self._initial_models
        )

    def train(
        self,
        labels: Sequence[Label],
        examples: Sequence[LabeledImage],
        previous_models: Iterable[DetectionModel] = (),
        report_progress: ProgressCallback = ignore_progress,
    ) -> QuickModel:
        # `previous_models` may load each model on demand, so it is consumed only as far as necessary.
        quick_models = _filter_quick_models(previous_models)
        newest_model = next(quick_models, None)
        tiling = select_tiling(examples, newest_model.tiling if newest_model else None)
        untrained_model = self._create_untrained_model(labels, tiling, newest_model)
        if not any(len(example.boxes) for example in examples):
            return self._train_without_heads(untrained_model, examples, report_progress)

        samples = create_training_samples(examples, tiling, untrained_model.feature_store, self._settings.effort)
        warm_start = None
        if newest_model is not None:
            warm_start = find_warm_start(chain([newest_model], quick_models), untrained_model, examples)
        with self._seed_generators(len(examples)) as rng:
            if warm_start is None:
                return self._train_from_scratch(untrained_model, samples, rng, report_progress)
            if warm_start.open_vocabulary and not untrained_model.open_vocabulary:
                warm_start = remove_open_vocabulary(warm_start)
            if self._initial_model:  # a saved model omits one that no label uses
                warm_start = replace(warm_start, initial_model=self._initial_model)
            return self._train_from_warm_start(warm_start, samples, rng, report_progress)

    def train_preliminary(
        self,
        labels: Sequence[Label],
        examples: Sequence[LabeledImage],
        report_progress: ProgressCallback = ignore_progress,
    ) -> QuickModel:
        training_scale = self._settings.effort * PRELIMINARY_TRAINING_SCALE
        trainer = copy.copy(self)  # shares the loaded networks
        trainer._settings = self._settings.model_copy(update={"effort": training_scale, "open_vocabulary": False})
        return replace(trainer.train(labels, examples, (), report_progress), is_preliminary=True)

    def update(
        self,
        labels: Sequence[Label],
        examples: Sequence[LabeledImage],
        previous_models: Iterable[DetectionModel] = (),
        report_progress: ProgressCallback = ignore_progress,
    ) -> QuickModel:
        """Return a preliminary model in seconds, by a few steps from the newest of `previous_models`.

        The time depends on the number of added examples, and not on edits, deletions or changed labels. No augmented
        views are encoded. At least one example must have a box. The first example only corrects the open-vocabulary
        member, which takes a fraction of the time, and is more accurate than heads that have seen one image.
        """
        previous_model = next(_filter_quick_models(previous_models), None)
        with self._seed_generators(len(examples)) as rng:
            model = self._prepare_update(labels, examples, previous_model)
            if len(examples) == 1 and model.open_vocabulary and not model.network:
                return replace(self._train_without_heads(model, examples, report_progress), is_preliminary=True)
            samples = create_training_samples(examples, model.tiling, model.feature_store, training_scale=0)
            new_samples = _exclude_samples(samples, model.trained_fingerprints)
            self._encode_samples(new_samples, model.tiling, report_progress)
            fingerprints = collect_fingerprints(examples)
            # An edited example is new too, but the model has seen its image.
            is_testable = bool(model.network and new_samples) and model.trained_fingerprints <= fingerprints
            if is_testable and list(labels) == list(previous_model.labels if previous_model else ()):
                model = _record_predictions(model, list_examples(new_samples), report_progress)
            if model.network is None:
                model = replace(model, network=QuickNetwork.create_calibrated(samples, self._device_config, rng))
            trained_count = len(model.trained_fingerprints)
            step_count = self._scale_steps(schedules.compute_update_steps(trained_count, len(fingerprints)))
            rate_scale = schedules.compute_update_rate_scale(trained_count)
            model = self._fit_copy(model, samples, step_count, rate_scale, rng, report_progress)
        return replace(tune_model(model, examples), is_preliminary=True)

    def prefetch_training_features(
        self, examples: Sequence[LabeledImage], previous_models: Iterable[DetectionModel]
    ) -> Iterator[None]:
        """Fill the cache for a call of `train` in another process, and yield after encoding each input.

        The order is random, so that several processes rarely encode the same input.
        """
        newest_model = next(_filter_quick_models(previous_models), None)
        tiling = select_tiling(examples, newest_model.tiling if newest_model else None)
        feature_store = self._get_feature_store()
        samples = create_training_samples(examples, tiling, feature_store, self._settings.effort)
        for sample in random.Random().sample(samples, len(samples)):
            input_size = tiling.compute_input_size(sample.image.size)
            if not feature_store.is_cached(sample.image, input_size):
                feature_store.get_features(sample.image, input_size, with_proposals=True)
                yield

    def get_features(self, image: LazyImage, model: DetectionModel | None = None) -> ImageFeatures:
        """Return the features of `image` with proposals, at the input size at which a quick `model` caches them."""
        tiling = model.tiling if isinstance(model, QuickModel) else TilingConfig()
        return self._get_feature_store().get_features(image, tiling.compute_input_size(image.size), with_proposals=True)

    def _train_without_heads(
        self, untrained_model: QuickModel, examples: Sequence[LabeledImage], report_progress: ProgressCallback
    ) -> QuickModel:
        is_pretrained = select_pretrained_classes(untrained_model, examples, report_progress)
        weights = replace(untrained_model.ensemble_weights, pretrained_weights=is_pretrained.astype(np.float32))
        model = replace(untrained_model, ensemble_weights=weights, trained_fingerprints=collect_fingerprints(examples))
        model = replace(model, thresholds=compute_default_thresholds(model))
        return self._fit_open_vocabulary(model, examples, report_progress)

    def _train_from_scratch(
        self,
        untrained_model: QuickModel,
        samples: list[TrainingSample],
        rng: random.Random,
        report_progress: ProgressCallback,
    ) -> QuickModel:
        self._encode_samples(samples, untrained_model.tiling, report_progress)
        examples = list_examples(samples)
        holdout_fingerprints = collect_fingerprints(_select_holdout(examples, rng))
        total_steps = schedules.compute_from_scratch_steps(len(examples))
        if holdout_fingerprints:
            unscaled_first_phase_steps = round(total_steps * FIRST_PHASE_STEP_FRACTION)
            first_phase_steps = self._scale_steps(unscaled_first_phase_steps)
            second_phase_steps = self._scale_steps(total_steps - unscaled_first_phase_steps)
        else:
            first_phase_steps = self._scale_steps(total_steps)
            second_phase_steps = 0
        step_count = first_phase_steps + second_phase_steps

        first_phase_samples = _exclude_samples(samples, holdout_fingerprints)
        first_phase_progress = _offset_progress(report_progress, 0, step_count)
        model = replace(untrained_model, network=QuickNetwork.create_calibrated(samples, self._device_config, rng))
        model = self._fit_copy(model, first_phase_samples, first_phase_steps, 1.0, rng, first_phase_progress)
        if holdout_fingerprints:
            second_phase_progress = _offset_progress(report_progress, first_phase_steps, step_count)
            model = self._test_then_train(model, samples, second_phase_steps, rng, second_phase_progress)
        return tune_model(model, examples)

    def _train_from_warm_start(
        self,
        warm_start: QuickModel,
        samples: list[TrainingSample],
        rng: random.Random,
        report_progress: ProgressCallback,
    ) -> QuickModel:
        new_samples = _exclude_samples(samples, warm_start.trained_fingerprints)
        if not new_samples:
            return warm_start
        self._encode_samples(new_samples, warm_start.tiling, report_progress)
        step_count = schedules.compute_warm_start_steps(
            len(warm_start.trained_fingerprints), len(list_examples(new_samples))
        )
        model = self._test_then_train(warm_start, samples, self._scale_steps(step_count), rng, report_progress)
        return tune_model(model, list_examples(samples))

    def _test_then_train(
        self,
        model: QuickModel,
        samples: list[TrainingSample],
        step_count: int,
        rng: random.Random,
        report_progress: ProgressCallback,
    ) -> QuickModel:
        """Record the predictions of `model` for the examples that are new to it, then train a copy on all `samples`."""
        new_examples = list_examples(_exclude_samples(samples, model.trained_fingerprints))
        model = _record_predictions(model, new_examples, report_progress)
        learning_rate_scale = schedules.compute_warm_start_rate_scale(step_count)
        return self._fit_copy(model, samples, step_count, learning_rate_scale, rng, report_progress)

    def _fit_copy(
        self,
        model: QuickModel,
        samples: list[TrainingSample],
        step_count: int,
        learning_rate_scale: float,
        rng: random.Random,
        report_progress: ProgressCallback,
    ) -> QuickModel:
        """Return `model` after further training on `samples`. Those that are new to it are oversampled."""
        assert model.network is not None
        examples = list_examples(samples)
        model = self._fit_open_vocabulary(model, examples, report_progress)
        new_samples = _exclude_samples(samples, model.trained_fingerprints) or samples
        old_samples = _exclude_samples(samples, collect_fingerprints(list_examples(new_samples)))
        network = copy.deepcopy(model.network)
        assert network is not None
        network.fit(old_samples, new_samples, step_count, rng, report_progress, learning_rate_scale)
        return replace(
            model,
            network=network,
            trained_fingerprints=collect_fingerprints(examples),
            training_scale=self._settings.effort,
            seed=self._settings.seed,
        )

    def _fit_open_vocabulary(
        self, model: QuickModel, examples: Sequence[LabeledImage], report_progress: ProgressCallback
    ) -> QuickModel:
        if model.open_vocabulary is None:
            return model
        subset = sorted(examples, key=lambda example: example.image.key)[:MAX_OPEN_VOCABULARY_EXAMPLES]
        return replace(model, open_vocabulary=self.open_vocabulary_trainer.fit(model.labels, subset, report_progress))

    def _prepare_update(
        self, labels: Sequence[Label], examples: Sequence[LabeledImage], previous_model: QuickModel | None
    ) -> QuickModel:
        """Return the model from which an update starts: `previous_model` with `labels`, or else an untrained one."""
        tiling = select_tiling(examples, previous_model.tiling if previous_model else None)
        untrained_model = self._create_untrained_model(labels, tiling, previous_model)
        if previous_model is None or previous_model.network is None:
            return untrained_model
        has_same_features = previous_model.feature_store.fingerprint == untrained_model.feature_store.fingerprint
        is_retiled = tiling != previous_model.tiling and len(examples) <= MAX_RETILED_EXAMPLES
        if is_retiled or not has_same_features:
            return untrained_model
        model = previous_model if untrained_model.open_vocabulary else replace(previous_model, open_vocabulary=None)
        if model.initial_fingerprint != untrained_model.initial_fingerprint:  # its samples rate another model
            model = replace(model, initial_fingerprint=untrained_model.initial_fingerprint, prequential_samples=[])
        model = replace(model, initial_model=self._initial_model)
        return model if list(labels) == list(model.labels) else change_labels(model, labels)

    @contextmanager
    def _seed_generators(self, example_count: int) -> Iterator[random.Random]:
        """Seed PyTorch's global generator for the duration, and yield a seeded Python one."""
        rng = random.Random(f"{self._settings.seed} {example_count}")
        with torch.random.fork_rng(devices=[]):
            torch.manual_seed(rng.getrandbits(63))
            yield rng

    def _encode_samples(
        self, samples: Sequence[TrainingSample], tiling: TilingConfig, report_progress: ProgressCallback
    ) -> None:
        """Compute the features that are not cached, as a stage of its own and, on a GPU, in batches."""
        for index, sample in enumerate(track_progress(samples, Stage.ENCODING, report_progress)):
            if index % PREFETCH_SAMPLE_COUNT == 0:
                images = [next_sample.image for next_sample in samples[index : index + PREFETCH_SAMPLE_COUNT]]
                self._get_feature_store().prefetch((image, tiling.compute_input_size(image.size)) for image in images)
            sample.get_features()

    def _scale_steps(self, step_count: int) -> int:
        return max(MIN_STEP_COUNT, round(step_count * self._settings.effort))

    def _find_pretrained_classes(self, labels: Sequence[Label]) -> Array:
        """Return a flag per label: whether the proposer or the initial model was trained on it."""
        is_pretrained = compute_class_map(labels, self._get_feature_store().pretrained_classes).any(axis=0)
        if self._initial_model:
            is_pretrained |= self._initial_model.compute_class_map(labels).any(axis=0)
        return np.asarray(is_pretrained)

    def _needs_open_vocabulary(self, labels: Sequence[Label], previous_model: QuickModel | None) -> bool:
        """The proposer finds its own classes better, and a trained model's decision to drop the member is final."""
        if not self._settings.open_vocabulary or len(labels) > MAX_OPEN_VOCABULARY_CLASSES:
            return False
        if previous_model and previous_model.network and not previous_model.open_vocabulary:
            return False
        return not self._find_pretrained_classes(labels).all() and self.open_vocabulary_trainer.is_available

    def _create_untrained_model(
        self, labels: Sequence[Label], tiling: TilingConfig, previous_model: QuickModel | None
    ) -> QuickModel:
        """Return a zero-shot model, which detects the labels that match a pretrained class, or by their names."""
        has_open_vocabulary = self._needs_open_vocabulary(labels, previous_model)
        weights = EnsembleWeights(
            proposal_weight=0.0,
            pretrained_weights=self._find_pretrained_classes(labels).astype(np.float32),
            open_vocabulary_weight=float(has_open_vocabulary),
        )
        model = QuickModel(
            labels=list(labels),
            feature_store=self._get_feature_store(),
            tiling=tiling,
            network=None,
            ensemble_weights=calibrate_ensemble([], weights),
            thresholds=np.zeros(len(labels)),
            trained_fingerprints=frozenset(),
            prequential_samples=[],
            open_vocabulary=self.open_vocabulary_trainer.fit(labels, [], ignore_progress)
            if has_open_vocabulary
            else None,
            training_scale=self._settings.effort,
            seed=self._settings.seed,
            initial_model=self._initial_model,
            initial_fingerprint=self._initial_model.record.fingerprint if self._initial_model else None,
        )
        return replace(model, thresholds=compute_default_thresholds(model))

    def _get_feature_store(self, sources: tuple[str, str] | None = None) -> FeatureStore:
        """Return the store for an encoder's and a proposer's `sources`, by default those in the settings."""
        sources = sources or (self._settings.encoder, self._settings.proposer)
        if sources not in self._feature_stores:
            self._feature_stores[sources] = FeatureStore(*sources, self._device_config, self._cache)
        return self._feature_stores[sources]

    def _select_feature_store(self, metadata: QuickModelMetadata) -> FeatureStore:
        """Return the store for a saved model.

        Sources that the settings name explicitly take precedence if they hold the same weights, because the paths in
        `metadata` may be those of another machine.
        """
        has_explicit_source = bool({"encoder", "proposer"} & self._settings.model_fields_set)
        if has_explicit_source and self._get_feature_store().fingerprint == metadata.feature_fingerprint:
            return self._get_feature_store()
        return self._get_feature_store((metadata.encoder, metadata.proposer))


def _select_holdout(examples: Sequence[LabeledImage], rng: random.Random) -> list[LabeledImage]:
    """Return the random examples that the first phase omits, with at most half of the images of any class.

    Images with boxes are preferred. The result is empty if no distinct example would remain for the first phase.
    """
    max_count = min(MAX_PREQUENTIAL_SAMPLES, round(HOLDOUT_FRACTION * len(examples)))
    candidates = sorted(examples, key=lambda example: rng.random() * (1 if len(example.boxes) else 3))
    holdout = list(islice(iterate_holdout(candidates, count_images_per_class(examples) // 2), max_count))
    has_remaining_example = collect_fingerprints(examples) > collect_fingerprints(holdout)
    return holdout if has_remaining_example else []


def _record_predictions(
    model: QuickModel, new_examples: Sequence[LabeledImage], report_progress: ProgressCallback
) -> QuickModel:
    """Add prequential samples of the last of `new_examples`, as many as the limits on samples and inputs allow."""
    inputs_per_image = 1 + len(model.tiling.create_tiles(new_examples[-1].image.size))
    sample_count = min(MAX_PREQUENTIAL_SAMPLES, max(1, MAX_PREQUENTIAL_INPUTS // inputs_per_image))
    samples = list(model.prequential_samples)
    for example in track_progress(new_examples[-sample_count:], Stage.PREQUENTIAL_EVALUATION, report_progress):
        drop_unannotated = partial(Boxes.drop_classes, classes=example.unannotated_classes)
        samples.append(
            PrequentialSample(model.predict_heads(example.image).map_sources(drop_unannotated), example.boxes)
        )
    return replace(model, prequential_samples=samples[-MAX_PREQUENTIAL_SAMPLES:])


def _offset_progress(report_progress: ProgressCallback, first_step: int, step_count: int) -> ProgressCallback:
    """Return a callback that reports one phase's training steps as part of `step_count` steps, from `first_step`."""

    def report_with_offset(stage: str, done: int, total: int) -> None:
        if stage == Stage.TRAINING:
            report_progress(stage, first_step + done, step_count)
        else:
            report_progress(stage, done, total)

    return report_with_offset


def _filter_quick_models(models: Iterable[DetectionModel]) -> Iterator[QuickModel]:
    return (model for model in models if isinstance(model, QuickModel))


def _exclude_samples(samples: Sequence[TrainingSample], fingerprints: frozenset[str]) -> list[TrainingSample]:
    """Return the samples whose example has none of `fingerprints`."""
    return [sample for sample in samples if sample.example.fingerprint not in fingerprints]
