"""An open-vocabulary model: frozen patch features and its heads."""

import copy
from collections.abc import Sequence
from dataclasses import dataclass, field
from functools import cached_property
from pathlib import Path
from typing import Literal, Self

import torch
from pydantic import BaseModel, FiniteFloat, model_validator
from torch.nn import functional

from boxloop_model.data.box_batch import BoxBatch, compute_ious, create_constant
from boxloop_model.data.boxes import Array, Boxes
from boxloop_model.data.dataset import Label
from boxloop_model.data.images import LazyImage
from boxloop_model.detectors.model_files import check_class_count, write_model
from boxloop_model.detectors.open_vocabulary.heads import OpenVocabularyHeads
from boxloop_model.detectors.settings import OPEN_VOCABULARY
from boxloop_model.features.open_vocabulary import PatchFeatures, PatchStore


class OpenVocabularyMetadata(BaseModel):
    """The content of model.json."""

    format: Literal[1] = 1
    detector: Literal["open-vocabulary"] = "open-vocabulary"
    labels: list[Label]
    thresholds: list[FiniteFloat]
    source: str
    """The hub name or directory of the OWL-ViT model."""
    feature_fingerprint: str

    @model_validator(mode="after")
    def _check_consistency(self) -> Self:
        check_class_count(len(self.labels), thresholds=self.thresholds)
        return self


@dataclass(frozen=True, eq=False)
class OpenVocabularyModel:
    """A DetectionModel. OWL-ViT encodes image by image, and the heads run in batches."""

    labels: Sequence[Label]
    patch_store: PatchStore
    heads: OpenVocabularyHeads
    thresholds: Array
    held_out_ground_truths: list[Boxes] = field(default_factory=list)
    held_out_predictions: list[Boxes] = field(default_factory=list)
    """From the cross-validation in training. Neither list is saved."""

    name = OPEN_VOCABULARY
    can_detect = True
    has_proposals = False
    batch_size = 1

    @property
    def feature_space(self) -> str:
        return self.patch_store.fingerprint

    def prefetch(self, images: Sequence[LazyImage]) -> None:
        pass

    def predict(self, image: LazyImage) -> Boxes:
        return self.predict_batch([image]).to_box_list()[0]

    def predict_batch(self, images: Sequence[LazyImage]) -> BoxBatch:
        image_whwh = create_constant([[image.size * 2] for image in images], self.patch_store.device_config.device)
        return self.predict_normalized(images).scale_coordinates(image_whwh).clip_to(image_whwh)

    def predict_normalized(self, images: Sequence[LazyImage]) -> BoxBatch:
        """Return the candidates on the device, with coordinates as fractions of each image's size."""
        tensors_by_field = zip(*map(self.patch_store.get_features, images), strict=True)
        upload = self.patch_store.device_config.upload
        boxes: BoxBatch = self._device_heads(PatchFeatures(*(upload(torch.stack(each)) for each in tensors_by_field)))
        return boxes

    @cached_property
    def _device_heads(self) -> OpenVocabularyHeads:
        return copy.deepcopy(self.heads).to(self.patch_store.device_config.device)

    def propose_boxes(self, image: LazyImage) -> Boxes:
        boxes = self.predict(image)
        return Boxes(boxes.xyxy_px, boxes.objectness[:, None]).sort_by_confidence()

    def compute_embeddings(self, image: LazyImage, boxes: Boxes) -> tuple[Array, Array]:
        """A box's embedding is that of the patch whose box overlaps it most."""
        patches = self.patch_store.get_features(image)
        xyxy_normalized = torch.tensor(boxes.to_normalized_xyxy(image.size)).float()
        patch_indices = compute_ious(xyxy_normalized, patches.xyxy_normalized).argmax(dim=1)
        return patches.embeddings.mean(dim=0).numpy(), patches.embeddings[patch_indices].numpy()

    def compute_name_scores(self, image: LazyImage) -> Array:
        """Return the log probability that the best patch matches the name, and that no other name matches it better."""
        logits = self.heads.compute_text_logits(self.patch_store.get_features(image))
        return (functional.logsigmoid(logits) + logits.log_softmax(-1)).amax(dim=0).numpy()

    def get_prequential_predictions(self) -> tuple[list[Boxes], list[Boxes]]:
        return self.held_out_ground_truths, self.held_out_predictions

    def save(self, directory: Path) -> None:
        write_model(directory, self.create_metadata(), self.heads.state_dict())

    def create_metadata(self) -> OpenVocabularyMetadata:
        return OpenVocabularyMetadata(
            labels=list(self.labels),
            thresholds=self.thresholds.tolist(),
            source=self.patch_store.weights.source,
            feature_fingerprint=self.patch_store.fingerprint,
        )
