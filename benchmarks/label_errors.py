"""Injects annotators' mistakes into labeled images. None is made as the audit makes its own training examples."""

from dataclasses import replace
from itertools import cycle

import numpy as np

from boxloop_model.data.boxes import Boxes

ERROR_KINDS = ("missing", "class", "loose")
IOU_RANGE = (0.4, 0.6)


def widen_box(xyxy, iou, rng):
    """Grow the box along both axes."""
    growth = (iou**-0.5 - 1) * (xyxy[2:] - xyxy[:2])
    top_left_fraction = rng.random(2)
    return xyxy + np.concatenate([-growth * top_left_fraction, growth * (1 - top_left_fraction)])


def drag_edge(xyxy, iou, rng):
    """Move one edge outward, as if to include a shadow, or inward, as if a part had been overlooked."""
    edge = rng.integers(4)
    opposite = (edge + 2) % 4
    dragged = xyxy.copy()
    dragged[edge] = xyxy[opposite] + (xyxy[edge] - xyxy[opposite]) * rng.choice([iou, 1 / iou])
    return dragged


def shift_box(xyxy, iou, rng):
    """Move the whole box, as by an accidental drag."""
    overlap = 2 * iou / (1 + iou)
    x_exponent = rng.random()
    fractions = 1 - overlap ** np.array([x_exponent, 1 - x_exponent])
    return xyxy + np.tile(fractions * rng.choice([-1, 1], 2) * (xyxy[2:] - xyxy[:2]), 2)


def corrupt_example(example, kind, class_counts, rng):
    """Remove a random box, change its geometry, or give it another class, a frequent one more often than a rare one."""
    xyxy_px = example.boxes.xyxy_px.copy()
    classes = example.boxes.classes
    index = rng.integers(len(xyxy_px))
    if kind == "missing":
        xyxy_px = np.delete(xyxy_px, index, 0)
        classes = np.delete(classes, index)
    elif kind == "class":
        weights = class_counts * (np.arange(len(class_counts)) != classes[index])
        classes[index] = rng.choice(len(weights), p=weights / weights.sum())
    else:
        change_geometry = rng.choice([widen_box, drag_edge, shift_box])
        xyxy_px[index] = change_geometry(xyxy_px[index], rng.uniform(*IOU_RANGE), rng)
    return replace(example, boxes=Boxes.from_classes(xyxy_px, classes, len(class_counts)).clip_to(example.image.size))


def inject_errors(examples, error_count, rng):
    """Return a copy of `examples` with one error in each of `error_count` images, and the errors' kinds by index."""
    class_counts = sum(example.boxes.class_scores.sum(axis=0, dtype=float) for example in examples)
    kinds = [kind for kind in ERROR_KINDS if kind != "class" or np.count_nonzero(class_counts) > 1]
    indices = rng.permutation([index for index, example in enumerate(examples) if len(example.boxes)]).tolist()
    kinds_by_index = dict(zip(indices[:error_count], cycle(rng.permutation(kinds).tolist())))
    corrupted = list(examples)
    for index, kind in kinds_by_index.items():
        corrupted[index] = corrupt_example(examples[index], kind, class_counts, rng)
    return corrupted, kinds_by_index
