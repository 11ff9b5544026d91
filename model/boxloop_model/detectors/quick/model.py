"""A trained quick detector."""

import shutil
from collections.abc import Callable, Sequence
from dataclasses import dataclass, replace
from functools import cached_property
from pathlib import Path

import numpy as np
import torch

from boxloop_model.data.box_batch import BoxBatch
from boxloop_model.data.boxes import Array, Boxes, compute_iou_matrix
from boxloop_model.data.dataset import Label
from boxloop_model.data.images import LazyImage
from boxloop_model.detectors.initial.model import InitialModel, InitialModelLoader
from boxloop_model.detectors.initial.record import RECORD_FILE
from boxloop_model.detectors.open_vocabulary.model import OpenVocabularyModel
from boxloop_model.detectors.open_vocabulary.trainer import OpenVocabularyTrainer
from boxloop_model.detectors.pretrained_classes import compute_class_map
from boxloop_model.detectors.quick.ensemble import (
    MIN_OBJECTNESS,
    EnsembleWeights,
    HeadPredictions,
    PrequentialSample,
)
from boxloop_model.detectors.quick.network import QuickNetwork
from boxloop_model.detectors.quick.serialization import (
    INITIAL_DIRECTORY,
    QuickModelMetadata,
    read_quick_model,
    write_quick_model,
)
from boxloop_model.detectors.quick.source_predictor import SourcePredictor
from boxloop_model.detectors.settings import QUICK
from boxloop_model.evaluation.calibration import PIVOT_OBJECTNESS
from boxloop_model.features.pooling import RoiPooler
from boxloop_model.features.store import FeatureStore
from boxloop_model.features.tiling import TilingConfig
from boxloop_model.features.types import VIT_LAST, ImageFeatures

PROPOSER_THRESHOLD = 0.9  # DETR's scores are much higher than those of the trained heads
MIN_OWN_PROPOSAL_IOU = 0.3
MAX_INITIAL_PROPOSALS = 100
MAX_OPEN_VOCABULARY_EXAMPLES = 100  # that member is fitted on no more, because its linear heads gain nothing from them


