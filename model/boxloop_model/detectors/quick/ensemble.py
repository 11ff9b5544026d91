"""Merges the boxes of the quick detector's sources into one prediction.

It works on padded batches, so the same code serves the CPU, a GPU and the ONNX export.
"""

from collections.abc import Callable, Sequence
from dataclasses import dataclass

import torch
from torch import Tensor

from boxloop_model.data.box_batch import BoxBatch, compute_ious, compute_nms_mask, create_constant, gather_rows
from boxloop_model.data.boxes import Array, Boxes
from boxloop_model.evaluation.calibration import Calibration

MIN_OBJECTNESS = 0.01
SUPPORT_IOU = 0.5  # boxes of different sources that overlap by more raise each other's scores
SAME_OBJECT_IOU = 0.55  # boxes that overlap by more are merged
MAX_ENSEMBLE_BOXES = 300
PRETRAINED_ONLY_WEIGHT = 1.0
"""The pretrained weight of a class whose pretrained detections are output unchanged, without merging."""


@dataclass(frozen=True)
class HeadPredictions[Predictions: (Boxes, BoxBatch)]:
    """The boxes from each source, with scores for the project's classes."""

    dense: Predictions
    proposals: Predictions
    """The proposer's boxes, scored by the proposal head and the box classifier."""
    pretrained: Predictions
    """The proposer's boxes, with its own scores for the pretrained classes that match a label."""
    open_vocabulary: Predictions
    """The open-vocabulary detector's boxes, classified together with the box classifier."""

    def map_sources(self, transform: Callable[[Predictions], Predictions]) -> HeadPredictions[Predictions]:
        return HeadPredictions(*map(transform, vars(self).values()))


@dataclass(frozen=True)
class PrequentialSample:
    """The predictions for an image before it was trained on, without those of its unannotated classes."""

    predictions: HeadPredictions[Boxes]
    ground_truth: Boxes


@dataclass(frozen=True)
class EnsembleWeights:
    """Each weight is from 0 to 1. The sources that were merged before it have the remainder."""

    proposal_weight: float
    """The proposal head's weight against the dense head."""
    pretrained_weights: Array
    """The pretrained detector's weight per class. It is merged last."""
    open_vocabulary_weight: float = 0.0
    """The open-vocabulary detector's weight against the two heads."""
    calibration: Calibration | None = None
    """For all sources but the pretrained detector. None in a model of release 0.2.2."""

    @property
    def is_pretrained_only(self) -> Array:
        """A flag per class: whether its weight is `PRETRAINED_ONLY_WEIGHT`."""
        return self.pretrained_weights == PRETRAINED_ONLY_WEIGHT

    @property
    def needs_proposer(self) -> bool:
        return bool(self.proposal_weight or self.pretrained_weights.any())

    @property
    def needs_heads(self) -> bool:
        return bool((self.pretrained_weights < PRETRAINED_ONLY_WEIGHT).any())

    def combine_predictions(self, predictions: Sequence[HeadPredictions[Boxes]]) -> list[Boxes]:
        """Return the ensemble's boxes for each image, in descending order of confidence."""
        # Image by image is faster on a CPU, because nothing is padded.
        return [self.combine_batch(stack_predictions([each])).to_box_list()[0] for each in predictions]

    def combine_batch(self, predictions: HeadPredictions[BoxBatch]) -> BoxBatch:
        boxes = merge_predictions(predictions.dense, predictions.proposals, self.proposal_weight)
        if self.open_vocabulary_weight:
            boxes = merge_predictions(boxes, predictions.open_vocabulary, self.open_vocabulary_weight)
        if self.calibration:
            boxes = self.calibration.apply(boxes)
        return merge_with_pretrained(boxes, predictions.pretrained, self.pretrained_weights)


def concatenate_predictions(parts: Sequence[HeadPredictions[BoxBatch]]) -> HeadPredictions[BoxBatch]:
    """Concatenate at least one batch along the image axis."""
    parts_by_source = zip(*(vars(part).values() for part in parts), strict=True)
    return HeadPredictions(*map(BoxBatch.concatenate, parts_by_source))


def stack_predictions(predictions: Sequence[HeadPredictions[Boxes]]) -> HeadPredictions[BoxBatch]:
    """Batch the predictions of at least one image, without the boxes that the ensemble would ignore."""
    filtered = [each.map_sources(lambda boxes: boxes[boxes.objectness > MIN_OBJECTNESS]) for each in predictions]
    boxes_by_source = zip(*(vars(each).values() for each in filtered), strict=True)
    return HeadPredictions(*map(BoxBatch.from_boxes, boxes_by_source))


def merge_with_pretrained(trained_boxes: BoxBatch, pretrained_boxes: BoxBatch, pretrained_weights: Array) -> BoxBatch:
    """Return at most `MAX_ENSEMBLE_BOXES` boxes in descending order of confidence."""
    boxes = trained_boxes
    if pretrained_weights.any():
        weights = create_constant(pretrained_weights.tolist(), pretrained_boxes.class_scores.device)
        is_pretrained_only = weights == PRETRAINED_ONLY_WEIGHT
        merged = merge_predictions(trained_boxes, pretrained_boxes.scale_scores(~is_pretrained_only), weights)
        boxes = BoxBatch.join([merged, _drop_low_objectness(pretrained_boxes.scale_scores(is_pretrained_only))])
    return boxes.select_top_k(MAX_ENSEMBLE_BOXES)


def merge_predictions(first: BoxBatch, second: BoxBatch, second_weight: Tensor | float) -> BoxBatch:
    """Return one box per object. Where the two sources agree, their scores add up and their corners are averaged.

    `second_weight` is one number or has the shape (classes,). `first` has the remainder.
    """
    weighted_sources = [first.scale_scores(1 - second_weight), second.scale_scores(second_weight)]
    candidates = _drop_low_objectness(BoxBatch.join(weighted_sources))
    objectness = candidates.objectness
    candidate_count = objectness.shape[1]
    iou = compute_ious(candidates.xyxy_px, candidates.xyxy_px)

    is_from_first = torch.arange(candidate_count, device=iou.device) < first.xyxy_px.shape[1]
    is_supporting = (iou > SUPPORT_IOU) & (is_from_first[:, None] != is_from_first)
    support = (iou * is_supporting * objectness[:, None]).amax(-1)
    unclamped_scores, order = ((objectness + support) * (objectness > 0)).topk(candidate_count)
    scores = unclamped_scores.clamp(max=1)  # after sorting, because padding would change the order of ties

    sorted_iou = gather_rows(iou, order)
    is_same_object = sorted_iou > SAME_OBJECT_IOU
    is_kept = compute_nms_mask(is_same_object.gather(2, order[:, None].expand_as(is_same_object)))
    vote_weights = _normalize_rows(is_same_object * (sorted_iou * objectness[:, None]).square())
    class_probabilities = vote_weights @ _normalize_rows(candidates.class_scores)
    merged = BoxBatch(vote_weights @ candidates.xyxy_px, class_probabilities * scores[..., None])
    return merged.mask_boxes(is_kept).select_top_k(MAX_ENSEMBLE_BOXES)


def _drop_low_objectness(boxes: BoxBatch) -> BoxBatch:
    return boxes.mask_boxes(boxes.objectness > MIN_OBJECTNESS)


def _normalize_rows(weights: Tensor) -> Tensor:
    return weights / weights.sum(-1, keepdim=True).clamp(min=1e-20)
