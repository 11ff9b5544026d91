"""The Network for any model that transformers' AutoModelForObjectDetection builds."""

from collections.abc import Sequence
from contextlib import ExitStack
from functools import partial
from typing import Any

import torch
from torch import Tensor, nn
from torchvision.ops import box_convert
from transformers import AutoConfig, AutoModelForObjectDetection

from boxloop_model.data.box_batch import BoxBatch
from boxloop_model.detectors.full.network import (
    Network,
    NetworkConfig,
    NetworkOutput,
    Target,
    TrainingConfig,
    is_class_layer,
)
from boxloop_model.errors import TrainingError
from boxloop_model.runtime.device import DeviceConfig
from boxloop_model.utils.error_causes import format_cause

QUERY_MAP_SIDE = 16  # rows and columns of the feature map that is built from the queries


class TransformersNetwork(Network):
    training_config = TrainingConfig(
        input_side_px=640,
        epochs=30,
        batch_size=4,
        backbone_learning_rate=1e-5,
        max_gradient_norm=0.1,
        nms_iou_threshold=None,
    )
    first_class_index = 0

    def __init__(self, config: NetworkConfig, device_config: DeviceConfig) -> None:
        super().__init__(config, device_config)
        options = dict(config.transformers_config or {})
        options["id2label"] = {index: str(index) for index in range(config.class_count)}
        options["label2id"] = {str(index): index for index in range(config.class_count)}
        if options.get("anchor_image_size"):  # RT-DETR, D-FINE: without it, anchors are computed for the actual input
            options["anchor_image_size"] = None
        self.model = AutoModelForObjectDetection.from_config(AutoConfig.for_model(**options))
        for name, layer in self.model.named_modules():
            if "bbox" in name and isinstance(layer, nn.Linear):  # bfloat16 would round the boxes by several pixels
                layer.forward = partial(_apply_linear_in_float32, layer)  # type: ignore[method-assign]

    def compute_loss(self, inputs: Tensor, targets: Sequence[Target]) -> Tensor:
        labels = [
            {"class_labels": target.classes, "boxes": box_convert(target.xyxy_px / self.max_xyxy_px, "xyxy", "cxcywh")}
            for target in targets
        ]

        def mask_output(layer: nn.Module, layer_inputs: Any, logits: Tensor) -> Tensor:
            return self.mask_unannotated_classes(logits, targets)

        with self.device_config.autocast(), ExitStack() as hooks:
            for layer in self._list_class_layers():  # the model computes its loss from these layers' outputs
                hooks.enter_context(layer.register_forward_hook(mask_output))
            return self.model(pixel_values=inputs, labels=labels).loss

    def predict_candidates(self, inputs: Tensor) -> NetworkOutput:
        with self.device_config.autocast():
            output = self.model(pixel_values=inputs)
        logits = output.logits.float()
        class_count = self.config.class_count
        has_background_logit = logits.shape[-1] > class_count
        class_scores = logits.softmax(-1)[..., :class_count] if has_background_logit else logits.sigmoid()
        xyxy_px = box_convert(output.pred_boxes.float(), "cxcywh", "xyxy") * self.max_xyxy_px
        query_count = xyxy_px.shape[1]
        query_features = output.last_hidden_state[:, -query_count:].float()
        return NetworkOutput(BoxBatch(xyxy_px, class_scores), self._create_feature_map(query_features, xyxy_px))

    def check_input_size(self) -> None:
        width, height = self.config.size
        try:
            with torch.no_grad():
                self.eval().predict_candidates(torch.zeros(1, 3, height, width, device=self.device_config.device))
        except torch.OutOfMemoryError:
            return  # training and prediction report it
        except Exception as error:
            raise TrainingError(
                f"{self.config.detector} cannot detect boxes in an input of {width}×{height} pixels "
                f"({format_cause(error)}). Set BOXLOOP_IMAGE_SIZE to the size it was pretrained at, "
                "or use another detector."
            ) from error

    def _list_class_layers(self) -> list[nn.Module]:
        layers = self.model.named_modules()
        return [layer for name, layer in layers if isinstance(layer, nn.Linear) and is_class_layer(name)]

    def _create_feature_map(self, query_features: Tensor, xyxy_px: Tensor) -> Tensor:
        """Build a feature map from the queries, because these architectures have no feature map in common.

        Each cell is a mean of `query_features`, shape (images, queries, channels), weighted by a Gaussian density over
        each query's box, so that small boxes dominate. The result has the shape (images, channels, rows, columns).
        """
        cell_indices = torch.arange(QUERY_MAP_SIDE, device=xyxy_px.device)
        cell_centers_px = (cell_indices + 0.5)[:, None] / QUERY_MAP_SIDE * self.max_xyxy_px[:2]
        box_centers_px = ((xyxy_px[..., :2] + xyxy_px[..., 2:]) / 2)[:, :, None]
        box_radii_px = ((xyxy_px[..., 2:] - xyxy_px[..., :2]) / 2 + 1)[:, :, None]
        log_densities = -((cell_centers_px - box_centers_px) / box_radii_px).square() - box_radii_px.log()
        x_log_densities, y_log_densities = log_densities.unbind(-1)  # each of shape (images, queries, side)
        query_weights = (y_log_densities[..., :, None] + x_log_densities[..., None, :]).flatten(2).softmax(1)
        return (query_features.mT @ query_weights).unflatten(2, (QUERY_MAP_SIDE, QUERY_MAP_SIDE))


def _apply_linear_in_float32(layer: Any, inputs: Tensor) -> Tensor:
    with torch.autocast(inputs.device.type, enabled=False):
        return nn.functional.linear(inputs.float(), layer.weight, layer.bias)
