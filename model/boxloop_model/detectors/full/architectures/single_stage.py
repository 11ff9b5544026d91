"""The forward pass that RetinaNet and SSD share: one head classifies and regresses every anchor."""

from abc import abstractmethod
from collections.abc import Sequence
from typing import NamedTuple

from torch import Tensor

from boxloop_model.data.box_batch import BoxBatch, gather_rows
from boxloop_model.detectors.full.architectures.anchor_based import AnchorBasedNetwork, decode_boxes, sum_losses
from boxloop_model.detectors.full.network import MAX_BOXES_BEFORE_NMS, NetworkOutput, Target

EMBEDDING_LEVEL_INDEX = 1


class _HeadOutput(NamedTuple):
    class_logits: Tensor
    """Shape (images, anchors, 1 + classes), with the background first."""
    box_deltas: Tensor
    """Shape (images, anchors, 4)."""
    anchors: Tensor
    """Shape (anchors, 4)."""
    feature_map: Tensor


class SingleStageNetwork(AnchorBasedNetwork):
    @abstractmethod
    def compute_class_scores(self, class_logits: Tensor) -> Tensor:
        """Convert logits of shape (images, anchors, 1 + classes) to scores of shape (images, anchors, classes)."""

    @abstractmethod
    def compute_head_losses(
        self, head_outputs: dict[str, Tensor], anchors: Tensor, targets: Sequence[Target]
    ) -> dict[str, Tensor]:
        """Return the terms of torchvision's loss. `head_outputs` has the keys of torchvision's head."""

    def compute_loss(self, inputs: Tensor, targets: Sequence[Target]) -> Tensor:
        output = self._run_head(inputs)
        head_outputs = {
            "cls_logits": self.mask_unannotated_classes(output.class_logits, targets),
            "bbox_regression": output.box_deltas,
        }
        return sum_losses(self.compute_head_losses(head_outputs, output.anchors, targets).values())

    def predict_candidates(self, inputs: Tensor) -> NetworkOutput:
        output = self._run_head(inputs)
        class_scores = self.compute_class_scores(output.class_logits)
        top_indices = class_scores.amax(-1).topk(min(MAX_BOXES_BEFORE_NMS, len(output.anchors))).indices
        box_deltas = gather_rows(output.box_deltas, top_indices)
        xyxy_px = decode_boxes(self.model.box_coder, box_deltas, output.anchors[top_indices])
        return NetworkOutput(BoxBatch(xyxy_px, gather_rows(class_scores, top_indices)), output.feature_map)

    def _run_head(self, inputs: Tensor) -> _HeadOutput:
        with self.device_config.autocast():
            feature_maps = list(self.model.backbone(inputs).values())
            head_outputs = self.model.head(feature_maps)
        return _HeadOutput(
            class_logits=head_outputs["cls_logits"].float(),
            box_deltas=head_outputs["bbox_regression"].float(),
            anchors=self.get_anchors(self.model.anchor_generator, feature_maps),
            feature_map=feature_maps[EMBEDDING_LEVEL_INDEX],
        )
