"""Turns a model's predictions into the regions that the editor shows."""

from collections.abc import Sequence
from dataclasses import dataclass

import numpy as np

from boxloop.label_studio.label_config import ImageSource, LabelBinding, LabelConfig
from boxloop.label_studio.results.regions import Result, get_bindings, write_regions
from boxloop_model.data.boxes import Array
from boxloop_model.data.images import LazyImage
from boxloop_model.data.postprocess import filter_detections
from boxloop_model.interfaces import DetectionModel


@dataclass(frozen=True)
class Preannotator:
    model: DetectionModel
    config: LabelConfig
    threshold: float | None
    """The project's or the server's setting, or None for the learned thresholds."""

    def create_regions(self, sources: Sequence[ImageSource], images: Sequence[LazyImage]) -> list[Result]:
        results = []
        for image_index, (source, image) in enumerate(zip(sources, images, strict=True)):
            bindings = get_bindings(self.model.labels, self.config, source)
            thresholds = resolve_thresholds(self.model, bindings, self.threshold)
            boxes = filter_detections(self.model.predict(image), thresholds)
            results += write_regions(boxes, bindings, source, image.size, f"boxloop{image_index}")
        return results


def resolve_thresholds(model: DetectionModel, bindings: Sequence[LabelBinding | None], setting: float | None) -> Array:
    """Return the score threshold per class, shape (classes,), or infinity where the image has no such label.

    The label config takes precedence over `setting`, and that over the learned threshold.
    """
    thresholds = np.full(len(bindings), np.inf)
    for index, (binding, learned) in enumerate(zip(bindings, model.thresholds, strict=True)):
        if binding:
            thresholds[index] = next(value for value in (binding.threshold, setting, learned) if value is not None)
    return thresholds
