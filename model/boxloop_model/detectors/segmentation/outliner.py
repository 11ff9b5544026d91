"""Gives boxes the outline that their class has in a project."""

from collections.abc import Sequence
from dataclasses import dataclass, field
from functools import cache, partial

import numpy as np

from boxloop_model.data.boxes import Array, Boxes
from boxloop_model.data.contours import convert_outline
from boxloop_model.data.images import LazyImage
from boxloop_model.data.outlined_boxes import OutlinedBoxes
from boxloop_model.data.outlines import Outline, Polygon
from boxloop_model.data.shapes import Shape
from boxloop_model.detectors.segmentation.convention import Convention
from boxloop_model.detectors.segmentation.head import PromptedObject, prompt_with_box
from boxloop_model.detectors.segmentation.tightening import Tightening
from boxloop_model.features.segmenter import Segmenter


@dataclass(frozen=True)
class Outliner:
    segmenter: Segmenter
    shapes: Sequence[Shape]
    """One per class."""
    convention: Convention = field(default_factory=Convention)
    tightening: Tightening | None = None
    """For the classes whose shape is a box."""

    @property
    def has_outlines(self) -> bool:
        return any(shape != Shape.BOX for shape in self.shapes)

    def refine_candidates(self, image: LazyImage, candidates: Boxes, thresholds: Array) -> Boxes:
        """Tighten the candidates of box classes, and outline the others. `thresholds` has the shape (classes,)."""
        if self.tightening:
            box_thresholds = self.select_box_thresholds(thresholds)
            candidates = self.tightening.tighten_boxes(self.segmenter, image, candidates, box_thresholds)
        return self.add_outlines(image, candidates) if self.has_outlines else candidates

    def select_box_thresholds(self, thresholds: Array) -> Array:
        """Return `thresholds` with infinity for each class that has outlines."""
        return np.where([shape == Shape.BOX for shape in self.shapes], thresholds, np.inf)

    def add_outlines(self, image: LazyImage, boxes: Boxes) -> OutlinedBoxes:
        """Each outline is computed on first use, so that candidates below a threshold cost nothing."""
        sources = tuple(
            None if self.shapes[index] == Shape.BOX else cache(partial(self.compute_outline, image, xyxy_px, index))
            for xyxy_px, index in zip(boxes.xyxy_px, boxes.classes.tolist(), strict=True)
        )
        return OutlinedBoxes(boxes.xyxy_px, boxes.class_scores, sources, image.size)

    def compute_outline(self, image: LazyImage, xyxy_px: Array, class_index: int) -> Outline:
        return self.render_outline(prompt_with_box(self.segmenter, image, xyxy_px, class_index), xyxy_px)

    def render_outline(self, prompted: PromptedObject, xyxy_px: Array) -> Outline:
        """Return the outline of the object in a box or, if the segmenter has found none, that of the box."""
        mask = self.convention.render_mask(prompted)
        outline = mask if mask.area_px else Polygon.from_box(xyxy_px, prompted.image_size)
        return convert_outline(outline, self.shapes[prompted.class_index], prompted.image_size)
