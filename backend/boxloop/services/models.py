"""The trainers and the recently used models of one process. torch is imported on first use."""

import logging
from collections.abc import Sequence
from dataclasses import dataclass
from functools import cached_property, lru_cache
from pathlib import Path
from typing import TYPE_CHECKING

from boxloop.storage.data_directory import DataDirectory
from boxloop.storage.model_versions import NO_MODEL, VersionStore
from boxloop_model.data.dataset import Label
from boxloop_model.data.images import LazyImage
from boxloop_model.detectors import create_trainer
from boxloop_model.errors import WeightsError
from boxloop_model.interfaces import DetectionModel

if TYPE_CHECKING:
    from boxloop_model.detectors.registry import DetectorRegistry
    from boxloop_model.features.types import ImageFeatures

MAX_LOADED_MODELS = 8
log = logging.getLogger(__name__)


@dataclass(frozen=True)
class CurrentModel:
    """The model in use."""

    version_number: int = NO_MODEL
    model: DetectionModel | None = None
    error: WeightsError | None = None
    """Why the current version cannot be loaded, which is not the same as having none."""


class ModelCache:
    def __init__(self, data: DataDirectory, worker_index: int = 0) -> None:
        self._data = data
        self._worker_index = worker_index
        self._load_cached = lru_cache(MAX_LOADED_MODELS)(self._load_directory)

    @cached_property
    def device(self) -> str:
        """The device setting for this process. Workers take the GPUs in turn."""
        import torch

        configured_device = self._data.settings.device
        gpu_count = torch.cuda.device_count() if configured_device in ("auto", "cuda") else 0
        return f"cuda:{self._worker_index % gpu_count}" if gpu_count > 1 else configured_device

    @cached_property
    def registry(self) -> DetectorRegistry:
        settings = self._data.settings.model_copy(update={"device": self.device})
        return create_trainer(settings, self._data.open_cache("features"))

    def load_version(self, versions: VersionStore, number: int) -> DetectionModel:
        directory = versions.get_directory(number)
        # The time is part of the cache key, because numbers start again when a project is replaced.
        return self._load_cached(directory, directory.stat().st_mtime_ns)

    def load_current(self, versions: VersionStore) -> CurrentModel:
        number = versions.get_current_number()
        if number == NO_MODEL:
            return CurrentModel()
        try:
            return CurrentModel(number, self.load_version(versions, number))
        except (WeightsError, FileNotFoundError) as error:
            log.warning("%s cannot be loaded. %s", versions.get_directory(number), error)
            return CurrentModel(error=WeightsError(f"Version {number} cannot be loaded. {error}"))

    def create_untrained_model(self, labels: Sequence[Label]) -> DetectionModel:
        """Return a quick model that has only the pretrained features and proposals."""
        return self.registry.quick_trainer.train(labels, [])

    def get_features(self, image: LazyImage, model: DetectionModel | None) -> ImageFeatures:
        """Return an image's frozen features, at the input size at which `model` caches them."""
        from boxloop_model.detectors.segmentation.model import get_detector

        return self.registry.quick_trainer.get_features(image, model and get_detector(model))

    def _load_directory(self, directory: Path, _modified_at_ns: int) -> DetectionModel:
        return self.registry.load(directory)
