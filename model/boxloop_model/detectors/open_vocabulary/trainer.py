"""Trains and loads open-vocabulary models.

A fit is cheap, so every model is trained from scratch: an edited annotation or a new class costs no more than a new
annotation.
"""

import logging
from collections.abc import Iterable, Sequence
from dataclasses import replace
from functools import cache, cached_property
from pathlib import Path

import numpy as np
import torch
from torch import Tensor

from boxloop_model.data.boxes import Boxes
from boxloop_model.data.dataset import Label, LabeledImage
from boxloop_model.detectors.model_files import check_class_count, convert_load_errors, read_model
from boxloop_model.detectors.open_vocabulary.fitting import PatchSamples, fit_heads, sample_patches
from boxloop_model.detectors.open_vocabulary.heads import OpenVocabularyHeads
from boxloop_model.detectors.open_vocabulary.model import OpenVocabularyMetadata, OpenVocabularyModel
from boxloop_model.detectors.open_vocabulary.prompts import create_prompts
from boxloop_model.detectors.settings import DetectorSettings
from boxloop_model.errors import WeightsError
from boxloop_model.evaluation.thresholds import select_thresholds
from boxloop_model.features.open_vocabulary import PatchStore
from boxloop_model.interfaces import DetectionModel
from boxloop_model.runtime.device import DeviceConfig
from boxloop_model.utils.cache import Cache
from boxloop_model.utils.progress import ProgressCallback, Stage, ignore_progress, track_progress

ZERO_SHOT_THRESHOLD = 0.3
FITTED_THRESHOLD = 0.25  # the default once a box is annotated; cross-validation moves it
MAX_HELD_OUT_IMAGES = 30
log = logging.getLogger(__name__)


