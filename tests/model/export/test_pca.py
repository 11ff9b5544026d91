import pytest
import torch

from boxloop_model.export.pca import factorize_batch
from boxloop_model.features.factorization import create_random_projection, factorize_maps
from boxloop_model.features.types import VIT_LAST


@pytest.mark.parametrize("seed", range(3))
def test_exportable_pca_spans_the_same_subspaces_as_the_eigendecomposition(seed):
    torch.manual_seed(seed)
    coefficients = torch.randn(1, 30, 40, 384) * torch.arange(1, 385) ** -0.7
    maps = coefficients @ torch.linalg.qr(torch.randn(384, 384)).Q
    random_projection = create_random_projection(1200, 112)
    orthogonal_matrix = torch.linalg.qr(random_projection[:128]).Q
    actual_basis = factorize_batch(maps, 112, random_projection, orthogonal_matrix).basis[0]
    expected_basis = factorize_maps({VIT_LAST: maps})[VIT_LAST].basis[0]
    for rank in (32, 48, 112):
        # The sum equals the rank if the two subspaces are the same.
        assert (actual_basis[:rank] @ expected_basis[:rank].T).square().sum() > rank - 1
