"""The Muon optimizer (Jordan et al., 2024): momentum, with each weight matrix's update approximately orthogonalized.

torch.optim.Muon accepts no convolution weights, and always computes in bfloat16, which most laptop CPUs only emulate.
"""

from collections import defaultdict
from collections.abc import Iterable
from typing import NamedTuple

import torch
from torch import Tensor

MUON_MOMENTUM = 0.9
MUON_WEIGHT_DECAY = 0.05
NEWTON_SCHULZ_COEFFICIENTS = (3.4445, -4.775, 2.0315)
NEWTON_SCHULZ_STEP_COUNT = 4


class _WeightGroup(NamedTuple):
    """Weights of one shape, which are updated as one batch of matrices."""

    weights: list[Tensor]
    momentum: Tensor


class Muon:
    def __init__(self, weights: Iterable[Tensor], dtype: torch.dtype) -> None:
        """Each of `weights` has at least two dimensions. `dtype` is the precision of the orthogonalization."""
        self._dtype = dtype
        weights_by_shape = defaultdict(list)
        for weight in weights:
            weights_by_shape[weight.shape].append(weight)
        self._groups = [
            _WeightGroup(group, torch.zeros_like(_stack_as_matrices(group))) for group in weights_by_shape.values()
        ]

    @torch.no_grad()
    def step(self, learning_rate: float) -> None:
        for weights, momentum in self._groups:
            gradients = _stack_as_matrices([weight.grad for weight in weights if weight.grad is not None])
            momentum.lerp_(gradients, 1 - MUON_MOMENTUM)
            nesterov_gradients = gradients.lerp_(momentum, MUON_MOMENTUM)
            updates = _orthogonalize_matrices(nesterov_gradients.to(self._dtype))
            for weight, update in zip(weights, updates, strict=True):
                weight_view = weight.movedim(1, -1)
                weight_view.mul_(1 - learning_rate * MUON_WEIGHT_DECAY)
                weight_view.sub_(update.view(weight_view.shape), alpha=learning_rate)


def _stack_as_matrices(tensors: list[Tensor]) -> Tensor:
    """Return shape (tensors, output channels, kernel area × input channels), which is the channels-last layout."""
    return torch.stack([tensor.detach().movedim(1, -1).flatten(1) for tensor in tensors])


def _orthogonalize_matrices(matrices: Tensor) -> Tensor:
    """Apply the Newton-Schulz iteration X ← aX + (bG + cG²)X, with G = XXᵀ, to a batch of matrices."""
    a, b, c = NEWTON_SCHULZ_COEFFICIENTS
    matrices = matrices / (matrices.norm(dim=(1, 2), keepdim=True) + 1e-7)
    for _ in range(NEWTON_SCHULZ_STEP_COUNT):
        gram = matrices @ matrices.mT
        polynomial = torch.baddbmm(gram, gram, gram, beta=b, alpha=c)
        matrices = torch.baddbmm(matrices, polynomial, matrices, beta=a)
    return matrices
