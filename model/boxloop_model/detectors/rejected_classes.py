"""Finds the pretrained classes whose detections the annotations contradict, or that miss the annotated boxes.

A label can have the name of a pretrained class and mean something else, such as only the persons without a helmet.
Average precision does not show this: it is undefined for a class without ground truth, and high if the few accepted
boxes rank first. So the accepted and the rejected detections are counted.
"""

from collections.abc import Sequence

import numpy as np

from boxloop_model.data.boxes import Array, Boxes, compute_iou_matrix
from boxloop_model.data.dataset import LabeledImage
from boxloop_model.evaluation.corrections import DRAW_ACTIONS, MATCH_IOU

MAX_SAMPLE_IMAGES = 300
MIN_REJECTING_IMAGES = 3  # one or two incomplete annotations must not disable a class
MAX_MISSED_CLASS_RECALL = 0.1
MIN_MISSED_BOXES = 4
MIN_NET_ACTIONS = 4  # the editing actions that a class's detections must cost beyond those that they save


def sample_examples(examples: Sequence[LabeledImage]) -> list[LabeledImage]:
    """Return at most `MAX_SAMPLE_IMAGES` examples. The sample changes little when examples are added."""
    return sorted(examples, key=lambda example: example.image.key)[:MAX_SAMPLE_IMAGES]


def find_rejected_classes(examples: Sequence[LabeledImage], detections: Sequence[Boxes], class_count: int) -> Array:
    """Return a flag per class: whether its `detections` cost more editing actions than they save.

    `detections` holds the boxes above the display threshold for each example. One that matches an annotated box of its
    class saves `DRAW_ACTIONS`; any other costs one action. A class without detections is never rejected.
    """
    net_actions = np.zeros(class_count, int)
    rejecting_image_counts = np.zeros(class_count, int)
    for example, all_boxes in zip(examples, detections, strict=True):
        boxes = all_boxes.drop_classes(example.unannotated_classes)
        is_accepted = _match_boxes(boxes, example.boxes).any(axis=1)
        accepted_counts = np.bincount(boxes.classes[is_accepted], minlength=class_count)
        rejected_counts = np.bincount(boxes.classes[~is_accepted], minlength=class_count)
        net_actions += rejected_counts - DRAW_ACTIONS * accepted_counts
        rejecting_image_counts += rejected_counts > 0
    return (net_actions >= MIN_NET_ACTIONS) & (rejecting_image_counts >= MIN_REJECTING_IMAGES)


def find_missed_classes(examples: Sequence[LabeledImage], detections: Sequence[Boxes], class_count: int) -> Array:
    """Return a flag per class: whether `detections` miss nearly all of its annotated boxes, as in thermal images.

    Such a class is not rejected, since it costs nothing, but any other source of boxes is better.
    """
    box_counts = np.zeros(class_count, int)
    found_counts = np.zeros(class_count, int)
    for example, boxes in zip(examples, detections, strict=True):
        is_found = _match_boxes(boxes, example.boxes).any(axis=0)
        box_counts += np.bincount(example.boxes.classes, minlength=class_count)
        found_counts += np.bincount(example.boxes.classes[is_found], minlength=class_count)
    return (box_counts >= MIN_MISSED_BOXES) & (found_counts <= MAX_MISSED_CLASS_RECALL * box_counts)


def _match_boxes(detections: Boxes, ground_truth: Boxes) -> Array:
    """Return which pairs have the same class and overlap enough, shape (detections, annotated boxes)."""
    is_same_class = detections.classes[:, None] == ground_truth.classes
    return is_same_class & (compute_iou_matrix(detections, ground_truth) >= MATCH_IOU)
