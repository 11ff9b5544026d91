"""The common part of torchvision's detectors, whose layers and losses are used without their `forward` methods.

Those methods postprocess image by image, keep one score per box, and create anchors in the features' dtype, which in
bfloat16 moves them by several pixels. The subclasses therefore call the submodules directly.
"""

from abc import abstractmethod
from collections.abc import Iterable, Sequence
from typing import Any

import torch
from torch import Tensor
from torchvision.models.detection.image_list import ImageList

from boxloop_model.detectors.full.network import Color, Network, NetworkConfig, Target
from boxloop_model.runtime.batch_norm import fold_batch_norms_dynamically
from boxloop_model.runtime.device import DeviceConfig

TYPICAL_FEATURE_RMS = 0.25
MAX_UNCALIBRATED_FEATURE_RMS = 1


class AnchorBasedNetwork(Network):
    coco_weights: Any
    """The member of torchvision's weights enum that is the default checkpoint."""
    class_bias_name: str
    """The key of a class layer's bias. It identifies a whole detector's checkpoint and gives its class count."""
    biases_per_class: int
    detector_normalization: dict[str, Color] = {}
    """The NetworkConfig fields `mean` and `std` for a whole detector's checkpoint, if they are not ImageNet's."""

    def __init__(self, config: NetworkConfig, device_config: DeviceConfig) -> None:
        super().__init__(config, device_config)
        self.model = self.build_model(config.class_count + 1)
        fold_batch_norms_dynamically(self.model.backbone)
        self._anchors: Tensor | None = None

    @staticmethod
    @abstractmethod
    def build_model(num_classes: int) -> Any:
        """Return torchvision's model with random weights. As in torchvision, `num_classes` includes the background."""

    @staticmethod
    def rename_backbone_tensors(tensors: dict[str, Tensor]) -> dict[str, Tensor]:
        """Return an image classifier's tensors under the keys that they have in the detector."""
        return {f"backbone.body.{name}": tensor for name, tensor in tensors.items()}

    @torch.no_grad()
    def calibrate_new_layers(self, inputs: Tensor) -> None:
        """Scale down the feature pyramid's input layers where the backbone's features are large.

        Some ImageNet training procedures give features of ten times the typical magnitude, which saturate new heads.
        """
        backbone = self.model.backbone
        if not hasattr(backbone, "fpn"):
            return
        for feature_map, lateral_block in zip(backbone.body(inputs).values(), backbone.fpn.inner_blocks, strict=True):
            feature_rms = feature_map.square().mean().sqrt()
            if feature_rms > MAX_UNCALIBRATED_FEATURE_RMS:
                lateral_block[0].weight *= TYPICAL_FEATURE_RMS / feature_rms

    def get_anchors(self, anchor_generator: Any, feature_maps: Sequence[Tensor]) -> Tensor:
        """Return the float32 anchors of all levels, shape (anchors, 4). They are cached, as the input size is fixed."""
        if self._anchors is None or self._anchors.device != feature_maps[0].device:
            width, height = self.config.size
            with torch.inference_mode(False):
                # The generator reads only shapes, dtypes and devices, so tensors without channels suffice.
                empty_images = ImageList(torch.empty(1, 0, height, width), [(height, width)])
                empty_maps = [torch.empty(1, 0, *level.shape[2:], device=level.device) for level in feature_maps]
                (self._anchors,) = anchor_generator(empty_images, empty_maps)
        return self._anchors


def decode_boxes(box_coder: Any, box_deltas: Tensor, reference_xyxy_px: Tensor) -> Tensor:
    """Apply regression outputs to anchors or proposals. Both tensors and the result have shape (images, boxes, 4)."""
    xyxy_px = box_coder.decode_single(box_deltas.flatten(0, 1).float(), reference_xyxy_px.flatten(0, 1))
    return xyxy_px.view(box_deltas.shape)


def sum_losses(losses: Iterable[Tensor]) -> Tensor:
    return torch.stack(list(losses)).sum()


def to_torchvision_targets(targets: Sequence[Target]) -> list[dict[str, Tensor]]:
    """Return the targets in torchvision's format, where label 0 is the background."""
    return [{"boxes": target.xyxy_px, "labels": target.classes + 1} for target in targets]
