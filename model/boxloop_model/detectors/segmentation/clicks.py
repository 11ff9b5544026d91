"""Finds the object that an annotator has marked with points or with a rough box."""

from dataclasses import dataclass, replace

import numpy as np
from scipy import ndimage

from boxloop_model.data.boxes import Array, Boxes, compute_iou_matrix, scale_xyxy
from boxloop_model.data.contours import convert_outline
from boxloop_model.data.images import LazyImage
from boxloop_model.data.outlined_boxes import attach_outlines
from boxloop_model.data.outlines import Mask
from boxloop_model.data.shapes import Shape
from boxloop_model.detectors.segmentation.crops import sample_window
from boxloop_model.detectors.segmentation.head import prompt_with_box
from boxloop_model.detectors.segmentation.outliner import Outliner
from boxloop_model.detectors.segmentation.tightening import compute_mask_extent
from boxloop_model.features.segmenter import Prompt

THRESHOLD_FRACTION = 0.5
"""A click is evidence of an object, so a detection under it needs only this fraction of its class's threshold."""
MAX_TESTED_DETECTIONS = 3
"""Each takes a pass of the segmenter's decoder."""
MAX_MASK_SIDE_PX = 2048


@dataclass(frozen=True)
class ClickSegmenter:
    outliner: Outliner
    image: LazyImage
    candidates: Boxes
    """The detector's, before any threshold. Empty without a model."""
    thresholds: Array
    """Shape (classes,). Infinite for a class that must not be named."""

    def segment(self, points_px: Array, is_positive: Array, class_index: int | None) -> Boxes:
        """Return the one object under the points in the shape of its class, or no box if there is none.

        `points_px` has the shape (points, 2). Without `class_index`, the detector names the class.
        """
        detection = self._find_detection(points_px[is_positive], class_index)
        if len(detection):
            class_index = int(detection.classes[0])
            if len(points_px) == 1:
                return detection
        mask = self._decode_mask(Prompt(detection.xyxy_px[0] if len(detection) else None, points_px, is_positive))
        if not mask.area_px:
            return self.candidates[:0]
        xyxy_px = scale_xyxy(mask.extent_px, np.divide(self.image.size, mask.size))
        class_index = self._name_class(xyxy_px) if class_index is None else class_index
        if len(points_px) == 1 and self.outliner.convention.head:
            return self._outline_box(xyxy_px, class_index)
        shape = self.outliner.shapes[class_index]
        outline = None if shape == Shape.BOX else convert_outline(mask, shape, self.image.size)
        return attach_outlines(self._create_box(xyxy_px, class_index), [outline], self.image.size)

    def tighten(self, xyxy_px: Array, class_index: int | None) -> Boxes:
        """Return the one object in a rough box, in the shape of its class."""
        xyxy_px = compute_mask_extent(self.outliner.segmenter, self.image, xyxy_px)
        return self._outline_box(xyxy_px, self._name_class(xyxy_px) if class_index is None else class_index)

    def _find_detection(self, positive_points_px: Array, class_index: int | None) -> Boxes:
        """Return the confident detection that contains all points and is best centered on the first, if any.

        Its outline must cover the first point, since an object's box also contains parts of its neighbors. That is
        tested without the logit offset, which can spread a mask over those neighbors.
        """
        boxes = self.candidates
        centers_px = (boxes.xyxy_px[:, :2] + boxes.xyxy_px[:, 2:]) / 2
        offsets = np.abs(positive_points_px[:, None] - centers_px) / np.maximum(boxes.wh_px / 2, 1e-6)
        is_eligible = (offsets <= 1).all(axis=(0, 2))
        is_eligible &= boxes.confidences >= THRESHOLD_FRACTION * self.thresholds[boxes.classes]
        if class_index is not None:
            is_eligible &= boxes.classes == class_index
        scores = boxes.confidences * (1 - (offsets[0] ** 2).mean(axis=1))
        best = boxes[is_eligible][np.argsort(-scores[is_eligible])[:MAX_TESTED_DETECTIONS]]
        column, row = np.minimum(positive_points_px[0].astype(int), np.subtract(self.image.size, 1))
        unshifted = replace(self.outliner, convention=replace(self.outliner.convention, logit_offset=0))
        for xyxy_px, detected_class in zip(best.xyxy_px, best.classes.tolist(), strict=True):
            box = self._create_box(xyxy_px, detected_class)
            if self.outliner.shapes[detected_class] == Shape.BOX:
                return box
            prompted = prompt_with_box(self.outliner.segmenter, self.image, xyxy_px, detected_class)
            if unshifted.render_outline(prompted, xyxy_px).to_mask(self.image.size).to_bitmap()[row, column]:
                return attach_outlines(box, [self.outliner.render_outline(prompted, xyxy_px)], self.image.size)
        return boxes[:0]

    def _decode_mask(self, prompt: Prompt) -> Mask:
        """Return the parts of the segmenter's mask that contain a positive point, or all parts if none does."""
        is_ambiguous = prompt.xyxy_px is None and len(prompt.points_px) == 1
        logits, predicted_ious = self.outliner.segmenter.decode(self.image, prompt, is_ambiguous)
        learned_index = self.outliner.convention.click_candidate if is_ambiguous else None
        index = int(predicted_ious.argmax()) if learned_index is None else learned_index
        scale = min(1, MAX_MASK_SIDE_PX / max(self.image.size))
        width, height = (max(1, round(side * scale)) for side in self.image.size)
        components, _ = ndimage.label(sample_window(logits[index], (0, 0, width, height), (width, height)).numpy() > 0)
        columns, rows = (prompt.points_px[prompt.is_positive] * scale).clip(0, [width - 1, height - 1]).astype(int).T
        clicked = np.setdiff1d(components[rows, columns], [0])
        return Mask.from_bitmap(np.isin(components, clicked) if len(clicked) else components, (width, height))

    def _name_class(self, xyxy_px: Array) -> int:
        """Let the candidates vote by their overlap. Without any, it is the first class that may be named."""
        votes = compute_iou_matrix(self._create_box(xyxy_px, 0), self.candidates)[0] ** 2 @ self.candidates.class_scores
        return int(np.where(np.isfinite(self.thresholds), votes, -1).argmax())

    def _outline_box(self, xyxy_px: Array, class_index: int) -> Boxes:
        return self.outliner.add_outlines(self.image, self._create_box(xyxy_px, class_index))

    def _create_box(self, xyxy_px: Array, class_index: int) -> Boxes:
        return Boxes.from_classes(xyxy_px, [class_index], len(self.thresholds))
