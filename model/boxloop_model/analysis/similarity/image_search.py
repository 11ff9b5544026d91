"""Ranks images by their similarity to a few example boxes."""

from collections.abc import Sequence

import torch
from torch import Tensor
from torch.nn import functional

from boxloop_model.data.boxes import Array, scale_xyxy
from boxloop_model.features.pooling import RoiPooler
from boxloop_model.features.types import VIT_LAST, ImageFeatures

WHITENING_CELLS_PER_IMAGE = 300
WHITENING_SHRINKAGE = 0.3
"""The fraction of the mean variance that is added to each variance. Without it, whitening mostly amplifies noise."""
SCENE_WEIGHT = 0.25
"""The weight of the whole image's similarity, since a class tends to occur in the same surroundings."""


class SimilarityScorer:
    """Scores an image by its region that is most similar to an example, and to a lesser degree by its whole scene.

    The features are whitened against a sample of the pool. What distinguishes an example then counts, and not the
    water or the road that it shares with every image.
    """

    def __init__(self, examples: Sequence[tuple[ImageFeatures, Array]], background: Sequence[ImageFeatures]) -> None:
        """Each example is an image with one box in normalized xyxy, shape (4,). `background` is the pool's sample."""
        rng = torch.Generator().manual_seed(0)
        cell_sample = torch.cat([_sample_cells(features, rng) for features in background])
        variances, axes = torch.linalg.eigh(cell_sample.T.cov())
        self._mean = cell_sample.mean(0)
        self._whitening_matrix = axes * (variances + WHITENING_SHRINKAGE * variances.mean()).rsqrt()

        box_embeddings = []
        for features, xyxy_normalized in examples:
            xyxy_px = torch.tensor(scale_xyxy(xyxy_normalized, features.size)[None]).float()
            box_embeddings.append(RoiPooler(features).pool_roi(xyxy_px))
        queries = functional.normalize(self._whiten_embeddings(torch.cat(box_embeddings)))
        mean_query = functional.normalize(queries.mean(0, keepdim=True))
        self._region_queries = torch.cat([queries, mean_query])
        scenes = [self._whiten_embeddings(features.maps[VIT_LAST].mean) for features, _ in examples]
        self._scene_queries = functional.normalize(torch.stack(scenes))

    def score(self, features: ImageFeatures) -> float:
        """Return a weighted mean of two cosine similarities, from −1 to 1. A region is 2×2 cells."""
        feature_map = features.maps[VIT_LAST]
        scene = self._whiten_embeddings(feature_map.mean)
        components = (feature_map.codes * feature_map.steps).permute(2, 0, 1)
        region_components = functional.avg_pool2d(components, 2, stride=1).flatten(1).T
        regions = region_components @ (feature_map.basis @ self._whitening_matrix) + scene
        region_similarities = functional.normalize(regions) @ self._region_queries.T
        scene_similarities = self._scene_queries @ functional.normalize(scene, dim=0)
        return float((1 - SCENE_WEIGHT) * region_similarities.max() + SCENE_WEIGHT * scene_similarities.max())

    def _whiten_embeddings(self, embeddings: Tensor) -> Tensor:
        return (embeddings - self._mean) @ self._whitening_matrix


def _sample_cells(features: ImageFeatures, rng: torch.Generator) -> Tensor:
    """Return the embeddings of random cells of the encoder's last layer, shape (cells, channels)."""
    feature_map = features.maps[VIT_LAST]
    cells = (feature_map.codes * feature_map.steps).flatten(0, 1) @ feature_map.basis + feature_map.mean
    return cells[torch.randperm(len(cells), generator=rng)[:WHITENING_CELLS_PER_IMAGE]]
