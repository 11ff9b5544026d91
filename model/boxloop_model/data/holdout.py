"""Splits a data set in two, with near-duplicates on the same side, so that scores on the held-out part are fair."""

from collections import Counter, defaultdict
from collections.abc import Iterator, Sequence
from typing import NamedTuple

import numpy as np

from boxloop_model.data.boxes import Array
from boxloop_model.data.dataset import LabeledImage
from boxloop_model.data.near_duplicates import compute_signatures, group_near_duplicates
from boxloop_model.utils.progress import ProgressCallback, ignore_progress

HOLDOUT_FRACTION = 0.2
MIN_SIMILARITIES = (0.8, 0.9, 0.97, 0.995, 0.9999)
"""The correlations from which images are near-duplicates, in the order tried. A fixed camera needs a high one."""


class Holdout(NamedTuple):
    is_held_out: Array
    """Shape (images,). All False if the images cannot be split."""
    signatures: Array
    """Shape (images, channels)."""
    min_similarity: float
    """No held-out image is this similar to a remaining one."""

    def list_warnings(self) -> list[str]:
        if not self.is_held_out.any() or self.min_similarity == MIN_SIMILARITIES[0]:
            return []
        return [
            f"Most images resemble each other, so only those with a correlation of at least {self.min_similarity} "
            "were kept on the same side of the split. Scores on the held-out images may be too high."
        ]


def select_holdout(examples: Sequence[LabeledImage], report_progress: ProgressCallback = ignore_progress) -> Holdout:
    """Hold out up to HOLDOUT_FRACTION of `examples`. Their order has no effect."""
    signatures = compute_signatures([example.image for example in examples], report_progress)
    target_count = max(1, round(HOLDOUT_FRACTION * len(examples)))
    holdouts = []
    for min_similarity in MIN_SIMILARITIES:
        groups = group_near_duplicates(signatures, min_similarity)
        holdouts.append(Holdout(_select_groups(examples, groups, target_count), signatures, min_similarity))
        if holdouts[-1].is_held_out.sum() >= target_count / 2:
            break
    return max(holdouts, key=lambda holdout: int(holdout.is_held_out.sum()))


def _select_groups(examples: Sequence[LabeledImage], groups: Array, max_count: int) -> Array:
    """Take whole groups in the order of their content hashes, unless no image of some class would remain."""
    indices_by_group = defaultdict(list)
    for index in sorted(range(len(examples)), key=lambda index: examples[index].image.key):
        indices_by_group[groups[index]].append(index)
    remaining_counts = Counter(_iterate_classes(examples))
    is_held_out = np.zeros(len(examples), bool)
    free_count = min(max_count, len(examples) - 1)
    for indices in indices_by_group.values():
        counts = Counter(_iterate_classes([examples[index] for index in indices]))
        if len(indices) <= free_count and all(count < remaining_counts[key] for key, count in counts.items()):
            is_held_out[indices] = True
            free_count -= len(indices)
            remaining_counts.subtract(counts)
    return is_held_out


def _iterate_classes(examples: Sequence[LabeledImage]) -> Iterator[int]:
    for example in examples:
        yield from example.boxes.classes.tolist()
