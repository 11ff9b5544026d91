"""The attention implementation that the frozen networks use on each device."""

from typing import Any

import torch
from torch import Tensor, nn
from transformers import AttentionInterface

from boxloop_model.runtime.device import DeviceConfig

PER_HEAD_ATTENTION = "by_head"


def compute_attention_per_head(
    module: nn.Module, query: Tensor, key: Tensor, value: Tensor, mask: None, scaling: float, **_: Any
) -> tuple[Tensor, None]:
    """Compute scaled dot-product attention one head at a time, for a batch of exactly one unpadded image.

    One head's scores fit in the CPU's cache, which makes this twice as fast as PyTorch's fused kernel. The signature is
    that of transformers' `AttentionInterface`: the inputs have shape (1, heads, tokens, channels), and the result is
    the output, shape (1, tokens, heads, channels), and None for the attention weights.
    """
    head_outputs = [
        (head_query @ head_key.T).softmax(-1) @ head_value
        for head_query, head_key, head_value in zip(query[0] * scaling, key[0], value[0], strict=True)
    ]
    return torch.stack(head_outputs, dim=1)[None], None


AttentionInterface.register(PER_HEAD_ATTENTION, compute_attention_per_head)


def select_attention(device_config: DeviceConfig) -> str:
    """Return the value for transformers' `attn_implementation`."""
    is_bfloat16_cpu = device_config == DeviceConfig(torch.device("cpu"), torch.bfloat16)
    return PER_HEAD_ATTENTION if is_bfloat16_cpu else "sdpa"