class OpenVocabularyTrainer:
    def __init__(self, settings: DetectorSettings, feature_cache: Cache) -> None:
        self._settings = settings
        device_config = DeviceConfig.select(settings.device)
        self._get_store = cache(lambda source: PatchStore(source, device_config, feature_cache))

    def warm_up(self) -> None:
        self._configured_store.encode_phrases(("object",))  # loads the network and the tokenizer

    @cached_property
    def is_available(self) -> bool:
        """Whether the weights load. A failed download is not repeated, because each attempt can wait for a timeout."""
        try:
            self.warm_up()
        except WeightsError as error:
            log.warning("Labels get no boxes from their names until boxloop is restarted. %s", error)
            return False
        return True

    def has_pretrained_class(self, labels: Sequence[Label]) -> bool:
        """Any label can be searched for by its name. Raises WeightsError if the weights are not available."""
        _ = self._configured_store
        return bool(labels)

    def train(
        self,
        labels: Sequence[Label],
        examples: Sequence[LabeledImage],
        previous_models: Iterable[DetectionModel] = (),
        report_progress: ProgressCallback = ignore_progress,
    ) -> OpenVocabularyModel:
        zero_shot_model = self._create_zero_shot_model(labels)
        samples = self._sample_patches(zero_shot_model, examples, report_progress)
        report_progress(Stage.TRAINING, 0, 1)
        predictions = _predict_held_out(zero_shot_model, examples, samples)
        ground_truths = [examples[index].boxes for index in predictions]
        has_box = any(len(example.boxes) for example in examples)
        default_thresholds = np.full(len(labels), FITTED_THRESHOLD if has_box else ZERO_SHOT_THRESHOLD)
        return replace(
            zero_shot_model,
            heads=fit_heads(zero_shot_model.heads.queries, samples),
            thresholds=select_thresholds(list(predictions.values()), ground_truths, default_thresholds),
            held_out_ground_truths=ground_truths,
            held_out_predictions=list(predictions.values()),
        )

    def fit(
        self, labels: Sequence[Label], examples: Sequence[LabeledImage], report_progress: ProgressCallback
    ) -> OpenVocabularyModel:
        """Train without cross-validation, for an ensemble that selects its own thresholds."""
        zero_shot_model = self._create_zero_shot_model(labels)
        samples = self._sample_patches(zero_shot_model, examples, report_progress)
        return replace(zero_shot_model, heads=fit_heads(zero_shot_model.heads.queries, samples))

    def train_preliminary(
        self,
        labels: Sequence[Label],
        examples: Sequence[LabeledImage],
        report_progress: ProgressCallback = ignore_progress,
    ) -> OpenVocabularyModel:
        return self.train(labels, examples, (), report_progress)

    def load(self, directory: Path) -> OpenVocabularyModel:
        return self.restore(*read_model(directory, OpenVocabularyMetadata), directory)

    def restore(
        self, metadata: OpenVocabularyMetadata, tensors: dict[str, Tensor], directory: Path
    ) -> OpenVocabularyModel:
        """Build the model that was read from `directory`.

        Weights that the settings name take precedence, because the stored path may be that of another machine.
        """
        is_configured = "open_vocabulary_model" in self._settings.model_fields_set
        if is_configured and self._configured_store.fingerprint == metadata.feature_fingerprint:
            store = self._configured_store
        else:
            store = self._get_store(metadata.source)
        if store.fingerprint != metadata.feature_fingerprint:
            raise WeightsError(
                f"The model in {directory} was trained on other weights than {metadata.source} has now. "
                "Name the original ones in BOXLOOP_OPEN_VOCABULARY_MODEL, or train again."
            )
        with convert_load_errors(directory):
            check_class_count(len(metadata.labels), queries=tensors["queries"])
            heads = OpenVocabularyHeads(tensors["queries"])
            heads.load_state_dict(tensors)
        return OpenVocabularyModel(metadata.labels, store, heads, np.array(metadata.thresholds))

    def _create_zero_shot_model(self, labels: Sequence[Label]) -> OpenVocabularyModel:
        store = self._configured_store
        heads = fit_heads(_encode_labels(store, labels), [])
        return OpenVocabularyModel(labels, store, heads, np.full(len(labels), ZERO_SHOT_THRESHOLD))

    def _sample_patches(
        self, zero_shot_model: OpenVocabularyModel, examples: Sequence[LabeledImage], report_progress: ProgressCallback
    ) -> list[PatchSamples]:
        generator = torch.Generator().manual_seed(self._settings.seed)
        samples = []
        for example in track_progress(examples, Stage.ENCODING, report_progress):
            patches = zero_shot_model.patch_store.get_features(example.image)
            text_logits = zero_shot_model.heads.compute_text_logits(patches)
            samples.append(sample_patches(example, patches, text_logits, len(examples), generator))
        return samples

    @property
    def _configured_store(self) -> PatchStore:
        return self._get_store(self._settings.open_vocabulary_model)


def _encode_labels(store: PatchStore, labels: Sequence[Label]) -> Tensor:
    """Return the queries, shape (classes, phrases, channels + 1). A class with fewer phrases repeats its own."""
    prompts_by_class = [create_prompts(label) for label in labels]
    phrase_count = max(map(len, prompts_by_class))
    phrases = tuple(prompts[index % len(prompts)] for prompts in prompts_by_class for index in range(phrase_count))
    return store.encode_phrases(phrases).unflatten(0, (len(labels), phrase_count))


def _predict_held_out(
    zero_shot_model: OpenVocabularyModel, examples: Sequence[LabeledImage], samples: Sequence[PatchSamples]
) -> dict[int, Boxes]:
    """Cross-validate the last examples in two folds. Return their predictions by index into `examples`."""
    held_out_indices = range(len(examples))[-MAX_HELD_OUT_IMAGES:]
    predictions = {}
    for fold in filter(None, (held_out_indices[0::2], held_out_indices[1::2])):
        train_samples = [each for index, each in enumerate(samples) if index not in fold]
        model = replace(zero_shot_model, heads=fit_heads(zero_shot_model.heads.queries, train_samples))
        for index in fold:
            predictions[index] = model.predict(examples[index].image).drop_classes(examples[index].unannotated_classes)
    return predictions
