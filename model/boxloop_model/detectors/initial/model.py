"""An initial model in its directory, with cached predictions."""

import os
import shutil
from collections.abc import Callable, Sequence
from dataclasses import dataclass
from functools import partial
from pathlib import Path
from typing import Protocol

import numpy as np

from boxloop_model.data.boxes import Array, Boxes
from boxloop_model.data.dataset import Label
from boxloop_model.data.images import LazyImage
from boxloop_model.detectors.initial.record import MODEL_DIRECTORY, ONNX_FILE, RECORD_FILE, InitialModelRecord
from boxloop_model.detectors.initial.ultralytics_onnx import UltralyticsDetector
from boxloop_model.detectors.model_files import convert_load_errors
from boxloop_model.detectors.pretrained_classes import compute_class_map
from boxloop_model.utils.cache import Cache

MAX_LOADED_DETECTORS = 3


class Detector(Protocol):
    """The part of `DetectionModel` that a model of another program has too."""

    @property
    def labels(self) -> Sequence[Label]: ...

    @property
    def thresholds(self) -> Array: ...

    def predict(self, image: LazyImage) -> Boxes: ...


@dataclass(frozen=True, eq=False)
class InitialModel:
    directory: Path
    record: InitialModelRecord
    predict: Callable[[LazyImage], Boxes]
    """Returns the candidates, with scores for the model's own classes."""

    def compute_class_map(self, labels: Sequence[Label]) -> Array:
        """Return the map from the model's classes to `labels`, shape (classes, labels)."""
        return compute_class_map(labels, dict(enumerate(self.record.class_names)))

    def copy_to(self, directory: Path) -> None:
        """The files are never changed, so each version of a project links to one copy of them."""
        shutil.copytree(self.directory, directory, copy_function=_link_or_copy)
        shutil.copymode(directory.parent, directory)  # the source may be a private temporary directory


class InitialModelLoader:
    """Opens initial models. Those with equal files share one detector, which is loaded at the first cache miss."""

    def __init__(self, cache: Cache, load_model: Callable[[Path], Detector]) -> None:
        """`load_model` loads a saved boxloop model."""
        self._cache = cache
        self._load_model = load_model
        self._detectors_by_fingerprint: dict[str, Detector] = {}

    def open(self, directory: Path) -> InitialModel:
        with convert_load_errors(directory):
            record = InitialModelRecord.model_validate_json((directory / RECORD_FILE).read_bytes())
        return InitialModel(directory, record, partial(self._predict, directory, record))

    def load_detector(self, directory: Path) -> Detector:
        if not (directory / ONNX_FILE).exists():
            return self._load_model(directory / MODEL_DIRECTORY)
        return UltralyticsDetector(directory / ONNX_FILE)

    def _predict(self, directory: Path, record: InitialModelRecord, image: LazyImage) -> Boxes:
        key = f"initial model {record.fingerprint} {image.key}"
        if (content := self._cache.get(key)) is not None:
            table = np.frombuffer(bytearray(content), np.float32).reshape(-1, 4 + len(record.class_names))
            return Boxes(table[:, :4], table[:, 4:])
        detector = self._detectors_by_fingerprint.pop(record.fingerprint, None) or self.load_detector(directory)
        recent_entries = [*self._detectors_by_fingerprint.items(), (record.fingerprint, detector)]
        self._detectors_by_fingerprint = dict(recent_entries[-MAX_LOADED_DETECTORS:])
        boxes = detector.predict(image)
        self._cache.put(key, np.hstack([boxes.xyxy_px, boxes.class_scores], dtype=np.float32).tobytes())
        return boxes


def _link_or_copy(source: str, target: str) -> None:
    try:
        os.link(source, target)
    except OSError:  # another file system, or one without hard links
        shutil.copyfile(source, target)
