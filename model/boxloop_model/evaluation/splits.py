"""Deterministic shuffling, and the selection of a validation set."""

import hashlib
from collections.abc import Iterable, Iterator, Sequence
from enum import StrEnum

import numpy as np

from boxloop_model.data.boxes import Array
from boxloop_model.data.dataset import LabeledImage

RANDOM_SAMPLE_INTERVAL = 10
"""One task in this many is sampled at random, so that the validation set is not biased by the query strategy."""

# Both limits count only images with boxes.
MIN_VALIDATION_IMAGES = 10
MAX_VALIDATION_IMAGES = 80
MIN_IMAGES_PER_CLASS = 3
"""The number of images that each class keeps for training."""


class Salt(StrEnum):
    """Each value names an independent permutation. They decide stored samples and splits, so they never change."""

    POOL = "pool"
    TIES = "ties"
    RANDOM_SAMPLE = "control"
    VALIDATION = "held out"
    PRELIMINARY = "draft"


def compute_shuffle_key(item_id: int, salt: str) -> int:
    """Return a deterministic 56-bit sort key for `item_id`.

    Sorting by it gives a pseudo-random permutation that is stable when other ids are added or removed.
    Each `salt` gives an independent permutation.
    """
    return int.from_bytes(hashlib.blake2b(f"{salt} {item_id}".encode(), digest_size=7).digest())


def count_images_per_class(examples: Sequence[LabeledImage]) -> Array:
    """Return the number of `examples` that have a box of each class, shape (classes,)."""
    return np.sum([example.boxes.class_scores.any(axis=0) for example in examples], axis=0)


def iterate_holdout(candidates: Iterable[LabeledImage], spare_image_counts: Array) -> Iterator[LabeledImage]:
    """Yield the `candidates` that can be held out without taking more than `spare_image_counts` images of a class.

    `spare_image_counts` has the shape (classes,).
    """
    for candidate in candidates:
        has_class = candidate.boxes.class_scores.any(axis=0)
        if (~has_class | (spare_image_counts > 0)).all():
            spare_image_counts = spare_image_counts - has_class
            yield candidate


def select_validation_set(candidates: Sequence[LabeledImage], examples: Sequence[LabeledImage]) -> list[LabeledImage]:
    """Return the first `candidates` that can be held out, or an empty list if they are too few for an evaluation.

    `examples` are all labeled images, including the candidates. A candidate stays in the training set if one of its
    classes would be left with fewer than MIN_IMAGES_PER_CLASS images.
    """
    spare_image_counts = count_images_per_class(examples) - MIN_IMAGES_PER_CLASS
    validation_set = []
    positive_count = 0
    for candidate in iterate_holdout(candidates, spare_image_counts):
        validation_set.append(candidate)
        if len(candidate.boxes):
            positive_count += 1
        if positive_count >= MAX_VALIDATION_IMAGES or len(validation_set) >= 3 * MAX_VALIDATION_IMAGES:
            break
    return validation_set if has_enough_samples(validation_set) else []


def has_enough_samples(examples: Sequence[LabeledImage]) -> bool:
    """Return whether enough of `examples` have boxes to compare two models on them."""
    return sum(len(example.boxes) > 0 for example in examples) >= MIN_VALIDATION_IMAGES
