"""The search for classes that have no example yet, by how well each image matches their names.

It uses the acquisition feature "names", of shape (classes,), from `DetectionModel.compute_name_scores`. The scores of
different names are not comparable, so only their ranks count.
"""

from collections.abc import Sequence

import numpy as np

from boxloop_model.data.boxes import Array
from boxloop_model.strategies.coverage import CLASS_COLUMNS
from boxloop_model.strategies.interface import AcquisitionFeatures

BEST_MATCH_GAIN = 5.0  # for a single missing class, as a multiple of the highest gain without the search
FOUND_PROBABILITY = 0.5  # that the best match shows the class
MAX_EXPLAINED_RANK = 4
MAX_NAMED_EXAMPLE_COUNT = 100  # name scores for more would delay the first order of a project with many annotations


class NameSearch:
    """A GreedyObjective. An image's gain falls with the number of images that match a missing class's name better.

    Labeled images count among those. So each selection that does not show the class lowers the gain of the next, and
    the search for an absent class, or by a meaningless name, ends after a few images.
    """

    def __init__(self, unlabeled: Sequence[AcquisitionFeatures], labeled: Sequence[AcquisitionFeatures]) -> None:
        class_count = unlabeled[0]["scores"][:, CLASS_COLUMNS].shape[1]
        # Without the name scores of the labeled images, the search for an absent class would never end.
        self._is_missing = np.full(class_count, len(labeled) <= MAX_NAMED_EXAMPLE_COUNT)
        for features in labeled:
            self._is_missing &= ~features["scores"][:, CLASS_COLUMNS].any(axis=0)
        # An image that was not annotated for a class is no evidence against it.
        counterexamples = [features for features in labeled if features.get("is_complete", True)]
        no_scores = np.full(class_count, -np.inf)
        scores = np.array([features.get("names", no_scores) for features in (*unlabeled, *counterexamples)])
        self._sorted_scores = np.sort(scores, axis=0)
        self._matches = 1 / (1 + self._compute_ranks(scores[: len(unlabeled)]))
        # Many missing classes share the gain, so that they cannot fill the whole queue.
        self._class_gains = BEST_MATCH_GAIN * self._is_missing / np.sqrt(self._is_missing.sum().clip(min=1))

    def compute_gains(self) -> Array:
        return (self._matches * self._class_gains).max(axis=1, initial=0)

    def add_to_selection(self, index: int) -> None:
        self._class_gains *= 1 - FOUND_PROBABILITY * self._matches[index]

    def find_matched_class(self, features: AcquisitionFeatures) -> int | None:
        """Return the missing class for whose name the image is among the best matches, if there is one."""
        if "names" not in features:
            return None
        ranks = np.where(self._is_missing, self._compute_ranks(features["names"][None])[0], np.inf)
        return int(ranks.argmin()) if ranks.min() <= MAX_EXPLAINED_RANK else None

    def _compute_ranks(self, scores: Array) -> Array:
        """Count the images with a higher score than each of `scores`, shape (images, classes). No score gives inf."""
        not_higher_counts = [
            np.searchsorted(sorted_column, column, side="right")
            for sorted_column, column in zip(self._sorted_scores.T, scores.T, strict=True)
        ]
        return np.where(np.isfinite(scores), len(self._sorted_scores) - np.transpose(not_higher_counts), np.inf)
