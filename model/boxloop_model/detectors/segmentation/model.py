"""A detector together with its outliner, and the files that the outliner adds to the model's directory."""

from collections.abc import Callable, Sequence
from pathlib import Path
from typing import Any

import safetensors.torch
from pydantic import BaseModel, Field, FiniteFloat

from boxloop_model.data.boxes import Boxes
from boxloop_model.data.images import LazyImage
from boxloop_model.data.shapes import Shape
from boxloop_model.detectors.model_files import (
    REGION_METADATA_FILE,
    REGION_WEIGHTS_FILE,
    check_class_count,
    convert_load_errors,
)
from boxloop_model.detectors.segmentation.convention import Convention
from boxloop_model.detectors.segmentation.head import RegionHead
from boxloop_model.detectors.segmentation.outliner import Outliner
from boxloop_model.detectors.segmentation.tightening import Tightening
from boxloop_model.errors import WeightsError
from boxloop_model.features.segmenter import Segmenter
from boxloop_model.interfaces import DetectionModel
from boxloop_model.utils.files import write_atomically


class RegionMetadata(BaseModel):
    shapes: list[Shape]
    segmenter: str
    segmenter_fingerprint: str
    has_head: bool
    logit_offset: FiniteFloat
    click_candidate: int | None = Field(ge=0, le=2)
    frozen_iou: float | None
    learned_iou: float | None
    tightening: Tightening | None


class RegionModel:
    """A DetectionModel whose `predict` returns outlined or tightened boxes. All other attributes are the detector's."""

    def __init__(self, detector: DetectionModel, outliner: Outliner) -> None:
        self.detector = detector
        self.outliner = outliner

    def __getattr__(self, name: str) -> Any:
        return getattr(self.detector, name)

    def predict(self, image: LazyImage) -> Boxes:
        return self.outliner.refine_candidates(image, self.detector.predict(image), self.detector.thresholds)

    def save(self, directory: Path) -> None:
        self.detector.save(directory)
        convention = self.outliner.convention
        weights = self.outliner.segmenter.weights
        metadata = RegionMetadata(
            shapes=list(self.outliner.shapes),
            segmenter=weights.source,
            segmenter_fingerprint=weights.fingerprint,
            has_head=convention.head is not None,
            logit_offset=convention.logit_offset,
            click_candidate=convention.click_candidate,
            frozen_iou=convention.frozen_iou,
            learned_iou=convention.learned_iou,
            tightening=self.outliner.tightening,
        )
        if convention.head:
            write_atomically(directory / REGION_WEIGHTS_FILE, safetensors.torch.save(convention.head.state_dict()))
        write_atomically(directory / REGION_METADATA_FILE, metadata.model_dump_json(indent=1).encode())


def get_detector(model: DetectionModel) -> DetectionModel:
    """Return the part of `model` that predicts boxes."""
    return model.detector if isinstance(model, RegionModel) else model


def read_shapes(directory: Path) -> list[Shape]:
    """Return the shape of each class of a saved model, or nothing if it has no outliner."""
    return _read_metadata(directory).shapes if (directory / REGION_METADATA_FILE).exists() else []


def _read_metadata(directory: Path) -> RegionMetadata:
    with convert_load_errors(directory, REGION_METADATA_FILE):
        return RegionMetadata.model_validate_json((directory / REGION_METADATA_FILE).read_bytes())


def load_outliner(directory: Path, class_count: int, find_segmenters: Callable[[str], Sequence[Segmenter]]) -> Outliner:
    """`find_segmenters` returns those that may have the weights of a stored source, in order of preference."""
    metadata = _read_metadata(directory)
    with convert_load_errors(directory):
        check_class_count(class_count, shapes=metadata.shapes)
        head = None
        if metadata.has_head:
            head = RegionHead(class_count).requires_grad_(False)
            head.load_state_dict(safetensors.torch.load((directory / REGION_WEIGHTS_FILE).read_bytes()))
    convention = Convention(
        head, metadata.logit_offset, metadata.click_candidate, metadata.frozen_iou, metadata.learned_iou
    )
    for segmenter in find_segmenters(metadata.segmenter):
        if segmenter.weights.fingerprint == metadata.segmenter_fingerprint:
            return Outliner(segmenter, metadata.shapes, convention, metadata.tightening)
    raise WeightsError(
        f"{directory} was trained with other weights than {metadata.segmenter} has now. "
        "Set BOXLOOP_SEGMENTER to a copy of those weights, or train again."
    )
