"""torchvision's Faster R-CNN with a ResNet-50 feature pyramid."""

from collections.abc import Sequence
from typing import Any, NamedTuple

import torch
from torch import Tensor
from torch.nn import functional
from torchvision.models import detection
from torchvision.models.detection.backbone_utils import resnet_fpn_backbone
from torchvision.models.detection.roi_heads import fastrcnn_loss
from torchvision.ops import roi_align

from boxloop_model.data.box_batch import BoxBatch, compute_areas, compute_ious, compute_nms_mask, gather_rows
from boxloop_model.detectors.full.architectures.anchor_based import (
    AnchorBasedNetwork,
    decode_boxes,
    sum_losses,
    to_torchvision_targets,
)
from boxloop_model.detectors.full.network import NetworkOutput, Target, TrainingConfig

RPN_PROPOSAL_COUNT = 1000  # per level before NMS, and in total after it
RPN_NMS_IOU_THRESHOLD = 0.7
EMBEDDING_LEVEL_NAME = "2"  # stride 16

# The parameters of torchvision's MultiScaleRoIAlign. Pyramid level k has a stride of 2**k pixels.
MIN_ROI_LEVEL = 2
MAX_ROI_LEVEL = 5
CANONICAL_ROI_LEVEL = 4
CANONICAL_ROI_SIDE_PX = 224


class _RpnOutput(NamedTuple):
    feature_maps: dict[str, Tensor]
    objectness_logits: Tensor
    """Shape (images, anchors, 1)."""
    box_deltas: Tensor
    """Shape (images, anchors, 4)."""
    anchors: Tensor
    """Shape (anchors, 4)."""
    proposals: BoxBatch
    """Suppressed proposals remain as rows with a score of 0."""


class _RoiHeadOutput(NamedTuple):
    class_logits: Tensor
    """Shape (proposals of all images, 1 + classes), with the background first."""
    box_deltas: Tensor
    """Shape (proposals of all images, 4 × (1 + classes))."""


