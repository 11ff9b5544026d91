"""Moves detected boxes towards the extent of the segmenter's mask, where held-out images show that this gains."""

from collections.abc import Sequence
from typing import NamedTuple

import numpy as np
from pydantic import BaseModel, Field, FiniteFloat

from boxloop_model.data.boxes import Array, Boxes, compute_iou_matrix
from boxloop_model.data.dataset import LabeledImage
from boxloop_model.data.images import LazyImage
from boxloop_model.detectors.segmentation.convention import Convention
from boxloop_model.detectors.segmentation.head import prompt_with_box
from boxloop_model.detectors.segmentation.training import is_significant_gain
from boxloop_model.features.segmenter import Segmenter
from boxloop_model.interfaces import DetectionModel
from boxloop_model.utils.progress import ProgressCallback, Stage, track_progress

THRESHOLD_FRACTION = 0.5
"""A candidate is tightened from this fraction of its class's threshold on."""
MAX_BOXES_PER_IMAGE = 100
MAX_TRAINING_BOXES_PER_IMAGE = 20
MIN_IMAGE_COUNT = 5
MIN_MATCH_IOU = 0.5
MIN_EXTENT_IOU = 0.7
"""A mask whose extent has a lower IoU with the box is of a part or of a neighbor, and moves nothing."""
MIN_IOU_GAIN = 0.02
"""Tightening slows every prediction, and the final detector leaves less to gain than its prequential predictions."""
WEIGHTS = (0.0, 0.25, 0.5, 0.75, 1.0)


class Tightening(BaseModel, frozen=True):
    weight: float = Field(ge=0, le=1)
    """0 keeps the detector's box, and 1 takes the mask's extent with `offsets`."""
    offsets: tuple[FiniteFloat, FiniteFloat, FiniteFloat, FiniteFloat]
    """How far the labels' left, top, right and bottom lie from the extent's, as fractions of the box's size."""
    iou_gain: float = 0.0
    """The cross-validated gain in mean IoU."""

    def blend_boxes(self, detected_px: Array, extents_px: Array) -> Array:
        """The arguments and the result are xyxy coordinates of shape (boxes, 4)."""
        targets_px = extents_px + self.offsets * _compute_side_lengths(detected_px)
        is_consistent = _compute_pair_ious(detected_px, extents_px) >= MIN_EXTENT_IOU
        return detected_px + self.weight * is_consistent[:, None] * (targets_px - detected_px)

    def tighten_boxes(self, segmenter: Segmenter, image: LazyImage, boxes: Boxes, thresholds: Array) -> Boxes:
        """`boxes` are sorted by descending confidence. A class with an infinite threshold stays as it is."""
        indices = _find_confident_indices(boxes, thresholds)[:MAX_BOXES_PER_IMAGE]
        xyxy_px = boxes.xyxy_px.copy()
        extents_px = _compute_mask_extents(segmenter, image, xyxy_px[indices])
        xyxy_px[indices] = self.blend_boxes(xyxy_px[indices], extents_px)
        return boxes.with_coordinates(xyxy_px).clip_to(image.size)


class MatchedBoxes(NamedTuple):
    """The detections of one image that match a label. Each field holds xyxy coordinates of shape (boxes, 4)."""

    detected_px: Array
    extents_px: Array
    labeled_px: Array


def collect_matches(
    segmenter: Segmenter,
    detector: DetectionModel,
    examples: Sequence[LabeledImage],
    thresholds: Array,
    report_progress: ProgressCallback,
) -> list[MatchedBoxes]:
    """Use the prequential predictions, since the detector's boxes on its training images are too accurate.

    They are stored without their image, so that is found by its labels. An edited or deleted example is omitted.
    """
    images = {_format_coordinates(example.boxes): example.image for example in examples}
    samples = list(zip(*detector.get_prequential_predictions(), strict=True))
    matches = []
    for ground_truth, candidates in track_progress(samples, Stage.ENCODING, report_progress):
        image = images.get(_format_coordinates(ground_truth))
        detections = candidates[_find_confident_indices(candidates, thresholds)]
        ious = compute_iou_matrix(detections, ground_truth) * (detections.classes[:, None] == ground_truth.classes)
        indices = np.flatnonzero(ious.max(axis=1, initial=0) >= MIN_MATCH_IOU)[:MAX_TRAINING_BOXES_PER_IMAGE]
        if image and len(indices):
            detected_px = detections.xyxy_px[indices]
            labeled_px = ground_truth.xyxy_px[ious[indices].argmax(axis=1)]
            matches.append(MatchedBoxes(detected_px, _compute_mask_extents(segmenter, image, detected_px), labeled_px))
    return matches


def select_tightening(matches: Sequence[MatchedBoxes]) -> Tightening | None:
    """Return the fit to all images if leave-one-out cross-validation shows a gain, else None."""
    if len(matches) < MIN_IMAGE_COUNT:
        return None
    iou_gains = np.zeros(len(matches))
    for index, held_out in enumerate(matches):
        iou_gains[index] = _compute_iou_gain(_fit_tightening([*matches[:index], *matches[index + 1 :]]), held_out)
    if not is_significant_gain(iou_gains, MIN_IOU_GAIN):
        return None
    return _fit_tightening(matches).model_copy(update={"iou_gain": round(float(iou_gains.mean()), 4)})


def compute_mask_extent(segmenter: Segmenter, image: LazyImage, xyxy_px: Array) -> Array:
    """Return the extent of the frozen segmenter's mask for a box or, if the mask is empty, that box."""
    mask = Convention().render_mask(prompt_with_box(segmenter, image, xyxy_px, class_index=0))
    return np.array(mask.extent_px) if mask.area_px else xyxy_px


def _fit_tightening(matches: Sequence[MatchedBoxes]) -> Tightening:
    joined = MatchedBoxes(*map(np.concatenate, zip(*matches, strict=True)))
    offsets = np.median((joined.labeled_px - joined.extents_px) / _compute_side_lengths(joined.detected_px), axis=0)
    candidates = [Tightening(weight=weight, offsets=offsets.tolist()) for weight in WEIGHTS]
    return max(candidates, key=lambda candidate: _compute_iou_gain(candidate, joined))


def _compute_iou_gain(tightening: Tightening, matched: MatchedBoxes) -> float:
    tightened_ious = _compute_pair_ious(
        tightening.blend_boxes(matched.detected_px, matched.extents_px), matched.labeled_px
    )
    return float(np.mean(tightened_ious - _compute_pair_ious(matched.detected_px, matched.labeled_px)))


def _compute_mask_extents(segmenter: Segmenter, image: LazyImage, xyxy_px: Array) -> Array:
    return np.reshape([compute_mask_extent(segmenter, image, each) for each in xyxy_px], (-1, 4))


def _find_confident_indices(boxes: Boxes, thresholds: Array) -> Array:
    return np.flatnonzero(boxes.confidences >= THRESHOLD_FRACTION * thresholds[boxes.classes])


def _compute_side_lengths(xyxy_px: Array) -> Array:
    """Return each box's width, height, width and height, shape (boxes, 4)."""
    return np.tile(xyxy_px[:, 2:] - xyxy_px[:, :2], 2)


def _compute_pair_ious(first_px: Array, second_px: Array) -> Array:
    """Return the IoU of each row with the same row of `second_px`, shape (boxes,)."""
    first, second = (Boxes(each, np.ones((len(each), 1))) for each in (first_px, second_px))
    return compute_iou_matrix(first, second).diagonal()


def _format_coordinates(boxes: Boxes) -> str:
    return str(boxes.xyxy_px.round().tolist())
