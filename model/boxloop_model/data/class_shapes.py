"""Decides in which shape each class is predicted."""

from collections import Counter
from collections.abc import Iterable, Sequence
from dataclasses import replace

from boxloop_model.data.boxes import Boxes
from boxloop_model.data.contours import convert_outline
from boxloop_model.data.dataset import Dataset, Label, LabeledImage
from boxloop_model.data.outlined_boxes import attach_outlines, list_outlines
from boxloop_model.data.shapes import Shape

MIN_SHAPE_COUNT = 3
MIN_ROTATED_FRACTION = 0.2
"""Many objects are axis-aligned by chance, so rotated boxes need no majority."""


def select_shapes(labels: Sequence[Label], examples: Iterable[LabeledImage]) -> list[Shape]:
    """Return each label's own shape or, where that is a box, the one that its annotations have."""
    counts = count_shapes((example.boxes for example in examples), len(labels))
    pairs = zip(labels, counts, strict=True)
    return [find_annotated_shape(count) if label.shape == Shape.BOX else label.shape for label, count in pairs]


def count_shapes(ground_truths: Iterable[Boxes], class_count: int) -> list[Counter[Shape]]:
    """Return for each class the number of objects of each shape."""
    counts = [Counter[Shape]() for _ in range(class_count)]
    for boxes in ground_truths:
        for class_index, outline in zip(boxes.classes, list_outlines(boxes), strict=True):
            counts[class_index][outline.shape if outline else Shape.BOX] += 1
    return counts


def find_annotated_shape(counts: Counter[Shape]) -> Shape:
    """Return the prevailing shape of one class. A few exceptions leave it a box."""
    outline_count = counts[Shape.POLYGON] + counts[Shape.MASK]
    if outline_count >= MIN_SHAPE_COUNT and outline_count > counts.total() / 2:
        return max(Shape.POLYGON, Shape.MASK, key=lambda shape: counts[shape])
    is_rotated = counts[Shape.ROTATED] >= max(MIN_SHAPE_COUNT, MIN_ROTATED_FRACTION * counts.total())
    return Shape.ROTATED if is_rotated else Shape.BOX


def apply_shape(dataset: Dataset, shape: Shape) -> Dataset:
    """Give every class `shape`. Boxes need no outlines, and for rotated boxes each outline becomes one."""
    examples = dataset.examples
    if shape in (Shape.BOX, Shape.ROTATED):
        examples = [replace(example, boxes=_convert_boxes(example, shape)) for example in examples]
    return replace(dataset, labels=[replace(label, shape=shape) for label in dataset.labels], examples=examples)


def _convert_boxes(example: LabeledImage, shape: Shape) -> Boxes:
    size = example.image.size
    outlines = [] if shape == Shape.BOX else list_outlines(example.boxes)
    return attach_outlines(example.boxes, [each and convert_outline(each, shape, size) for each in outlines], size)
