"""The interface that each architecture implements for the training loop and for FullModel."""

from abc import ABC, abstractmethod
from collections.abc import Sequence
from dataclasses import dataclass
from typing import Annotated, Any, NamedTuple

import torch
from pydantic import BaseModel
from torch import Tensor, nn

from boxloop_model.data.box_batch import BoxBatch, compute_ious, compute_nms_mask
from boxloop_model.data.boxes import Size
from boxloop_model.runtime.device import DeviceConfig
from boxloop_model.runtime.normalization import IMAGENET_MEAN, IMAGENET_STD
from boxloop_model.utils.stored_keys import ALIAS_CONFIG, store_as

MAX_BOXES_BEFORE_NMS = 500
MAX_OUTPUT_BOXES = 100
MIN_OUTPUT_CONFIDENCE = 0.005
MASKED_LOGIT = -30.0  # a probability of 1e-13, whose logarithm is still finite
CLASS_LAYER_NAMES = (
    "cls_score",
    "cls_logits",
    "bbox_pred.",
    "classification_head.module_list",
    "class_labels_classifier",
    "class_embed",
    "score_head",
)
Color = tuple[float, float, float]
"""Red, green and blue, for pixel values from 0 to 1."""


class NetworkConfig(BaseModel):
    """Everything that is needed to build a network without its weights. The fields are stored in model.json."""

    model_config = ALIAS_CONFIG

    detector: str
    class_count: int
    """The number of classes without the background."""
    size: Size
    """The input size. Every image is resized to it, so that any images can form a batch."""
    mean: Color = IMAGENET_MEAN
    std: Annotated[Color, store_as("deviation")] = IMAGENET_STD
    transformers_config: Annotated[dict[str, Any] | None, store_as("config")] = None


@dataclass(frozen=True, kw_only=True)
class TrainingConfig:
    """The hyperparameters of an architecture."""

    input_side_px: int
    """The side of a square with the same area as the default input."""
    has_fixed_input: bool = False
    """Whether the input is always that square, regardless of the images and the settings."""
    epochs: int = 12
    batch_size: int = 8
    learning_rate: float = 1e-4
    backbone_learning_rate: float = 3e-5
    max_gradient_norm: float = 10.0
    max_log_scale: float = 0.3
    """Augmentation scales each image by a factor between exp(−max_log_scale) and exp(max_log_scale)."""
    trains_on_empty_images: bool = True
    restores_lowest_loss: bool = False
    """Whether training ends with the weights that had the lowest training loss, instead of the last ones."""
    nms_iou_threshold: float | None = 0.5
    """None for architectures that need no non-maximum suppression."""
    confidence_threshold: float = 0.5


class Target(NamedTuple):
    """The ground truth of one image."""

    xyxy_px: Tensor
    """Shape (boxes, 4), in pixels of the network's input."""
    classes: Tensor
    """Shape (boxes,). Class indices start at 0."""
    unannotated_classes: frozenset[int] = frozenset()


class NetworkOutput(NamedTuple):
    boxes: BoxBatch
    """In pixels of the network's input, without a score for the background."""
    feature_map: Tensor
    """Shape (images, channels, rows, columns)."""
    proposals: BoxBatch | None = None
    """The first-stage boxes of a two-stage architecture, with one objectness score each."""
    refined_xyxy_px: Tensor | None = None
    """The second stage's box for each of `proposals`, shape (images, proposals, 4)."""


def is_class_layer(name: str) -> bool:
    """Return whether the module or tensor `name` has outputs for each class."""
    return any(part in name for part in CLASS_LAYER_NAMES) and not name.startswith("rpn.")


class Network(nn.Module, ABC):
    """Wraps a library's detection model. All tensors are batches of a fixed shape, so it can be exported to ONNX.

    `pixels` and `inputs` have the shape (images, 3, height, width). `pixels` are RGB values from 0 to 255, and
    `inputs` are the result of `normalize`.
    """

    training_config: TrainingConfig
    first_class_index = 1
    """The index of class 0 in the class layers: 1 if the background is first, 0 if it is last or absent."""
    model: Any
    """The library's model. Its state dict is the content of weights.safetensors."""
    pixel_mean: Tensor
    pixel_std: Tensor
    max_xyxy_px: Tensor
    """The input size as (width, height, width, height)."""

    def __init__(self, config: NetworkConfig, device_config: DeviceConfig) -> None:
        super().__init__()
        self.config = config
        self.device_config = device_config
        self.register_buffer("pixel_mean", 255 * torch.tensor(config.mean)[:, None, None], persistent=False)
        self.register_buffer("pixel_std", 255 * torch.tensor(config.std)[:, None, None], persistent=False)
        self.register_buffer("max_xyxy_px", torch.tensor(config.size * 2, dtype=torch.float32), persistent=False)

    @abstractmethod
    def compute_loss(self, inputs: Tensor, targets: Sequence[Target]) -> Tensor:
        """Return the scalar training loss. Class logits must pass through `mask_unannotated_classes`."""

    @abstractmethod
    def predict_candidates(self, inputs: Tensor) -> NetworkOutput:
        """Return any number of boxes in any order, before clipping and non-maximum suppression."""

    def calibrate_new_layers(self, inputs: Tensor) -> None:
        """Adapt randomly initialized layers to a sample batch. It is called if only the backbone is pretrained."""

    def check_input_size(self) -> None:
        """Raise TrainingError if the architecture cannot process inputs of `config.size`."""

    def mask_unannotated_classes(self, logits: Tensor, targets: Sequence[Target]) -> Tensor:
        """Replace the logits of each image's unannotated classes by a constant, so that the loss ignores them.

        `logits` has the shape (…, images, boxes, classes). This removes the term of a sigmoid loss, and makes a
        softmax loss conditional on the other classes.
        """
        if not any(target.unannotated_classes for target in targets):
            return logits
        mask = torch.zeros(len(targets), 1, logits.shape[-1], dtype=torch.bool)
        for image_index, target in enumerate(targets):
            columns = [self.first_class_index + class_index for class_index in target.unannotated_classes]
            mask[image_index, 0, columns] = True
        return logits.masked_fill(self.device_config.upload(mask), MASKED_LOGIT)

    def normalize(self, pixels: Tensor) -> Tensor:
        return (pixels - self.pixel_mean) / self.pixel_std

    def forward(self, pixels: Tensor, class_mask: Tensor) -> NetworkOutput:
        """Return the detections by descending confidence. `class_mask` is 1 for each class that may be reported."""
        output = self.predict_candidates(self.normalize(pixels))
        boxes = output.boxes.scale_scores(class_mask)
        boxes = boxes.select_top_k(MAX_BOXES_BEFORE_NMS).clip_to(self.max_xyxy_px)
        if iou_threshold := self.training_config.nms_iou_threshold:
            classes = boxes.class_scores.argmax(-1)
            is_overlapping = compute_ious(boxes.xyxy_px, boxes.xyxy_px) > iou_threshold
            is_same_class = classes[:, None] == classes[..., None]
            boxes = boxes.mask_boxes(compute_nms_mask(is_overlapping & is_same_class))
        boxes = boxes.mask_boxes(boxes.confidences >= MIN_OUTPUT_CONFIDENCE)
        return output._replace(boxes=boxes.select_top_k(MAX_OUTPUT_BOXES))
