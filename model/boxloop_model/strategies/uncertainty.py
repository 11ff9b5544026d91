"""Uncertainty sampling: ranks first the image with the detection that is nearest to the decision boundary.

de Boer, Bouma, Kruithof and Joosten, "Rapid Annotation Tool to Train Novel Concept Detectors with Active Learning",
section IV.A.2.
"""

import numpy as np

from boxloop_model.data.images import LazyImage
from boxloop_model.interfaces import DetectionModel
from boxloop_model.strategies.interface import ScoringStrategy, predict_detections

DECISION_BOUNDARY = 0.4


class Uncertainty(ScoringStrategy):
    reason = "Has a box near the decision boundary"
    measure = "uncertainty"
    offset = 1.0

    def score(self, model: DetectionModel, image: LazyImage) -> float:
        margins = np.abs(DECISION_BOUNDARY - predict_detections(model, image).confidences)
        return -float(margins.min(initial=1.0))
