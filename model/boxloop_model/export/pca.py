"""The PCA of `features.factorization` from matrix products alone, because ONNX has no matrix decompositions."""

from itertools import pairwise

import torch
from torch import Tensor

from boxloop_model.detectors.quick.heads.dense import AFFINITY_RANK
from boxloop_model.detectors.quick.heads.refiner import SIMILARITY_RANK
from boxloop_model.features.types import FeatureMap

PURIFICATION_ITERATIONS = 36
# The coefficients (a, b) of each step X ← aX − bXXᵀX. The first steps overshoot, to amplify small singular values.
NEWTON_SCHULZ_COEFFICIENTS = [(2.4, 2.048)] * 11 + [(1.5, 0.5)] * 7


def factorize_batch(features: Tensor, rank: int, random_projection: Tensor, orthogonal_matrix: Tensor) -> FeatureMap:
    """Factorize maps of shape (images, rows, columns, channels), without quantization.

    The heads use the leading `SIMILARITY_RANK`, the leading `AFFINITY_RANK` or all components, and depend only on the
    space that those span. So each range of components between these ranks gets some orthonormal basis of the right
    space, instead of the eigenvectors.

    `random_projection` comes from `create_random_projection`, with at least one row per cell. `orthogonal_matrix` is
    any orthogonal matrix with the same number of columns.
    """
    mean = features.mean((1, 2))
    centered = (features - mean[:, None, None]).flatten(1, 2)
    subspace = _orthonormalize_columns(centered.mT @ random_projection[: centered.shape[1]])
    subspace = _orthonormalize_columns(centered.mT @ (centered @ subspace))
    projected = centered @ subspace

    ranks = sorted({SIMILARITY_RANK, AFFINITY_RANK, rank})
    leading_projectors = _compute_leading_projectors(projected.mT @ projected, ranks)
    previous_projectors = torch.cat([torch.zeros_like(leading_projectors[:1]), leading_projectors[:-1]])
    range_projectors = leading_projectors - previous_projectors
    range_bases = [
        range_projectors[index] @ orthogonal_matrix[:, start:end]
        for index, (start, end) in enumerate(pairwise([0, *ranks]))
    ]
    axes = _orthonormalize_columns(torch.cat(range_bases, dim=2))
    coefficients = (projected @ axes).unflatten(1, features.shape[1:3])
    return FeatureMap(codes=coefficients, steps=torch.ones(len(mean), rank), basis=(subspace @ axes).mT, mean=mean)


def _orthonormalize_columns(matrix: Tensor) -> Tensor:
    """Return an orthonormal basis of each matrix's column space, by Newton-Schulz iteration."""
    matrix = _normalize_matrix(matrix)
    for linear_coefficient, cubic_coefficient in NEWTON_SCHULZ_COEFFICIENTS:
        matrix = torch.baddbmm(matrix, matrix, matrix.mT @ matrix, beta=linear_coefficient, alpha=-cubic_coefficient)
    return matrix


def _compute_leading_projectors(covariance: Tensor, ranks: list[int]) -> Tensor:
    """Return for each rank the projector onto that many leading eigenvectors, by trace-correcting purification.

    The result has shape (ranks, *covariance.shape).
    """
    target_traces = torch.tensor(ranks).float()[:, None, None, None]
    identity = torch.eye(covariance.shape[-1])
    projectors = _normalize_matrix(covariance).expand(len(ranks), -1, -1, -1)
    for _ in range(PURIFICATION_ITERATIONS):
        squared = projectors @ projectors
        traces = (projectors * identity).sum((2, 3), keepdim=True)
        projectors = torch.where(traces > target_traces, squared, 2 * projectors - squared)
    return projectors


def _normalize_matrix(matrix: Tensor) -> Tensor:
    """Divide each matrix by its Frobenius norm, so that no singular value exceeds 1."""
    return matrix / (matrix.square().sum((1, 2), keepdim=True).sqrt() + 1e-12)
