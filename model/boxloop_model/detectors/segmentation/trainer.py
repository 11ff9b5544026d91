"""Adds an outliner to a trained or loaded detector, where its classes need one."""

import logging
from collections.abc import Iterable, Sequence
from dataclasses import replace
from functools import cache, partial
from pathlib import Path
from typing import Any

from boxloop_model.data.class_shapes import select_shapes
from boxloop_model.data.dataset import Label, LabeledImage
from boxloop_model.data.shapes import Shape
from boxloop_model.detectors.model_files import REGION_METADATA_FILE
from boxloop_model.detectors.segmentation.model import RegionModel, get_detector, load_outliner
from boxloop_model.detectors.segmentation.outliner import Outliner
from boxloop_model.detectors.segmentation.tightening import collect_matches, select_tightening
from boxloop_model.detectors.segmentation.training import ConventionTrainer
from boxloop_model.detectors.settings import DEFAULT_SEGMENTER, DetectorSettings
from boxloop_model.errors import WeightsError
from boxloop_model.features.segmenter import Segmenter
from boxloop_model.interfaces import DetectionModel, DetectorTrainer
from boxloop_model.utils.cache import Cache
from boxloop_model.utils.progress import ProgressCallback, ignore_progress

log = logging.getLogger(__name__)


class RegionTrainer:
    """Without `tighten_boxes`, a model with only box classes passes through, and no segmenter is downloaded for it."""

    def __init__(self, settings: DetectorSettings, feature_cache: Cache) -> None:
        self._settings = settings
        self._get_segmenter = cache(partial(Segmenter, device_name=settings.device, cache=feature_cache))

    @property
    def segmenter(self) -> Segmenter:
        return self._get_segmenter(self._settings.segmenter)

    def train(
        self,
        detector: DetectionModel,
        examples: Sequence[LabeledImage],
        report_progress: ProgressCallback = ignore_progress,
    ) -> DetectionModel:
        shapes = self._select_shapes(detector.labels, examples)
        trainer = ConventionTrainer(self.segmenter, shapes, self._settings.effort, self._settings.seed, report_progress)
        outliner = Outliner(self.segmenter, shapes, trainer.train(examples))
        if self._settings.tighten_boxes:
            thresholds = outliner.select_box_thresholds(detector.thresholds)
            matches = collect_matches(self.segmenter, detector, examples, thresholds, report_progress)
            outliner = replace(outliner, tightening=select_tightening(matches))
        return _attach_outliner(detector, outliner)

    def reuse_convention(
        self, detector: DetectionModel, examples: Sequence[LabeledImage], previous: DetectionModel | None
    ) -> DetectionModel:
        """Train nothing: take the convention of `previous` if it has the same classes, shapes and segmenter.

        Its tightening is taken only for the same detector, whose errors it was validated on.
        """
        outliner = Outliner(self.segmenter, self._select_shapes(detector.labels, examples))
        if (
            isinstance(previous, RegionModel)
            and list(previous.labels) == list(detector.labels)
            and list(previous.outliner.shapes) == outliner.shapes
            and previous.outliner.segmenter is self.segmenter
        ):
            keeps_tightening = self._settings.tighten_boxes and previous.name == detector.name
            outliner = previous.outliner if keeps_tightening else replace(previous.outliner, tightening=None)
        return _attach_outliner(detector, outliner)

    def load(self, detector: DetectionModel, directory: Path) -> DetectionModel:
        """Add the outliner that is saved in `directory`. Without one, labels that are no boxes get the frozen one."""
        if not (directory / REGION_METADATA_FILE).exists():
            return self.reuse_convention(detector, [], None)
        return RegionModel(detector, load_outliner(directory, len(detector.labels), self._list_segmenters))

    def _list_segmenters(self, stored_source: str) -> list[Segmenter]:
        """A setting may name a copy of the stored weights. Its default must not be downloaded in their place."""
        is_configured = self._settings.segmenter != DEFAULT_SEGMENTER
        return [*([self.segmenter] if is_configured else []), self._get_segmenter(stored_source)]

    def _select_shapes(self, labels: Sequence[Label], examples: Sequence[LabeledImage]) -> list[Shape]:
        """Return each label's shape. If the labels allow it, they are all boxes while the segmenter is unavailable."""
        shapes = select_shapes(labels, examples)
        if all(shape == Shape.BOX for shape in shapes):
            return shapes
        try:
            _ = self.segmenter.weights
        except WeightsError as error:
            if any(label.shape != Shape.BOX for label in labels):
                raise
            log.warning("Only axis-aligned boxes are predicted. %s", error)
            return [Shape.BOX] * len(labels)
        return shapes


def _attach_outliner(detector: DetectionModel, outliner: Outliner) -> DetectionModel:
    return RegionModel(detector, outliner) if outliner.has_outlines or outliner.tightening else detector


class TwoStageTrainer:
    """A DetectorTrainer whose `train` also trains the outliner. All other attributes are the first stage's."""

    def __init__(self, detector_trainer: DetectorTrainer, region_trainer: RegionTrainer) -> None:
        self._detector_trainer = detector_trainer
        self._region_trainer = region_trainer

    def __getattr__(self, name: str) -> Any:
        return getattr(self._detector_trainer, name)

    def train(
        self,
        labels: Sequence[Label],
        examples: Sequence[LabeledImage],
        previous_models: Iterable[DetectionModel] = (),
        report_progress: ProgressCallback = ignore_progress,
    ) -> DetectionModel:
        detector = self._detector_trainer.train(labels, examples, map(get_detector, previous_models), report_progress)
        return self._region_trainer.train(detector, examples, report_progress)
