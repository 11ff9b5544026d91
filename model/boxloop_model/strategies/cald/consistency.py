"""CALD's first stage, which measures how consistent the predictions are under augmentation.

It processes a batch of images on the device that holds their boxes. For that reason the affine transform of boxes and
the Jensen-Shannon divergence have tensor implementations here.
"""

from collections.abc import Sequence
from typing import NamedTuple

import numpy as np
import torch
from torch import Tensor
from torch.special import entr

from boxloop_model.data.box_batch import BoxBatch, compute_ious, gather_rows
from boxloop_model.data.transforms import ImageTransform
from boxloop_model.strategies.interface import MIN_DETECTION_CONFIDENCE

MAX_CONSISTENCY_REFERENCE_BOXES = 50
MAX_BETA_DISTANCE = 1.0  # per augmentation; an image without detections gets this value, so that it ranks last


class StageOneResult(NamedTuple):
    metrics: Tensor
    """M of equation 6, shape (images,). The lowest is the most informative."""
    peak_scores: Tensor
    """δ of equation 8, shape (images, classes): the top score in the image plus its mean over the augmentations."""


def select_references(predictions: BoxBatch) -> BoxBatch:
    """Return the boxes of the original images whose consistency is measured."""
    return _drop_weak_boxes(predictions).select_top_k(MAX_CONSISTENCY_REFERENCE_BOXES)


def compute_stage_one(
    originals: BoxBatch, augmented: BoxBatch, augmentations_by_image: Sequence[Sequence[ImageTransform]], beta: float
) -> StageOneResult:
    """`originals` has a row of predictions per image. `augmented` has one per augmentation of each image in turn."""
    image_count = len(augmentations_by_image)
    augmentation_count = len(augmentations_by_image[0])
    augmented = _drop_weak_boxes(augmented)
    selected = select_references(originals)
    repeated = BoxBatch(
        selected.xyxy_px.repeat_interleave(augmentation_count, 0),
        selected.class_scores.repeat_interleave(augmentation_count, 0),
    )
    transforms = [transform for augmentations in augmentations_by_image for transform in augmentations]
    references = _transform_boxes(repeated, transforms)

    box_distances = (compute_consistencies(references, augmented) - beta).abs()
    box_distances = box_distances.where(references.confidences > 0, MAX_BETA_DISTANCE)
    augmentation_distances = box_distances.amin(1).clamp(max=MAX_BETA_DISTANCE)
    metrics = augmentation_distances.view(image_count, -1).mean(1)

    augmented_peak_scores = augmented.class_scores.amax(1).unflatten(0, (image_count, -1)).mean(1)
    peak_scores = _drop_weak_boxes(originals).class_scores.amax(1) + augmented_peak_scores
    return StageOneResult(metrics, peak_scores)


def compute_consistencies(references: BoxBatch, augmented: BoxBatch) -> Tensor:
    """Return m of equations 3 to 5 for each reference box, shape (rows, reference boxes).

    Each reference box is matched to the box of `augmented` with the highest IoU. If that row has no box, m is 0.
    """
    is_detection = augmented.confidences[:, None] > 0
    ious = compute_ious(references.xyxy_px, augmented.xyxy_px).where(is_detection, -1)
    matched_ious, matched_indices = ious.max(-1)
    matched_scores = gather_rows(augmented.class_scores, matched_indices)
    mean_confidences = (references.confidences + matched_scores.amax(-1)) / 2
    score_consistencies = mean_confidences * (1 - _compute_js_divergence(references.class_scores, matched_scores))
    return (matched_ious + score_consistencies).where(matched_ious >= 0, 0)


def _drop_weak_boxes(boxes: BoxBatch) -> BoxBatch:
    return boxes.mask_boxes(boxes.confidences >= MIN_DETECTION_CONFIDENCE)


def _to_distribution(class_scores: Tensor) -> Tensor:
    """Append the background's probability. Without it, the divergence of two boxes of a single class would be 0."""
    objectness = class_scores.sum(-1, keepdim=True)
    return torch.cat([class_scores / objectness.clamp(min=1), (1 - objectness).clamp(min=0)], dim=-1)


def _compute_js_divergence(first_scores: Tensor, second_scores: Tensor) -> Tensor:
    p = _to_distribution(first_scores)
    q = _to_distribution(second_scores)
    return (entr((p + q) / 2) - (entr(p) + entr(q)) / 2).sum(-1)


def _transform_boxes(boxes: BoxBatch, transforms: Sequence[ImageTransform]) -> BoxBatch:
    """Apply one transform to each row, and return the enclosing axis-aligned boxes, clipped to the image."""
    affines = boxes.xyxy_px.new_tensor(np.array([transform.affine for transform in transforms]))
    linear_maps = affines[:, None, :, :2]
    translations_px = affines[:, None, :, 2]
    top_left_px = boxes.xyxy_px[..., :2]
    bottom_right_px = boxes.xyxy_px[..., 2:]
    centers_px = (linear_maps * (top_left_px + bottom_right_px)[..., None, :] / 2).sum(-1) + translations_px
    half_sides_px = (linear_maps.abs() * (bottom_right_px - top_left_px)[..., None, :] / 2).sum(-1)
    xyxy_px = torch.cat([centers_px - half_sides_px, centers_px + half_sides_px], dim=-1)
    max_xyxy_px = affines.new_tensor([transform.size * 2 for transform in transforms])[:, None]
    return BoxBatch(xyxy_px, boxes.class_scores).clip_to(max_xyxy_px)