class FasterRcnn(AnchorBasedNetwork):
    training_config = TrainingConfig(input_side_px=800)
    coco_weights = detection.FasterRCNN_ResNet50_FPN_Weights.COCO_V1
    class_bias_name = "roi_heads.box_predictor.cls_score.bias"
    biases_per_class = 1

    @staticmethod
    def build_model(num_classes: int) -> Any:
        return detection.FasterRCNN(resnet_fpn_backbone(backbone_name="resnet50", weights=None), num_classes)

    def compute_loss(self, inputs: Tensor, targets: Sequence[Target]) -> Tensor:
        rpn_output = self._run_rpn(inputs)
        rpn_losses = self._compute_rpn_losses(rpn_output, targets)
        roi_losses = self._compute_roi_losses(rpn_output, targets)
        return sum_losses([*rpn_losses, *roi_losses])

    def predict_candidates(self, inputs: Tensor) -> NetworkOutput:
        """Return one box per proposal: the regression for its top class, with the scores of all classes."""
        image_count = len(inputs)
        rpn_output = self._run_rpn(inputs)
        proposals = rpn_output.proposals
        roi_output = self._run_roi_head(rpn_output.feature_maps, list(proposals.xyxy_px))
        class_scores = roi_output.class_logits.softmax(-1)[:, 1:]
        deltas_by_class = roi_output.box_deltas.unflatten(1, (-1, 4))
        box_deltas = gather_rows(deltas_by_class, 1 + class_scores.argmax(-1, keepdim=True))
        xyxy_px = decode_boxes(self.model.roi_heads.box_coder, box_deltas.view(image_count, -1, 4), proposals.xyxy_px)
        boxes = BoxBatch(xyxy_px, class_scores.unflatten(0, (image_count, -1))).mask_boxes(proposals.confidences > 0)
        return NetworkOutput(boxes, rpn_output.feature_maps[EMBEDDING_LEVEL_NAME], proposals, xyxy_px)

    def _compute_rpn_losses(self, output: _RpnOutput, targets: Sequence[Target]) -> Sequence[Tensor]:
        rpn = self.model.rpn
        anchors_by_image = [output.anchors] * len(targets)
        anchor_labels, matched_boxes = rpn.assign_targets_to_anchors(anchors_by_image, to_torchvision_targets(targets))
        regression_targets = rpn.box_coder.encode(matched_boxes, anchors_by_image)
        return rpn.compute_loss(
            output.objectness_logits.flatten(), output.box_deltas.flatten(0, 1), anchor_labels, regression_targets
        )

    def _compute_roi_losses(self, rpn_output: _RpnOutput, targets: Sequence[Target]) -> Sequence[Tensor]:
        proposals = rpn_output.proposals
        kept_proposals = [
            xyxy_px[is_kept] for xyxy_px, is_kept in zip(proposals.xyxy_px, proposals.confidences > 0, strict=True)
        ]
        rois, _, roi_labels, regression_targets = self.model.roi_heads.select_training_samples(
            kept_proposals, to_torchvision_targets(targets)
        )
        output = self._run_roi_head(rpn_output.feature_maps, rois)
        logits_by_image = output.class_logits.split([len(image_rois) for image_rois in rois])
        masked_logits = [
            self.mask_unannotated_classes(logits[None], [target])[0]
            for logits, target in zip(logits_by_image, targets, strict=True)
        ]
        return fastrcnn_loss(torch.cat(masked_logits), output.box_deltas, roi_labels, regression_targets)

    def _run_rpn(self, inputs: Tensor) -> _RpnOutput:
        """Run the backbone and the region proposal network."""
        rpn = self.model.rpn
        with self.device_config.autocast():
            feature_maps = self.model.backbone(inputs)
            logit_maps, delta_maps = rpn.head(list(feature_maps.values()))
        logits_by_level = [_flatten_anchor_map(logit_map, values_per_anchor=1) for logit_map in logit_maps]
        deltas_by_level = [_flatten_anchor_map(delta_map, values_per_anchor=4) for delta_map in delta_maps]
        anchors = self.get_anchors(rpn.anchor_generator, list(feature_maps.values()))
        with torch.no_grad():
            anchors_by_level = anchors.split([logits.shape[1] for logits in logits_by_level])
            levels = zip(logits_by_level, deltas_by_level, anchors_by_level, strict=True)
            proposals_by_level = [self._select_proposals(*level) for level in levels]
            proposals = BoxBatch.join(proposals_by_level).select_top_k(RPN_PROPOSAL_COUNT)
        return _RpnOutput(
            feature_maps, torch.cat(logits_by_level, 1), torch.cat(deltas_by_level, 1), anchors, proposals
        )

    def _select_proposals(self, objectness_logits: Tensor, box_deltas: Tensor, anchors: Tensor) -> BoxBatch:
        """Decode the top anchors of one pyramid level, and apply non-maximum suppression."""
        top_logits, top_indices = objectness_logits[..., 0].topk(min(RPN_PROPOSAL_COUNT, len(anchors)))
        xyxy_px = decode_boxes(self.model.rpn.box_coder, gather_rows(box_deltas, top_indices), anchors[top_indices])
        boxes = BoxBatch(xyxy_px, top_logits.sigmoid()[..., None]).clip_to(self.max_xyxy_px)
        is_overlapping = compute_ious(boxes.xyxy_px, boxes.xyxy_px) > RPN_NMS_IOU_THRESHOLD
        return boxes.mask_boxes(compute_nms_mask(is_overlapping))

    def _run_roi_head(self, feature_maps: dict[str, Tensor], rois: list[Tensor]) -> _RoiHeadOutput:
        """Classify and regress `rois`, which has a tensor of shape (boxes, 4) for each image."""
        roi_heads = self.model.roi_heads
        float_maps = {
            name: feature_map.to(torch.float32, memory_format=torch.contiguous_format)
            for name, feature_map in feature_maps.items()
        }
        if torch.compiler.is_exporting():
            pooled = _pool_rois_for_export(float_maps, rois[0])
        else:
            width, height = self.config.size
            pooled = roi_heads.box_roi_pool(float_maps, rois, [(height, width)] * len(rois))
        with self.device_config.autocast():
            roi_features = roi_heads.box_head(pooled)
        return _RoiHeadOutput(*roi_heads.box_predictor(roi_features.float()))


def _flatten_anchor_map(anchor_map: Tensor, values_per_anchor: int) -> Tensor:
    """Reshape (images, anchors per location × values, rows, columns) to float32 (images, anchors, values)."""
    return anchor_map.permute(0, 2, 3, 1).reshape(len(anchor_map), -1, values_per_anchor).float()


def _pool_rois_for_export(feature_maps: dict[str, Tensor], xyxy_px: Tensor) -> Tensor:
    """Compute torchvision's multi-scale RoIAlign for one image, whose selection of boxes by level does not export.

    Every box is pooled from every level, and the results of the other levels are multiplied by 0.
    """
    sides_px = compute_areas(xyxy_px).clamp(min=1).sqrt()
    assigned_levels = (CANONICAL_ROI_LEVEL + (sides_px / CANONICAL_ROI_SIDE_PX).log2() + 1e-6).floor()
    assigned_levels = assigned_levels.clamp(MIN_ROI_LEVEL, MAX_ROI_LEVEL)[:, None, None, None]
    rois = functional.pad(xyxy_px, (1, 0))  # the first column is the image index, 0
    pooled_by_level = []
    for level in range(MIN_ROI_LEVEL, MAX_ROI_LEVEL + 1):
        feature_map = feature_maps[str(level - MIN_ROI_LEVEL)]
        pooled = roi_align(feature_map, rois, output_size=7, spatial_scale=2.0**-level, sampling_ratio=2)
        pooled_by_level.append(pooled * (assigned_levels == level))
    return sum(pooled_by_level[1:], start=pooled_by_level[0])
