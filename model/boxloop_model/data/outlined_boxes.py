"""Boxes that carry the outline of each object."""

from collections.abc import Callable, Sequence
from dataclasses import dataclass, replace

import numpy as np

from boxloop_model.data.boxes import Array, Boxes, Size
from boxloop_model.data.outlines import Mask, Outline, Polygon

OutlineSource = Outline | Callable[[], Outline] | None
"""A function computes its outline when that is needed, and must cache it. None stands for a plain box."""


@dataclass(frozen=True, eq=False)
class OutlinedBoxes(Boxes):
    """Selecting, rescoring, clipping and resizing keep the outlines. Moving or joining boxes gives plain `Boxes`."""

    outline_sources: tuple[OutlineSource, ...]
    image_size: Size

    def __post_init__(self) -> None:
        super().__post_init__()
        if len(self.outline_sources) != len(self):
            raise ValueError(f"outline_sources has {len(self.outline_sources)} entries, expected {len(self)}")

    def __getitem__(self, selection: Array | slice | list[int]) -> OutlinedBoxes:
        sources = tuple(self.outline_sources[index] for index in np.arange(len(self))[selection])
        return OutlinedBoxes(self.xyxy_px[selection], self.class_scores[selection], sources, self.image_size)

    def resize(self, old_size: Size, new_size: Size) -> OutlinedBoxes:
        return replace(self, xyxy_px=super().resize(old_size, new_size).xyxy_px, image_size=new_size)


def attach_outlines(boxes: Boxes, sources: Sequence[OutlineSource], image_size: Size) -> Boxes:
    """Return `boxes` with one entry of `sources` each, or as plain boxes if none has an outline."""
    if not any(sources):
        return Boxes(boxes.xyxy_px, boxes.class_scores)
    return OutlinedBoxes(boxes.xyxy_px, boxes.class_scores, tuple(sources), image_size)


def get_outline(boxes: Boxes, index: int) -> Outline | None:
    source = boxes.outline_sources[index] if isinstance(boxes, OutlinedBoxes) else None
    return source() if callable(source) else source


def list_outlines(boxes: Boxes) -> list[Outline | None]:
    return [get_outline(boxes, index) for index in range(len(boxes))]


def rasterize_object(boxes: Boxes, index: int, size: Size) -> Mask:
    """Return the mask of one object on an image of `size`. Without an outline, it is the filled box."""
    return (get_outline(boxes, index) or Polygon.from_box(boxes.xyxy_px[index], size)).to_mask(size)
