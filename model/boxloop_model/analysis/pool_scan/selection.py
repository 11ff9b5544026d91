"""Selects from scan embeddings the images that the strategy should assess next.

Several criteria each get a share of the selection: the priority that the strategy is predicted to give an image, its
novelty, and its similarity to each rare class and to each search example. The pool is read once, in blocks, so the
memory does not depend on its size.
"""

from collections.abc import Iterable, Iterator, Mapping, Sequence
from typing import NamedTuple

import numpy as np

from boxloop_model.data.boxes import Array

RANDOM_FRACTION = 0.25  # of the candidate pool; that part is never replaced
REPLACED_FRACTION = 0.25  # of the candidate pool, per round
MAX_REFERENCE_COUNT = 1000  # of each kind of reference embedding
COMPONENT_COUNT = 128
KERNEL_GAMMA = 3.0  # the kernel is exp(gamma × (cosine similarity − 1))
RIDGE_PENALTY = 0.3
PERCENTILE_EXPONENT = 3  # so that the regression fits the best images, and not the order of the others
WHITENING_SHRINKAGE = 3.0  # the multiple of the mean variance that is added to each variance
DUPLICATE_SIMILARITY = 0.95
OVERSAMPLING = 2  # the multiple of the selection that each criterion nominates, since duplicates are skipped
RARE_CLASS_FRACTION = 0.15  # of the labeled images
MAX_RARE_CLASS_COUNT = 8
# The shares of the criteria. Search examples divide theirs equally, and rare classes by their rarity.
PRIORITY_SHARE = 6.0
NOVELTY_SHARE = 1.0
RARE_CLASS_SHARE = 1.0
SEARCH_SHARE = 8.0


class EmbeddingBlock(NamedTuple):
    ids: Array
    """Shape (images,)."""
    embeddings: Array
    """From ScanEmbedder, shape (images, channels)."""


class SelectionInputs(NamedTuple):
    """What is known about the pool. Each embedding array has the shape (images, channels), and may have no rows."""

    background: Array
    """A random sample of the pool. It has at least one row."""
    assessed: Array
    priorities: Array
    """The strategy's priority of each of `assessed`, shape (images,). Higher is better."""
    labeled: Array
    labeled_classes: Array
    """Whether each of `labeled` has each class, shape (images, classes)."""
    search_examples: Sequence[Array] = ()
    """The embeddings of the views of each example."""


class RoundSizes(NamedTuple):
    random_count: int
    kept_count: int
    new_count: int


def compute_round_sizes(candidate_count: int) -> RoundSizes:
    """Divide a candidate pool into its random sample, the best assessed tasks, and those that a round adds."""
    random_count = max(1, round(RANDOM_FRACTION * candidate_count))
    new_count = min(max(1, round(REPLACED_FRACTION * candidate_count)), candidate_count - random_count)
    return RoundSizes(random_count, candidate_count - random_count - new_count, new_count)


def compute_priorities(scores_by_id: Mapping[int, float | None], head_ids: Iterable[int]) -> dict[int, float]:
    """Return a value from 0 to 1 that rises with an item's score, plus 1 at the head of the strategy's order.

    The head also tells whether the strategy prefers high or low scores, and is all that one without scores reveals.
    """
    head_id_set = set(head_ids)
    is_in_head = np.array([item_id in head_id_set for item_id in scores_by_id], bool)
    scores = np.array([-np.inf if score is None else score for score in scores_by_id.values()])
    percentiles = np.searchsorted(np.sort(scores), scores) / max(len(scores), 1)
    if is_in_head.any() and percentiles[is_in_head].mean() < percentiles.mean():
        percentiles = 1 - percentiles
    return dict(zip(scores_by_id, (percentiles**PERCENTILE_EXPONENT + is_in_head).tolist(), strict=True))


