"""Folds frozen batch normalization into the preceding convolution.

A frozen normalization layer is a scale and a shift per channel, which the convolution can apply at no extra cost.
"""

from collections.abc import Iterator
from functools import partial
from itertools import pairwise
from typing import Any, NamedTuple

from torch import Tensor, nn
from torch.nn import functional

BATCH_NORM_EPSILON = 1e-5


class _ConvNormPair(NamedTuple):
    parent: nn.Module
    conv: Any
    norm: Any
    norm_name: str


def fold_batch_norms(network: Any) -> None:
    """Merge the normalization layers into the convolutions' weights in place. `network` is then for inference only."""
    for parent, conv, norm, norm_name in _find_conv_norm_pairs(network):
        conv.weight, conv.bias = nn.utils.fuse_conv_bn_weights(
            conv.weight, conv.bias, norm.running_mean, norm.running_var, BATCH_NORM_EPSILON, norm.weight, norm.bias
        )
        setattr(parent, norm_name, nn.Identity())


def fold_batch_norms_dynamically(network: Any) -> None:
    """Make `network` fold its normalization layers in each forward pass, so that it remains trainable.

    The gradients and the state dict are the same as without folding.
    """
    for pair in _find_conv_norm_pairs(network):
        pair.conv.forward = partial(_apply_folded_conv, pair.conv, pair.norm)
        pair.norm.forward = _return_inputs


def _find_conv_norm_pairs(network: Any) -> Iterator[_ConvNormPair]:
    for parent in list(network.modules()):
        for (_, conv), (norm_name, norm) in pairwise(list(parent.named_children())):
            if isinstance(conv, nn.Conv2d) and hasattr(norm, "running_var"):
                yield _ConvNormPair(parent, conv, norm, norm_name)


def _apply_folded_conv(conv: Any, norm: Any, inputs: Tensor) -> Tensor:
    scale = norm.weight * (norm.running_var + norm.eps).rsqrt()
    weight = conv.weight * scale[:, None, None, None]
    bias = norm.bias - norm.running_mean * scale
    return functional.conv2d(inputs, weight, bias, conv.stride, conv.padding, conv.dilation, conv.groups)


def _return_inputs(inputs: Tensor) -> Tensor:
    return inputs
