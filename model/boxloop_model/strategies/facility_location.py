"""Greedy facility location on the image and object embeddings that CoverageStrategy computes.

Every unlabeled image, or every object in one, is a target. A target's coverage is its highest similarity to anything
that is labeled or already selected, and the next image is the one that adds the most coverage. Unlike the
farthest-first rule of core sets, this prefers typical images to outliers, which matters most while labels are few.
"""

from collections.abc import Iterator, Sequence
from dataclasses import dataclass
from typing import NamedTuple, Protocol

import numpy as np

from boxloop_model.data.boxes import Array
from boxloop_model.strategies.interface import AcquisitionFeatures, ScoredOrder

MAX_TARGET_COUNT = 1500
# The Gaussian kernel is exp(gamma × (cosine similarity − 1)).
IMAGE_KERNEL_GAMMA = 1.0
OBJECT_KERNEL_GAMMA = 4.0


class GreedyObjective(Protocol):
    def compute_gains(self) -> Array:
        """Return how much each candidate would add to the objective, shape (candidates,)."""

    def add_to_selection(self, index: int) -> None: ...


def select_greedy(objective: GreedyObjective, candidate_count: int) -> ScoredOrder:
    """Order all candidates, each time taking the one with the highest gain after the previous selections.

    A candidate's score is its gain before any selection, which is comparable between all of them.
    """
    initial_gains = objective.compute_gains()
    return ScoredOrder(_iterate_greedy(objective, initial_gains, candidate_count), "gain", initial_gains)


def _iterate_greedy(objective: GreedyObjective, gains: Array, candidate_count: int) -> Iterator[int]:
    is_remaining = np.ones(candidate_count, bool)
    for _ in range(candidate_count):
        best_index = int(np.where(is_remaining, gains, -np.inf).argmax())
        yield best_index
        is_remaining[best_index] = False
        objective.add_to_selection(best_index)
        gains = objective.compute_gains()


@dataclass
class FacilityLocation:
    """The weighted sum of the targets' coverage, as a GreedyObjective."""

    similarities: Array
    """The coverage that each candidate image gives each target, shape (candidates, targets)."""
    coverage: Array
    """Shape (targets,)."""
    target_weights: Array
    """Shape (targets,)."""

    def compute_gains(self) -> Array:
        return (np.maximum(self.similarities, self.coverage) - self.coverage) @ self.target_weights

    def add_to_selection(self, index: int) -> None:
        self.coverage = np.maximum(self.coverage, self.similarities[index])


class ImageEmbeddings(NamedTuple):
    """Unit vectors of shape (images, channels), centered on the mean of both sets."""

    unlabeled: Array
    labeled: Array


def normalize_image_embeddings(
    unlabeled: Sequence[AcquisitionFeatures], labeled: Sequence[AcquisitionFeatures]
) -> ImageEmbeddings:
    embeddings = np.array([features["image"] for features in (*unlabeled, *labeled)], np.float32)
    unit_vectors = normalize_embeddings(embeddings, embeddings.mean(axis=0))
    return ImageEmbeddings(unit_vectors[: len(unlabeled)], unit_vectors[len(unlabeled) :])


def create_image_objective(embeddings: ImageEmbeddings, image_weights: Array) -> FacilityLocation:
    """Return the objective whose targets are unlabeled images. `image_weights` has an entry for each of those."""
    targets = embeddings.unlabeled[:MAX_TARGET_COUNT]  # a random sample, because the images are shuffled
    labeled_similarities = _apply_kernel(embeddings.labeled, targets, IMAGE_KERNEL_GAMMA)
    orthogonal_similarity = np.exp(-IMAGE_KERNEL_GAMMA)
    return FacilityLocation(
        similarities=_apply_kernel(embeddings.unlabeled, targets, IMAGE_KERNEL_GAMMA),
        coverage=labeled_similarities.max(axis=0, initial=orthogonal_similarity),
        target_weights=image_weights[:MAX_TARGET_COUNT].astype(np.float32),
    )


def create_object_objective(
    unlabeled: Sequence[AcquisitionFeatures], labeled: Sequence[AcquisitionFeatures], object_weights: Array
) -> FacilityLocation:
    """Return the objective whose targets are the objects in `unlabeled`. `object_weights` has an entry for each."""
    if not object_weights.any():
        return FacilityLocation(np.zeros((len(unlabeled), 0)), np.zeros(0), np.zeros(0))
    embeddings = np.concatenate([features["objects"] for features in unlabeled])
    target_indices, sample_counts = np.unique(_sample_by_weight(object_weights), return_counts=True)
    center = embeddings[target_indices].mean(axis=0, dtype=np.float32)
    targets = normalize_embeddings(embeddings[target_indices], center)

    def compute_similarities(features: AcquisitionFeatures) -> Array:
        """Return the coverage that one image gives each target. An uncertain object gives less."""
        similarities = _apply_kernel(normalize_embeddings(features["objects"], center), targets, OBJECT_KERNEL_GAMMA)
        objectness = features["scores"].sum(axis=1, keepdims=True)
        return (similarities * np.sqrt(objectness)).max(axis=0, initial=0)

    no_coverage = np.zeros(len(targets), np.float32)
    return FacilityLocation(
        similarities=np.stack([compute_similarities(features) for features in unlabeled]),
        coverage=np.max([no_coverage, *map(compute_similarities, labeled)], axis=0),
        target_weights=(sample_counts / MAX_TARGET_COUNT).astype(np.float32),
    )


def _sample_by_weight(weights: Array) -> Array:
    """Return MAX_TARGET_COUNT indices, with repetition, by systematic sampling.

    That preserves the total weight of the low-weight objects, and omits no high-weight one.
    """
    positions = (np.arange(MAX_TARGET_COUNT) + 0.5) / MAX_TARGET_COUNT * weights.sum(dtype=np.float64)
    return np.searchsorted(weights.cumsum(dtype=np.float64), positions)


def normalize_embeddings(embeddings: Array, center: Array) -> Array:
    centered = embeddings - center
    return centered / np.maximum(np.linalg.norm(centered, axis=1, keepdims=True), 1e-6)


def _apply_kernel(first: Array, second: Array, gamma: float) -> Array:
    """Return the similarity of each unit vector in `first` (rows) to each in `second` (columns)."""
    return np.exp(gamma * (first @ second.T - 1))
