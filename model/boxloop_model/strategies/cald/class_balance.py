"""CALD's second stage, which prefers images whose class distribution differs most from that of the labeled images."""

from collections.abc import Iterable, Iterator, Sequence
from itertools import islice

import numpy as np
from scipy.special import entr, softmax

from boxloop_model.data.boxes import Array

DIVERGENCE_DECIMALS = 12  # so that rounding errors do not break ties


def compute_class_divergences(peak_scores: Array, labeled_counts: Sequence[Array]) -> Array:
    """Return each unlabeled image's divergence from the labeled class distribution, shape (images,).

    `peak_scores` has the shape (images, classes). `labeled_counts` has each labeled image's box count per class.
    """
    labeled_distribution = compute_labeled_distribution(labeled_counts, peak_scores.shape[1])
    return compute_js_divergence(softmax(peak_scores, axis=-1), labeled_distribution).round(DIVERGENCE_DECIMALS)


def compute_labeled_distribution(labeled_counts: Sequence[Array], class_count: int) -> Array:
    """Compute equation 7 from the mean box count per image, because the totals would saturate the softmax."""
    total_counts = sum(labeled_counts, start=np.zeros(class_count))
    return softmax(total_counts / max(len(labeled_counts), 1))


def compute_js_divergence(first: Array, second: Array) -> Array:
    """Return the Jensen-Shannon divergence along the last axis, in nats, after normalizing each side to a sum of 1.

    SciPy's `jensenshannon` takes the square root, which is NaN where rounding makes the divergence negative.
    """
    p = first / first.sum(axis=-1, keepdims=True, dtype=np.float64)
    q = second / second.sum(axis=-1, keepdims=True, dtype=np.float64)
    return entr((p + q) / 2).sum(axis=-1) - (entr(p).sum(axis=-1) + entr(q).sum(axis=-1)) / 2


def select_batches(
    indices_by_metric: Iterable[int], divergences: Array, candidate_count: int, batch_size: int
) -> Iterator[int]:
    """Yield all indices by repeating algorithm 1.

    Of the next `candidate_count` images from stage one, the `batch_size` most divergent ones form a batch. The others
    remain candidates for the next batch.
    """
    remaining_indices = iter(indices_by_metric)
    candidates = list(islice(remaining_indices, candidate_count))
    while candidates:
        batch = sorted(candidates, key=lambda index: -divergences[index])[:batch_size]
        yield from batch
        candidates = [index for index in candidates if index not in batch]
        candidates += islice(remaining_indices, candidate_count - len(candidates))
