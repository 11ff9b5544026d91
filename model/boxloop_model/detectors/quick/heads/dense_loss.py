"""The dense head's loss: task-aligned assignment (Feng et al., 2021), quality focal loss (Li et al., 2020) and GIoU."""

from collections.abc import Sequence
from typing import NamedTuple

import torch
from torch import Tensor
from torch.nn import functional

from boxloop_model.data.box_batch import BoxBatch, compute_areas, compute_ious, create_constant, gather_rows
from boxloop_model.data.boxes import Boxes
from boxloop_model.detectors.quick.heads.dense import DenseOutput

MAX_CELLS_PER_BOX = 10
MIN_HALF_SIDE_PX = 6  # boxes are widened to this for the assignment, so that the smallest one contains a cell center
BOX_LOSS_WEIGHT = 2
CLASS_LOSS_WEIGHT = 0.5
LABEL_SMOOTHING = 0.02


class _CellTargets(NamedTuple):
    """The targets of every cell of one image. In a batch, each tensor has a leading axis of images."""

    is_positive: Tensor
    """Shape (cells,). The box and the class scores of any other cell have no meaning."""
    qualities: Tensor
    """Shape (cells,)."""
    xyxy_px: Tensor
    """Shape (cells, 4)."""
    class_scores: Tensor
    """Shape (cells, classes)."""


def compute_dense_loss(
    output: DenseOutput,
    ground_truths: Sequence[Boxes],
    class_weights: Tensor,
    unannotated_classes: Sequence[frozenset[int]] = (),
) -> Tensor:
    """Return the scalar loss of a batch.

    `ground_truths` and `unannotated_classes` have one entry per image. `class_weights` has shape (classes,).
    Scores that are not one-hot are soft targets: a box's objectness scales its quality targets.
    No shape depends on a predicted value, so nothing waits for a GPU.
    """
    targets_by_image = [
        _assign_cells(output, image_index, BoxBatch.from_boxes([ground_truth], output.xyxy_px.device))
        for image_index, ground_truth in enumerate(ground_truths)
    ]
    targets = _CellTargets(*(torch.stack(tensors) for tensors in zip(*targets_by_image, strict=True)))
    quality_loss = _compute_quality_loss(output, targets.qualities, unannotated_classes)

    # These cells include all positives.
    cell_count = min(MAX_CELLS_PER_BOX * max(1, *map(len, ground_truths)), targets.qualities.shape[1])
    cell_weights, cells = ((targets.qualities + 0.05) * targets.is_positive).topk(cell_count)
    box_losses = _compute_giou_losses(gather_rows(output.xyxy_px, cells), gather_rows(targets.xyxy_px, cells))
    target_probabilities = functional.normalize(gather_rows(targets.class_scores, cells), p=1, dim=-1)
    class_losses = functional.cross_entropy(
        gather_rows(output.class_logits, cells).mT,
        target_probabilities.mT,
        reduction="none",
        label_smoothing=LABEL_SMOOTHING,
    )
    box_loss = _compute_weighted_mean(box_losses, cell_weights)
    class_loss = _compute_weighted_mean(class_losses, cell_weights * (target_probabilities @ class_weights.float()))
    return quality_loss + BOX_LOSS_WEIGHT * box_loss + CLASS_LOSS_WEIGHT * class_loss


def _compute_giou_losses(xyxy: Tensor, target_xyxy: Tensor) -> Tensor:
    """Return 1 − GIoU for pairs of boxes (..., 4). torchvision's version indexes with a mask, which waits for a GPU."""
    overlap_wh = xyxy[..., 2:].minimum(target_xyxy[..., 2:]) - xyxy[..., :2].maximum(target_xyxy[..., :2])
    enclosing_wh = xyxy[..., 2:].maximum(target_xyxy[..., 2:]) - xyxy[..., :2].minimum(target_xyxy[..., :2])
    intersections = overlap_wh[..., 0].relu() * overlap_wh[..., 1].relu()
    enclosing_areas = enclosing_wh[..., 0] * enclosing_wh[..., 1]
    unions = compute_areas(xyxy) + compute_areas(target_xyxy) - intersections
    return 1 - intersections / (unions + 1e-7) + (enclosing_areas - unions) / (enclosing_areas + 1e-7)


