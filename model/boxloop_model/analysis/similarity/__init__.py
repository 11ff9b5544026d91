"""Search by example in the frozen features, without training: for boxes in one image, and for images in a pool."""

from boxloop_model.analysis.similarity.image_search import SimilarityScorer
from boxloop_model.analysis.similarity.similar_boxes import find_similar_boxes

__all__ = ["SimilarityScorer", "find_similar_boxes"]
