"""Finds the trainer for a detector name or for a saved model."""

import copy
from functools import cached_property
from pathlib import Path
from typing import Self

from boxloop_model.detectors.compact.trainer import CompactTrainer
from boxloop_model.detectors.initial.model import InitialModelLoader
from boxloop_model.detectors.model_files import read_detector_name
from boxloop_model.detectors.quick.trainer import QuickTrainer
from boxloop_model.detectors.segmentation.trainer import RegionTrainer
from boxloop_model.detectors.settings import AUTO, COMPACT, OPEN_VOCABULARY, QUICK, DetectorSettings
from boxloop_model.interfaces import DetectionModel, DetectorTrainer
from boxloop_model.runtime.device import DeviceConfig
from boxloop_model.utils.cache import Cache


class DetectorRegistry:
    """Creates each trainer once, so that its pretrained weights are loaded once."""

    def __init__(self, settings: DetectorSettings, cache: Cache) -> None:
        self.settings = settings
        self.initial_models = InitialModelLoader(cache, self.load)
        self.quick_trainer = QuickTrainer(settings, cache, self.initial_models)
        self.region_trainer = RegionTrainer(settings, cache)
        self._full_trainers: dict[str, DetectorTrainer] = {}

    @cached_property
    def has_gpu(self) -> bool:
        return DeviceConfig.select(self.settings.device).is_gpu

    @cached_property
    def compact_trainer(self) -> CompactTrainer:
        return CompactTrainer(self.settings)

    def copy_with_initial_model(self, directory: Path | None) -> Self:
        """Return a registry whose quick trainer starts from the initial model in `directory`. They share networks."""
        if directory is None:
            return self
        registry = copy.copy(self)
        registry.quick_trainer = self.quick_trainer.copy_with_initial_model(self.initial_models.open(directory))
        return registry

    def get_trainer(self, name: str) -> DetectorTrainer:
        """Return the trainer of the detector `name`. For `auto` it is the quick trainer, whose model serves first."""
        if name in (AUTO, QUICK):
            return self.quick_trainer
        if name == OPEN_VOCABULARY:
            return self.quick_trainer.open_vocabulary_trainer
        if name == COMPACT:
            return self.compact_trainer
        if name not in self._full_trainers:
            from boxloop_model.detectors.full.trainer import FullTrainer

            self._full_trainers[name] = FullTrainer(name, self.settings)
        return self._full_trainers[name]

    def get_challenger(self, name: str, example_count: int) -> DetectorTrainer | None:
        """Return the trainer of the full detector that competes with the detector `name`, or None if none is due.

        Only `auto` has a challenger, and only with a GPU and at least `settings.full_from` examples.
        """
        full_name = self.settings.full_detector
        is_due = name == AUTO and full_name not in (AUTO, QUICK) and example_count >= self.settings.full_from
        return self.get_trainer(full_name) if is_due and self.has_gpu else None

    def load(self, directory: Path) -> DetectionModel:
        """Load a saved model of any detector, with its outliner if it has one."""
        detector = self.get_trainer(read_detector_name(directory)).load(directory)
        return self.region_trainer.load(detector, directory)

    def warm_up(self) -> None:
        """Load the configured detector's pretrained weights, so that the first prediction does not wait for them."""
        self.get_trainer(self.settings.detector).warm_up()
