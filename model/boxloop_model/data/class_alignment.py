"""Gives boxes from different sources the same class indices, by class name."""

from collections.abc import Iterable, Sequence
from dataclasses import replace

import numpy as np

from boxloop_model.data.boxes import Boxes
from boxloop_model.data.dataset import Dataset, Label


def merge_labels(*label_lists: Iterable[Label]) -> list[Label]:
    """Return the first label of each name, in order."""
    label_by_name: dict[str, Label] = {}
    for labels in label_lists:
        for label in labels:
            label_by_name.setdefault(label.name, label)
    return list(label_by_name.values())


def find_class_indices(labels: Sequence[Label], merged_labels: Sequence[Label]) -> list[int]:
    """Return the index in `merged_labels` of each of `labels`."""
    index_by_name = {label.name: index for index, label in enumerate(merged_labels)}
    return [index_by_name[label.name] for label in labels]


def reindex_boxes(boxes: Boxes, class_indices: Sequence[int], class_count: int) -> Boxes:
    """Move the scores of each class to its entry of `class_indices`. The other classes score 0."""
    class_scores = np.zeros((len(boxes), class_count), np.float32)
    class_scores[:, class_indices] = boxes.class_scores
    return replace(boxes, class_scores=class_scores)


def reindex_dataset(dataset: Dataset, merged_labels: list[Label]) -> Dataset:
    """Return `dataset` with the classes `merged_labels`, which include its own."""
    indices = find_class_indices(dataset.labels, merged_labels)
    examples = [
        replace(
            example,
            boxes=reindex_boxes(example.boxes, indices, len(merged_labels)),
            unannotated_classes=frozenset(indices[index] for index in example.unannotated_classes),
        )
        for example in dataset.examples
    ]
    return replace(dataset, labels=merged_labels, examples=examples)
