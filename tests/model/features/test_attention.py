import torch
from torch.nn import functional

from boxloop_model.features.attention import compute_attention_per_head


def test_attention_per_head_equals_scaled_dot_product_attention():
    generator = torch.Generator().manual_seed(0)
    query, key, value = (torch.randn(1, 3, token_count, 8, generator=generator) for token_count in (5, 7, 7))
    expected = functional.scaled_dot_product_attention(query, key, value, scale=0.3)
    actual, _ = compute_attention_per_head(None, query, key, value, None, scaling=0.3)
    assert torch.allclose(actual.transpose(1, 2), expected, atol=1e-5)
