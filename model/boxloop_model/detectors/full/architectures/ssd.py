"""torchvision's SSD300 with a VGG-16 backbone.

The hyperparameters follow de Boer et al., "Rapid Annotation Tool to Train Novel Concept Detectors with Active
Learning".
"""

from collections.abc import Sequence
from typing import Any

from torch import Tensor, nn
from torchvision.models import detection
from torchvision.ops import box_iou

from boxloop_model.detectors.full.architectures.anchor_based import to_torchvision_targets
from boxloop_model.detectors.full.architectures.single_stage import SingleStageNetwork
from boxloop_model.detectors.full.network import Target, TrainingConfig

FROZEN_CONV_COUNT = 3
SSD_LAYER_BY_VGG_LAYER = {
    **{f"features.{index}": f"backbone.features.{index}" for index in (0, 2, 5, 7, 10, 12, 14, 17, 19, 21)},
    **{f"features.{index}": f"backbone.extra.0.{index - 23}" for index in (24, 26, 28)},
}


class Ssd(SingleStageNetwork):
    training_config = TrainingConfig(
        input_side_px=300,
        has_fixed_input=True,
        epochs=20,
        batch_size=4,
        learning_rate=3e-4,
        max_log_scale=0,
        trains_on_empty_images=False,
        restores_lowest_loss=True,
        nms_iou_threshold=0.45,
    )
    coco_weights = detection.SSD300_VGG16_Weights.COCO_V1
    class_bias_name = "head.classification_head.module_list.0.bias"
    biases_per_class = 4  # anchors per location of the first level
    detector_normalization = {"mean": (0.48235, 0.45882, 0.40784), "std": (1 / 255, 1 / 255, 1 / 255)}

    @staticmethod
    def build_model(num_classes: int) -> Any:
        model = detection.ssd300_vgg16(weights=None, weights_backbone=None, num_classes=num_classes)
        conv_layers = [layer for layer in model.backbone.features if isinstance(layer, nn.Conv2d)]
        for layer in conv_layers[:FROZEN_CONV_COUNT]:
            layer.requires_grad_(False)
        return model

    @staticmethod
    def rename_backbone_tensors(tensors: dict[str, Tensor]) -> dict[str, Tensor]:
        return {
            f"{ssd_layer}.{parameter}": tensors[f"{vgg_layer}.{parameter}"]
            for vgg_layer, ssd_layer in SSD_LAYER_BY_VGG_LAYER.items()
            for parameter in ("weight", "bias")
            if f"{vgg_layer}.{parameter}" in tensors
        }

    def compute_class_scores(self, class_logits: Tensor) -> Tensor:
        return class_logits.softmax(-1)[..., 1:]

    def compute_head_losses(
        self, head_outputs: dict[str, Tensor], anchors: Tensor, targets: Sequence[Target]
    ) -> dict[str, Tensor]:
        matches = [self.model.proposal_matcher(box_iou(target.xyxy_px, anchors)) for target in targets]
        return self.model.compute_loss(to_torchvision_targets(targets), head_outputs, [anchors] * len(targets), matches)
