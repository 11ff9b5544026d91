"""Confident images early and uncertain ones late.

de Boer, Bouma, Kruithof and Joosten, "Rapid Annotation Tool to Train Novel Concept Detectors with Active Learning",
found high-confidence sampling best while labels are few, and uncertainty sampling best afterwards. This strategy moves
from the first to the second.
"""

from collections.abc import Sequence

import numpy as np

from boxloop_model.data.images import LazyImage
from boxloop_model.interfaces import DetectionModel
from boxloop_model.strategies.interface import AcquisitionFeatures, ScoredOrder, Strategy, predict_detections
from boxloop_model.strategies.uncertainty import DECISION_BOUNDARY

TRANSITION_IMAGE_COUNT = 100  # the paper's 500 are for a detector that learns from far more images


class ConfidenceSchedule(Strategy):
    """The only feature of an unlabeled image is "confidences", shape (detections,)."""

    reason = "Has a box whose confidence suits the number of labeled images"

    def assess(self, model: DetectionModel, image: LazyImage) -> AcquisitionFeatures:
        return {"confidences": predict_detections(model, image).confidences}

    def order(
        self, unlabeled: Sequence[AcquisitionFeatures], labeled: Sequence[AcquisitionFeatures], batch_size: int
    ) -> ScoredOrder:
        target_confidence = np.interp(len(labeled), [0, TRANSITION_IMAGE_COUNT], [1, DECISION_BOUNDARY])
        distances = [np.abs(features["confidences"] - target_confidence).min(initial=1) for features in unlabeled]
        return ScoredOrder(iter(np.argsort(distances, kind="stable").tolist()), "closeness", 1 - np.array(distances))
