"""Reduces each feature map to its own leading principal components.

Every input has its own basis, so the result depends on no project and no labels.
"""

from typing import NamedTuple

import torch
from torch import Tensor
from torch.nn import functional

from boxloop_model.features.types import RESNET_LAYER2, RESNET_LAYER3, VIT_INTERMEDIATE, VIT_LAST

MAP_RANKS = {VIT_INTERMEDIATE: 112, VIT_LAST: 112, RESNET_LAYER3: 64, RESNET_LAYER2: 48}
"""The number of components that is kept of each map."""
OVERSAMPLING = 16
"""The number of dimensions that the random subspace has beyond the rank."""


class Factorization(NamedTuple):
    """A map is approximately `coefficients @ basis + mean`. In a batch, each tensor has one more leading axis."""

    coefficients: Tensor
    """Shape (rows, columns, rank)."""
    basis: Tensor
    """Orthonormal rows, strongest first, shape (rank, channels)."""
    mean: Tensor
    """Shape (channels,)."""

    def select_image(self, index: int) -> Factorization:
        """Return the factorization of one image of a batch."""
        return Factorization(self.coefficients[index], self.basis[index], self.mean[index])


def factorize_maps(maps: dict[str, Tensor]) -> dict[str, Factorization]:
    """Factorize maps of shape (images, rows, columns, channels). The results are batches on the CPU."""
    return {name: _factorize_batch(features, MAP_RANKS[name]) for name, features in maps.items()}


def create_random_projection(cell_count: int, rank: int) -> Tensor:
    """Return a Gaussian matrix from a fixed seed, shape (cell_count, rank + OVERSAMPLING)."""
    return torch.randn(cell_count, rank + OVERSAMPLING, generator=torch.Generator().manual_seed(0))


def _factorize_batch(features: Tensor, rank: int) -> Factorization:
    """Apply randomized subspace iteration (Halko, Martinsson and Tropp, 2011) to each image."""
    mean = features.float().mean((1, 2))
    centered = (features - mean[:, None, None]).flatten(1, 2)
    # The networks' precision, which may be bfloat16, is sufficient for finding the subspace.
    low_precision = centered.to(features.dtype)
    random_projection = create_random_projection(centered.shape[1], rank).to(low_precision)
    subspace = _orthonormalize_columns(low_precision.mT @ random_projection)
    subspace = _orthonormalize_columns(low_precision.mT @ (low_precision @ subspace.to(low_precision)))
    projected = centered @ subspace
    eigenvectors = torch.linalg.eigh((projected.mT @ projected).double()).eigenvectors
    principal_axes = eigenvectors.flip(2)[..., :rank].float()
    coefficients = (projected @ principal_axes).unflatten(1, features.shape[1:3])
    basis = (subspace @ principal_axes).mT
    return Factorization(coefficients.cpu(), basis.cpu(), mean.cpu())


def _orthonormalize_columns(matrices: Tensor) -> Tensor:
    """Return an orthonormal basis of each matrix's column space. Both have shape (images, channels, columns)."""
    if len(matrices) == 1:
        return torch.linalg.qr(matrices.float()).Q
    # A GPU computes a batch of QR decompositions sequentially, but a batch of Cholesky decompositions in parallel.
    matrices = functional.normalize(matrices.double(), dim=1)
    identity = torch.eye(matrices.shape[2], device=matrices.device, dtype=matrices.dtype)
    gram = matrices.mT @ matrices + 1e-12 * identity
    upper_factor = torch.linalg.cholesky_ex(gram).L.mT
    return torch.linalg.solve_triangular(upper_factor, matrices, upper=True, left=False).float()
