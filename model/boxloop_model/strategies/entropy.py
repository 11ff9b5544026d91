"""Entropy sampling: ranks first the image with the highest class entropy of any detection, background included.

Holub, Perona and Burl's measure, as surveyed in section II of de Boer et al., "Rapid Annotation Tool to Train Novel
Concept Detectors with Active Learning".
"""

import numpy as np

from boxloop_model.data.images import LazyImage
from boxloop_model.interfaces import DetectionModel
from boxloop_model.strategies.interface import ScoringStrategy, predict_detections


class Entropy(ScoringStrategy):
    reason = "Has a box whose class is uncertain"
    measure = "entropy"

    def score(self, model: DetectionModel, image: LazyImage) -> float:
        """Return the entropy in nats, or 0 without detections."""
        from scipy.special import entr

        boxes = predict_detections(model, image)
        background_scores = np.maximum(1 - boxes.objectness, 0)
        scores = np.column_stack([boxes.class_scores, background_scores])
        probabilities = scores / scores.sum(axis=1, keepdims=True)
        return float(entr(probabilities).sum(axis=1).max(initial=0.0))