def _compute_quality_loss(
    output: DenseOutput, targets: Tensor, unannotated_classes: Sequence[frozenset[int]]
) -> Tensor:
    """Return the quality focal loss for `targets` of shape (images, cells), which are 0 for the background."""
    logits = output.quality_logits
    bce_losses = functional.binary_cross_entropy_with_logits(logits, targets, reduction="none")
    cell_losses = bce_losses * (logits.sigmoid() - targets).square()
    if any(unannotated_classes):
        cell_losses = cell_losses * _compute_background_weights(output, unannotated_classes).where(targets == 0, 1)
    return cell_losses.sum() / targets.sum().clamp(min=4)


@torch.no_grad()
def _compute_background_weights(output: DenseOutput, unannotated_classes: Sequence[frozenset[int]]) -> Tensor:
    """Return the weight of each cell as a negative, shape (images, cells).

    The quality output is class-agnostic, and a cell without a box only shows that it holds no *annotated* class. So
    its quality counts as far as the class output assigns it to those classes. The focal loss of a negative grows with
    about the cube of its score, hence the exponent.
    """
    weights = torch.ones_like(output.quality_logits)
    for image_index, classes in enumerate(unannotated_classes):
        if classes:
            class_indices = create_constant(sorted(classes), weights.device)
            unannotated_probability = (
                output.class_logits[image_index].softmax(-1).index_select(1, class_indices).sum(-1)
            )
            weights[image_index] = (1 - unannotated_probability).clamp(min=0) ** 3
    return weights


@torch.no_grad()
def _assign_cells(output: DenseOutput, image_index: int, ground_truth: BoxBatch) -> _CellTargets:
    """Assign to each box of `ground_truth`, a batch of one image, the cells inside it that predict it best."""
    xyxy_px = ground_truth.xyxy_px[0]
    class_scores = ground_truth.class_scores[0]
    centers_px = (xyxy_px[:, :2] + xyxy_px[:, 2:]) / 2
    half_wh_px = ((xyxy_px[:, 2:] - xyxy_px[:, :2]) / 2).clamp(min=MIN_HALF_SIDE_PX)
    # All matrices have shape (boxes, cells). A distance is 0 at a box's center and 1 on its edges.
    x_distances = (output.centers_px[:, 0] - centers_px[:, 0, None]).abs() / half_wh_px[:, 0, None]
    y_distances = (output.centers_px[:, 1] - centers_px[:, 1, None]).abs() / half_wh_px[:, 1, None]
    distances = x_distances.maximum(y_distances)
    is_inside = (distances < 1) & class_scores.any(dim=1, keepdim=True)

    iou = compute_ious(xyxy_px, output.xyxy_px[image_index]).clamp(0, 1)
    qualities = output.quality_logits[image_index].sigmoid()
    alignment = qualities.sqrt() * (iou + 0.01).square().square() * (-distances.clamp(max=1).square()).exp() * is_inside
    top_cells = alignment.topk(min(MAX_CELLS_PER_BOX, len(qualities)), dim=1).indices
    is_assigned = torch.zeros_like(is_inside).scatter_(1, top_cells, True) & is_inside

    # A cell that several boxes selected goes to the one with the highest IoU.
    best_box_indices = torch.where(is_assigned, iou, -1).argmax(dim=0)
    is_assigned &= best_box_indices == torch.arange(len(xyxy_px), device=xyxy_px.device)[:, None]

    # The targets are the alignments, scaled so that each box's largest one equals its best IoU.
    alignment *= is_assigned
    targets = alignment / (alignment.amax(1, keepdim=True) + 1e-20) * (iou * is_assigned).amax(1, keepdim=True)
    cell_scores = class_scores.index_select(0, best_box_indices)
    cell_xyxy_px = xyxy_px.index_select(0, best_box_indices)
    return _CellTargets(is_assigned.any(dim=0), targets.sum(0) * cell_scores.sum(1), cell_xyxy_px, cell_scores)


def _compute_weighted_mean(values: Tensor, weights: Tensor) -> Tensor:
    return (values * weights).sum() / weights.sum().clamp(min=1e-9)
