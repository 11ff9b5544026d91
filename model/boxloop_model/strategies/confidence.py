"""High-confidence sampling: ranks first the image with the most confident detection, which is quickest to verify.

de Boer, Bouma, Kruithof and Joosten, "Rapid Annotation Tool to Train Novel Concept Detectors with Active Learning",
section III.C.
"""

from boxloop_model.data.images import LazyImage
from boxloop_model.interfaces import DetectionModel
from boxloop_model.strategies.interface import ScoringStrategy


class HighConfidence(ScoringStrategy):
    reason = "Has a confident box, so it is quick to verify"
    measure = "confidence"

    def score(self, model: DetectionModel, image: LazyImage) -> float:
        return float(model.predict(image).confidences.max(initial=0.0))
