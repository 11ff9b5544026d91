"""What a process keeps ready for the editor's smart tools: the detections and the segmenter's features of images."""

import logging
import threading
from collections.abc import Sequence
from concurrent.futures import ThreadPoolExecutor
from typing import TYPE_CHECKING, NamedTuple

import numpy as np

from boxloop.label_studio.label_config import ImageSource, LabelConfig
from boxloop.label_studio.results.regions import get_bindings
from boxloop.services.models import ModelCache
from boxloop.storage.data_directory import DataDirectory
from boxloop_model.data.boxes import Array, Boxes
from boxloop_model.data.dataset import Label
from boxloop_model.data.images import LazyImage
from boxloop_model.errors import BoxloopError
from boxloop_model.interfaces import DetectionModel

if TYPE_CHECKING:
    from boxloop_model.detectors.segmentation.clicks import ClickSegmenter
    from boxloop_model.detectors.segmentation.outliner import Outliner
    from boxloop_model.features.types import ImageFeatures

MAX_PREPARED_IMAGES = 64
log = logging.getLogger(__name__)


class _Detections(NamedTuple):
    """What a click needs of one version. It omits the detector, so that old versions do not stay in memory."""

    version_number: int
    labels: list[Label]
    thresholds: Array
    outliner: Outliner | None
    candidates: Boxes


class ClickService:
    def __init__(self, data: DataDirectory, models: ModelCache) -> None:
        self._data = data
        self._models = models
        self._detections: dict[tuple[int, str], _Detections] = {}
        self._detector_lock = threading.Lock()
        self._executor = ThreadPoolExecutor(1, "prepare")

    def prepare_in_background(self, project_id: int, images: Sequence[LazyImage]) -> None:
        """Return at once, so that a click on a prepared image never waits for another image."""
        self._models.registry.region_trainer.segmenter.load_network()  # transformers cannot load in two threads at once
        for image in images:
            self._executor.submit(self._prepare_image, project_id, image)

    def create_segmenter(
        self, project_id: int, config: LabelConfig, source: ImageSource, image: LazyImage
    ) -> ClickSegmenter:
        """Use the version that the image was prepared with, even if a newer one has been promoted since."""
        from boxloop_model.detectors.segmentation.clicks import ClickSegmenter

        detections = self._detections.get((project_id, image.key))
        if detections is None and self._data.get_project(project_id).versions.get_current_number():
            detections = self._detect(project_id, image)
        is_bound = np.array([binding is not None for binding in get_bindings(config.labels, config, source)])
        frozen = self.select_outliner(None, config)
        if detections is None or detections.labels != config.labels:
            return ClickSegmenter(frozen, image, Boxes.empty(len(is_bound)), np.where(is_bound, 0, np.inf))
        thresholds = np.where(is_bound, detections.thresholds, np.inf)
        return ClickSegmenter(detections.outliner or frozen, image, detections.candidates, thresholds)

    def select_outliner(self, model: DetectionModel | None, config: LabelConfig) -> Outliner:
        """Return the model's outliner if it has the config's classes, or else a frozen one. Nothing is loaded."""
        from boxloop_model.detectors.segmentation.outliner import Outliner

        if model and list(model.labels) == config.labels and (outliner := _get_outliner(model)):
            return outliner
        return Outliner(self._models.registry.region_trainer.segmenter, [label.shape for label in config.labels])

    def get_features(self, image: LazyImage, model: DetectionModel | None) -> ImageFeatures:
        with self._detector_lock:
            return self._models.get_features(image, model)

    def _prepare_image(self, project_id: int, image: LazyImage) -> None:
        try:
            self._detect(project_id, image)
            self._models.registry.region_trainer.segmenter.prepare(image)
        except (BoxloopError, OSError) as error:
            log.warning("Project %d: an image cannot be prepared for clicks. %s", project_id, error)

    def _detect(self, project_id: int, image: LazyImage) -> _Detections | None:
        """Return and keep the current version's detections, or None if there is no model."""
        key = (project_id, image.key)
        with self._detector_lock:
            current = self._models.load_current(self._data.get_project(project_id).versions)
            detections = self._detections.get(key)
            others = [item for item in self._detections.items() if item[0] != key]
            if (model := current.model) is None:
                self._detections = dict(others)
                return None
            if detections is None or detections.version_number != current.version_number:
                labels = list(model.labels)
                outliner = _get_outliner(model)
                detections = _Detections(
                    current.version_number, labels, model.thresholds, outliner, model.predict(image)
                )
            self._detections = dict([*others, (key, detections)][-MAX_PREPARED_IMAGES:])
            return detections


def _get_outliner(model: DetectionModel) -> Outliner | None:
    from boxloop_model.detectors.segmentation.model import RegionModel

    return model.outliner if isinstance(model, RegionModel) else None
