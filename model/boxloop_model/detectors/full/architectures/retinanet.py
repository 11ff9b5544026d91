"""torchvision's RetinaNet with a ResNet-50 feature pyramid."""

from collections.abc import Sequence
from typing import Any

from torch import Tensor
from torchvision.models import detection
from torchvision.models.detection.backbone_utils import resnet_fpn_backbone
from torchvision.ops.feature_pyramid_network import LastLevelP6P7

from boxloop_model.detectors.full.architectures.anchor_based import to_torchvision_targets
from boxloop_model.detectors.full.architectures.single_stage import SingleStageNetwork
from boxloop_model.detectors.full.network import Target, TrainingConfig


class RetinaNet(SingleStageNetwork):
    training_config = TrainingConfig(input_side_px=800, confidence_threshold=0.4)
    coco_weights = detection.RetinaNet_ResNet50_FPN_Weights.COCO_V1
    class_bias_name = "head.classification_head.cls_logits.bias"
    biases_per_class = 9  # anchors per location

    @staticmethod
    def build_model(num_classes: int) -> Any:
        backbone = resnet_fpn_backbone(
            backbone_name="resnet50", weights=None, returned_layers=[2, 3, 4], extra_blocks=LastLevelP6P7(256, 256)
        )
        return detection.RetinaNet(backbone, num_classes)

    def compute_class_scores(self, class_logits: Tensor) -> Tensor:
        return class_logits[..., 1:].sigmoid()

    def compute_head_losses(
        self, head_outputs: dict[str, Tensor], anchors: Tensor, targets: Sequence[Target]
    ) -> dict[str, Tensor]:
        return self.model.compute_loss(to_torchvision_targets(targets), head_outputs, [anchors] * len(targets))
