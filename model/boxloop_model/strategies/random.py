"""Random order: the baseline of de Boer et al. (section IV.A.2) and of Yu et al."""

from boxloop_model.data.images import LazyImage
from boxloop_model.interfaces import DetectionModel
from boxloop_model.strategies.interface import ScoringStrategy


class Random(ScoringStrategy):
    reason = "In random order"
    needs_representative_pool = True
    measure = None

    def score(self, model: DetectionModel, image: LazyImage) -> float:
        """Return a constant. The images are already shuffled, and the sort is stable."""
        return 0.0