def select_candidates(inputs: SelectionInputs, blocks: Iterable[EmbeddingBlock], count: int) -> list[int]:
    """Return the ids of up to `count` images in `blocks`, the best first. No two are near duplicates."""
    scorer = _Scorer(inputs)
    if not len(scorer.shares):
        return []
    ids = np.zeros(0, np.int64)
    embeddings = inputs.background[:0]
    scores = np.zeros((0, len(scorer.shares)), np.float32)
    for block in blocks:
        ids = np.concatenate([ids, block.ids])
        embeddings = np.concatenate([embeddings, block.embeddings])
        scores = np.concatenate([scores, scorer.compute_scores(block.embeddings)])
        nominees = np.unique(np.argsort(-scores, axis=0, kind="stable")[: OVERSAMPLING * count])
        ids = ids[nominees]
        embeddings = embeddings[nominees]
        scores = scores[nominees]

    vectors = scorer.normalize(embeddings)
    selected: list[int] = []
    selected_vectors = np.zeros((count, vectors.shape[1]), np.float32)
    for index in _interleave_criteria(scores, scorer.shares):
        if len(selected) == count:
            break
        if (selected_vectors[: len(selected)] @ vectors[index]).max(initial=0) < DUPLICATE_SIMILARITY:
            selected_vectors[len(selected)] = vectors[index]
            selected.append(index)
    return ids[selected].tolist()


def _interleave_criteria(scores: Array, shares: Array) -> Iterator[int]:
    """Yield each row once, taking the best rows of each column of `scores` at a rate proportional to its share."""
    ranks = np.argsort(np.argsort(-scores, axis=0, kind="stable"), axis=0)
    turns = ((ranks + 0.5) / shares).min(axis=1)
    return iter(np.argsort(turns, kind="stable").tolist())


class _Scorer:
    def __init__(self, inputs: SelectionInputs) -> None:
        self._center = _to_unit_vectors(inputs.background).mean(axis=0)
        background = self.normalize(inputs.background)
        variances, axes = np.linalg.eigh(background.T @ background / len(background))
        self._components = axes[:, -COMPONENT_COUNT:]
        precisions = 1 / (variances + max(WHITENING_SHRINKAGE * variances.mean(), 1e-9))

        rare_classes = [inputs.labeled[has_class] for has_class in _find_rare_classes(inputs.labeled_classes)]
        groups = [*rare_classes, *inputs.search_examples]
        means = np.array([self.normalize(group).mean(axis=0) for group in groups], np.float32)
        self._directions = (means.reshape(len(groups), len(axes)) @ axes * precisions) @ axes.T
        """The linear discriminant of each group against the pool, shape (groups, channels)."""
        rarities = [1 / len(images) for images in rare_classes]
        shares = [RARE_CLASS_SHARE * rarity / sum(rarities) for rarity in rarities]
        shares += [SEARCH_SHARE / len(inputs.search_examples) for _ in inputs.search_examples]

        self._assessed = self.normalize(inputs.assessed) @ self._components
        self._labeled = self.normalize(inputs.labeled) @ self._components
        self._ridge_weights = None
        if len(inputs.assessed):
            kernel = _apply_kernel(self._assessed @ self._assessed.T) + RIDGE_PENALTY * np.eye(len(inputs.assessed))
            targets = inputs.priorities - inputs.priorities.mean()
            self._ridge_weights = np.linalg.solve(kernel, targets).astype(np.float32)
            shares += [PRIORITY_SHARE, NOVELTY_SHARE]
        self.shares = np.array(shares)

    def normalize(self, embeddings: Array) -> Array:
        return _to_unit_vectors(_to_unit_vectors(embeddings) - self._center)

    def compute_scores(self, embeddings: Array) -> Array:
        """Return shape (images, criteria), in the order of `shares`."""
        vectors = self.normalize(embeddings)
        scores = vectors @ self._directions.T
        if self._ridge_weights is None:
            return scores
        components = vectors @ self._components
        similarities = components @ self._assessed.T
        labeled_similarities = (components @ self._labeled.T).max(axis=1, initial=-1)
        novelties = 1 - np.maximum(similarities.max(axis=1), labeled_similarities)
        return np.column_stack([scores, _apply_kernel(similarities) @ self._ridge_weights, novelties])


def _find_rare_classes(labeled_classes: Array) -> list[Array]:
    """Return the columns of the rarest classes that have an image."""
    image_counts = labeled_classes.sum(axis=0)
    max_count = RARE_CLASS_FRACTION * len(labeled_classes)
    classes = [index for index in np.argsort(image_counts, kind="stable") if 0 < image_counts[index] <= max_count]
    return [labeled_classes[:, index] for index in classes[:MAX_RARE_CLASS_COUNT]]


def _to_unit_vectors(embeddings: Array) -> Array:
    vectors = embeddings.astype(np.float32)
    return vectors / np.maximum(np.linalg.norm(vectors, axis=1, keepdims=True), 1e-6)


def _apply_kernel(similarities: Array) -> Array:
    return np.exp(KERNEL_GAMMA * (similarities - 1))
