"""The frozen proposer, DETR. Importing this module imports transformers, which takes seconds."""

from contextlib import ExitStack
from functools import partial
from typing import NamedTuple

import torch
from torch import Tensor, nn
from torchvision.ops import box_convert
from transformers import AutoModelForObjectDetection

from boxloop_model.errors import WeightsError
from boxloop_model.features.attention import select_attention
from boxloop_model.features.network_inputs import normalize_pixels
from boxloop_model.features.types import RESNET_LAYER2, RESNET_LAYER3, Proposals
from boxloop_model.runtime.batch_norm import fold_batch_norms
from boxloop_model.runtime.device import DeviceConfig
from boxloop_model.runtime.weights import PretrainedWeights


class ProposerOutput(NamedTuple):
    maps: dict[str, Tensor]
    """`RESNET_LAYER2` and `RESNET_LAYER3`, each of shape (images, rows, columns, channels)."""
    proposals: Proposals | None
    """A batch, or None if no proposals were requested."""


class Proposer(nn.Module):
    """A detector that proposes boxes. Its ResNet backbone also gives the feature maps that locate edges and parts."""

    def __init__(self, weights: PretrainedWeights, device_config: DeviceConfig) -> None:
        super().__init__()
        self._device_config = device_config
        self._model = weights.load(AutoModelForObjectDetection, attn_implementation=select_attention(device_config))
        resnet = self._model.model.backbone.model
        if not hasattr(resnet, "layer3"):
            raise WeightsError(
                f"The proposer {weights.source} has no timm ResNet backbone. "
                "Set BOXLOOP_PROPOSER to a DETR model that has one."
            )
        fold_batch_norms(resnet)
        self._model.to(device_config.device, device_config.dtype, memory_format=torch.channels_last)
        self._box_predictor = self._model.bbox_predictor.float()  # bfloat16 would round boxes to several pixels
        self._early_stages = nn.Sequential(resnet.conv1, resnet.act1, resnet.maxpool, resnet.layer1, resnet.layer2)

    def forward(self, pixels: Tensor, with_proposals: bool) -> ProposerOutput:
        """Run on RGB values from 0 to 255, shape (images, height, width, 3).

        Without proposals, only the backbone runs, and only up to `layer3`.
        """
        inputs = normalize_pixels(pixels, self._device_config)
        resnet = self._model.model.backbone.model
        maps: dict[str, Tensor] = {}

        def record_map(name: str, _stage: nn.Module, _inputs: object, output: Tensor) -> None:
            maps[name] = output.permute(0, 2, 3, 1)

        with ExitStack() as hooks:
            for name, stage in ((RESNET_LAYER2, resnet.layer2), (RESNET_LAYER3, resnet.layer3)):
                hook = stage.register_forward_hook(partial(record_map, name))
                hooks.callback(hook.remove)
            if not with_proposals:
                resnet.layer3(self._early_stages(inputs))
                return ProposerOutput(maps, None)
            queries = self._model.model(inputs).last_hidden_state
        return ProposerOutput(maps, self._decode_queries(queries, width=pixels.shape[2], height=pixels.shape[1]))

    def _decode_queries(self, queries: Tensor, width: int, height: int) -> Proposals:
        cxcywh_normalized = self._box_predictor(queries.float()).sigmoid()
        xyxy_normalized = box_convert(cxcywh_normalized, "cxcywh", "xyxy").clamp(0, 1)
        coordinates_px = [xyxy_normalized[..., index] * side for index, side in enumerate((width, height) * 2)]
        probabilities = self._model.class_labels_classifier(queries).float().softmax(-1)
        return Proposals(torch.stack(coordinates_px, dim=-1), probabilities[..., :-1], queries.float())