@dataclass(frozen=True, eq=False)
class QuickModel:
    """A `DetectionModel`. The boxes that its methods take and return are in the original image's pixels."""

    labels: Sequence[Label]
    feature_store: FeatureStore
    tiling: TilingConfig
    network: QuickNetwork | None
    """None until a box has been labeled."""
    ensemble_weights: EnsembleWeights
    thresholds: Array
    trained_fingerprints: frozenset[str]
    """The fingerprints of the examples that it was trained on."""
    prequential_samples: Sequence[PrequentialSample]
    """The predictions for the most recent examples before they were trained on, oldest first."""
    training_scale: float | None = None
    """The `effort` setting that it was trained with. This and `seed` are None for a model that release 0.2.2 saved."""
    seed: int | None = None
    open_vocabulary: OpenVocabularyModel | None = None
    """The ensemble member that finds the labels by their names. Without a weight, it only gives name scores."""
    is_preliminary: bool = False
    """True if it was trained briefly, and possibly on annotations that have since changed."""
    initial_model: InitialModel | None = None
    """It is the pretrained source for the labels that match its classes. It is saved only while one of them uses it."""
    initial_fingerprint: str | None = None
    """Identifies the initial model that the prequential samples rate."""

    @classmethod
    def load(
        cls,
        directory: Path,
        get_feature_store: Callable[[QuickModelMetadata], FeatureStore],
        open_vocabulary_trainer: OpenVocabularyTrainer,
        initial_models: InitialModelLoader,
    ) -> QuickModel:
        """Load a saved model. `get_feature_store` supplies the frozen networks that its metadata names."""
        parts = read_quick_model(directory, get_feature_store, open_vocabulary_trainer)
        metadata = parts.metadata
        pretrained_weights = np.array(metadata.pretrained_weights, np.float32)
        return cls(
            labels=metadata.labels,
            feature_store=parts.feature_store,
            tiling=metadata.tiling,
            network=parts.network,
            ensemble_weights=EnsembleWeights(
                metadata.proposal_weight, pretrained_weights, metadata.open_vocabulary_weight, metadata.calibration
            ),
            thresholds=np.array(metadata.thresholds),
            trained_fingerprints=frozenset(metadata.trained_fingerprints),
            prequential_samples=parts.prequential_samples,
            training_scale=metadata.training_scale,
            seed=metadata.seed,
            open_vocabulary=parts.open_vocabulary,
            is_preliminary=metadata.is_preliminary,
            initial_model=initial_models.open(directory / INITIAL_DIRECTORY) if metadata.has_initial_model else None,
            initial_fingerprint=metadata.initial_fingerprint,
        )

    def save(self, directory: Path) -> None:
        metadata = QuickModelMetadata(
            labels=list(self.labels),
            thresholds=self.thresholds.tolist(),
            encoder=self.feature_store.encoder_weights.source,
            proposer=self.feature_store.proposer_weights.source,
            feature_fingerprint=self.feature_store.fingerprint,
            tiling=self.tiling,
            proposal_weight=self.ensemble_weights.proposal_weight,
            pretrained_weights=self.ensemble_weights.pretrained_weights.tolist(),
            channel_counts=self.network.channel_counts if self.network else None,
            prequential_sample_count=len(self.prequential_samples),
            trained_fingerprints=sorted(self.trained_fingerprints),
            training_scale=self.training_scale,
            seed=self.seed,
            is_preliminary=self.is_preliminary,
            calibration=self.ensemble_weights.calibration,
            open_vocabulary=self.open_vocabulary.create_metadata() if self.open_vocabulary else None,
            open_vocabulary_weight=self.ensemble_weights.open_vocabulary_weight,
            initial_fingerprint=self.initial_fingerprint,
            has_initial_model=self.needs_initial_model,
        )
        self._save_initial_model(directory / INITIAL_DIRECTORY)
        write_quick_model(directory, metadata, self.network, self.open_vocabulary, self.prequential_samples)

    @property
    def can_detect(self) -> bool:
        return bool(self.network or self._open_vocabulary_source or self.ensemble_weights.needs_proposer)

    @property
    def name(self) -> str:
        return QUICK

    @property
    def has_proposals(self) -> bool:
        return True

    @property
    def feature_space(self) -> str:
        return f"{self.feature_store.fingerprint} {self.tiling.input_side_px}"

    @property
    def batch_size(self) -> int:
        return self._pretrained_predictor.batch_size if self.tiling.tile_scale == 1 else 1

    @cached_property
    def class_map(self) -> Array:
        """The map from the proposer's classes to the labels, shape (pretrained classes, labels)."""
        return compute_class_map(self.labels, self.feature_store.pretrained_classes) * ~self.is_initial_label

    @cached_property
    def is_initial_label(self) -> Array:
        """A flag per label: whether a class of the initial model matches it."""
        return np.asarray(self._initial_class_map.any(axis=0))

    @property
    def needs_initial_model(self) -> bool:
        return bool(self.ensemble_weights.pretrained_weights[self.is_initial_label].any())

    @property
    def pretrained_thresholds(self) -> Array:
        """The default threshold for each label's pretrained source."""
        own_thresholds = np.array(self.initial_model.record.thresholds if self.initial_model else [])
        matched_thresholds = np.where(self._initial_class_map, own_thresholds[:, None], 1).min(axis=0, initial=1)
        return np.where(self.is_initial_label, matched_thresholds, PROPOSER_THRESHOLD)

    def prefetch(self, images: Sequence[LazyImage]) -> None:
        inputs = (
            input_image
            for image in images
            for input_image in (image, *(tile.apply(image) for tile in self.tiling.create_tiles(image.size)))
        )
        self.feature_store.prefetch((image, self.tiling.compute_input_size(image.size)) for image in inputs)

    def predict_batch(self, images: Sequence[LazyImage]) -> BoxBatch:
        self.prefetch(images)
        weights = self.ensemble_weights
        predictor = replace(
            self._source_predictor if weights.needs_heads else self._pretrained_predictor,
            uses_proposal_head=bool(weights.proposal_weight),
            uses_pretrained_classes=bool(weights.pretrained_weights[~self.is_initial_label].any()),
        )
        predictions = predictor.predict(images)
        if self.needs_initial_model:
            predictions = self._add_initial_proposals(self._add_initial_boxes(predictions, images), images)
        return weights.combine_batch(predictions)

    def predict(self, image: LazyImage) -> Boxes:
        return self.predict_batch([image]).to_box_list()[0]

    def predict_heads(self, image: LazyImage) -> HeadPredictions[Boxes]:
        """Return each source's boxes for the whole image and its tiles, whatever its weight."""
        predictions = self._add_initial_boxes(self._source_predictor.predict([image]), [image])
        predictions = self._add_initial_proposals(predictions, [image])
        return HeadPredictions(*(boxes.to_box_list()[0] for boxes in vars(predictions).values()))

    def predict_pretrained(self, image: LazyImage) -> Boxes:
        """Return the proposer's and the initial model's detections of the labels, without tiling."""
        predictions = replace(self._pretrained_predictor, tiling=replace(self.tiling, tile_scale=1)).predict([image])
        return self._add_initial_boxes(predictions, [image]).pretrained.to_box_list()[0]

    def propose_boxes(self, image: LazyImage) -> Boxes:
        features = self._get_features(image, with_proposals=True)
        assert features.proposals is not None
        proposals = Boxes(features.proposals.xyxy_px.numpy(), features.proposals.class_probabilities.numpy())
        class_agnostic = Boxes(proposals.xyxy_px, proposals.objectness[:, None].clip(0, 1))
        return class_agnostic.resize(features.size, image.size).sort_by_confidence()

    def find_own_proposals(self, image: LazyImage, detections: Boxes) -> Boxes:
        """The first stage is the dense head without the refiner, which has one box per object.

        A detection that overlaps none of its boxes is from a source without a second stage, and is its own proposal.
        """
        (proposals,) = self._unrefined_predictor.predict([image]).dense.to_box_list()
        ious = np.hstack([compute_iou_matrix(detections, proposals), MIN_OWN_PROPOSAL_IOU * np.eye(len(detections))])
        return Boxes.join([proposals, detections])[ious.argmax(axis=1)]

    def compute_embeddings(self, image: LazyImage, boxes: Boxes) -> tuple[Array, Array]:
        features = self._get_features(image, with_proposals=False)
        xyxy_px = torch.from_numpy(boxes.resize(image.size, features.size).xyxy_px)
        return features.maps[VIT_LAST].mean.numpy(), RoiPooler(features).pool_roi(xyxy_px).numpy()

    def compute_name_scores(self, image: LazyImage) -> Array | None:
        """They double the time for a new image, so they are computed only while a class has no labeled box.

        A class that never occurs costs that time only up to `MAX_OPEN_VOCABULARY_EXAMPLES`.
        """
        has_all_classes = self.network is not None and bool(self.network.classifier.seen.all())
        is_large_project = len(self.trained_fingerprints) > MAX_OPEN_VOCABULARY_EXAMPLES
        if self.open_vocabulary is None or has_all_classes or is_large_project:
            return None
        return self.open_vocabulary.compute_name_scores(image)

    def get_prequential_predictions(self) -> tuple[list[Boxes], list[Boxes]]:
        ground_truths = [sample.ground_truth for sample in self.prequential_samples]
        predictions = [sample.predictions for sample in self.prequential_samples]
        return ground_truths, self.ensemble_weights.combine_predictions(predictions)

    @property
    def _open_vocabulary_source(self) -> OpenVocabularyModel | None:
        return self.open_vocabulary if self.ensemble_weights.open_vocabulary_weight else None

    @cached_property
    def _source_predictor(self) -> SourcePredictor:
        return replace(
            self._pretrained_predictor,
            network=self.network.copy_for_inference() if self.network else None,
            open_vocabulary=self._open_vocabulary_source,
            uses_proposal_head=True,
        )

    @cached_property
    def _unrefined_predictor(self) -> SourcePredictor:
        if self.network is None:
            return self._pretrained_predictor
        network = self.network.copy_for_inference()
        network.uses_refiner = False
        return replace(self._pretrained_predictor, network=network, uses_pretrained_classes=False)

    @cached_property
    def _pretrained_predictor(self) -> SourcePredictor:
        return SourcePredictor(
            self.feature_store,
            self.tiling,
            self.feature_store.device_config.upload(torch.from_numpy(self.class_map)),
            network=None,
            open_vocabulary=None,
            uses_proposal_head=False,
            uses_pretrained_classes=bool(self.class_map.any()),
        )

    def _get_features(self, image: LazyImage, with_proposals: bool) -> ImageFeatures:
        return self.feature_store.get_features(image, self.tiling.compute_input_size(image.size), with_proposals)

    @cached_property
    def _initial_class_map(self) -> Array:
        """Shape (the initial model's classes, labels)."""
        if self.initial_model is None:
            return np.zeros((0, len(self.labels)), np.float32)
        return self.initial_model.compute_class_map(self.labels)

    def _add_initial_boxes(
        self, predictions: HeadPredictions[BoxBatch], images: Sequence[LazyImage]
    ) -> HeadPredictions[BoxBatch]:
        if not self.is_initial_label.any():
            return predictions
        boxes_by_image = [self._predict_initial_boxes(image) for image in images]
        boxes = BoxBatch.from_boxes(boxes_by_image, self.feature_store.device_config.device)
        return replace(predictions, pretrained=BoxBatch.join([predictions.pretrained, boxes]))

    def _add_initial_proposals(
        self, predictions: HeadPredictions[BoxBatch], images: Sequence[LazyImage]
    ) -> HeadPredictions[BoxBatch]:
        """While the initial model runs anyway, its boxes are proposals for the labels that do not rely on it."""
        if self.network is None or not self.needs_initial_model or not self.ensemble_weights.needs_heads:
            return predictions
        boxes_by_image = [self._classify_initial_boxes(image) for image in images]
        boxes = BoxBatch.from_boxes(boxes_by_image, self.feature_store.device_config.device)
        return replace(predictions, proposals=BoxBatch.join([predictions.proposals, boxes]))

    @torch.no_grad()
    def _classify_initial_boxes(self, image: LazyImage) -> Boxes:
        """Return the initial model's boxes of all its classes, with the box classifier's classes instead."""
        assert self.initial_model is not None
        assert self.network is not None
        candidates = self.initial_model.predict(image).sort_by_confidence()[:MAX_INITIAL_PROPOSALS]
        _, embeddings = self.compute_embeddings(image, candidates)
        class_probabilities = self.network.classifier(torch.from_numpy(embeddings)).softmax(-1).numpy()
        # A box at its own model's threshold gets the objectness from which the heads' boxes are usually shown.
        thresholds = np.maximum(self.initial_model.record.thresholds, MIN_OBJECTNESS)[candidates.classes]
        objectness = np.minimum(PIVOT_OBJECTNESS * candidates.confidences / thresholds, 1)
        return Boxes(candidates.xyxy_px, (objectness[:, None] * class_probabilities).astype(np.float32))

    def _predict_initial_boxes(self, image: LazyImage) -> Boxes:
        assert self.initial_model is not None
        candidates = self.initial_model.predict(image)
        # A box whose top class is no label must not pass for its second class.
        candidates = candidates[self._initial_class_map.any(axis=1)[candidates.classes]]
        return Boxes(candidates.xyxy_px, np.minimum(candidates.class_scores @ self._initial_class_map, 1))

    def _save_initial_model(self, directory: Path) -> None:
        if self.initial_model and self.initial_model.directory == directory:
            return
        if (directory / RECORD_FILE).exists():  # of a model that this one replaces
            shutil.rmtree(directory)
        if self.initial_model and self.needs_initial_model:
            self.initial_model.copy_to(directory)
