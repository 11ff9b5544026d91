"""The default strategy, which prefers images that are typical, novel, uncertain and rich in underrepresented classes.

It combines the coverage of images and of objects with the class balancing of CALD's second stage (Yu et al., section
3.3), and weighs that gain against the annotator's expected work. It needs one forward pass per image. `coverage.py`
defines its acquisition features, and `name_search.py` one more.
"""

from collections.abc import Iterator, Sequence

import numpy as np

from boxloop_model.data.boxes import Array
from boxloop_model.data.dataset import Label, LabeledImage
from boxloop_model.data.images import LazyImage
from boxloop_model.interfaces import DetectionModel
from boxloop_model.strategies.coverage import CLASS_COLUMNS, NO_CLASS_COLUMN, CoverageStrategy
from boxloop_model.strategies.expected_actions import IMAGE_ACTIONS, estimate_actions
from boxloop_model.strategies.facility_location import (
    create_image_objective,
    create_object_objective,
    normalize_image_embeddings,
    select_greedy,
)
from boxloop_model.strategies.interface import AcquisitionFeatures, Reason
from boxloop_model.strategies.name_search import MAX_NAMED_EXAMPLE_COUNT, NameSearch

DUPLICATE_COSINE_DISTANCE = 0.2  # an image that is nearer to a labeled or selected one has its gain scaled down
ERROR_DECAY_EXPONENT = 0.5  # a class's error is modeled as its example count to the negative of this power
FOREGROUND_CONFIDENCE = 0.5  # an image with a detection of this confidence is assumed to contain an object
UNCERTAINTY_WEIGHT = 2


class HybridStrategy(CoverageStrategy):
    """Orders by the gain alone, for budgets that count images."""

    cost_exponent = 0.0
    """An image's gain is divided by its expected actions to this power."""
    _name_search: NameSearch | None = None
    """That of the last order."""

    def assess(self, model: DetectionModel, image: LazyImage) -> AcquisitionFeatures:
        return super().assess(model, image) | _compute_name_features(model, image)

    def recall_all(self, model: DetectionModel, examples: Sequence[LabeledImage]) -> list[AcquisitionFeatures]:
        labeled = super().recall_all(model, examples)
        if len(examples) > MAX_NAMED_EXAMPLE_COUNT:
            return labeled
        pairs = zip(labeled, examples, strict=True)
        return [features | _compute_name_features(model, example.image) for features, example in pairs]

    def order(
        self, unlabeled: Sequence[AcquisitionFeatures], labeled: Sequence[AcquisitionFeatures], batch_size: int
    ) -> Iterator[int]:
        actions = IMAGE_ACTIONS + np.array([_get_actions(features) for features in unlabeled])
        costs = (actions / actions.mean()) ** self.cost_exponent
        self._name_search = NameSearch(unlabeled, labeled)
        return select_greedy(_HybridObjective(unlabeled, labeled, costs, self._name_search), len(unlabeled))

    def explain(
        self, features: AcquisitionFeatures, labeled: Sequence[AcquisitionFeatures], labels: Sequence[Label]
    ) -> Reason:
        reason = super().explain(features, labeled, labels)
        class_index = self._name_search.find_matched_class(features) if self._name_search else None
        if class_index is None:
            return reason
        return reason._replace(text=f"Matches the name {labels[class_index].name}, which no labeled image has")


class CostAwareStrategy(HybridStrategy):
    """The default. Its exponent is a compromise between saving images and saving actions."""

    cost_exponent = 0.7


class GainPerActionStrategy(HybridStrategy):
    """For budgets that count boxes."""

    cost_exponent = 1.0


class _HybridObjective:
    """A GreedyObjective that sums four gains: image coverage, object coverage, class balance and uncertainty.

    The gain of `name_search` is added whatever the image costs, because nothing else leads to a missing class.
    """

    def __init__(
        self,
        unlabeled: Sequence[AcquisitionFeatures],
        labeled: Sequence[AcquisitionFeatures],
        costs: Array,
        name_search: NameSearch,
    ) -> None:
        self._name_search = name_search
        embeddings = normalize_image_embeddings(unlabeled, labeled)
        self._costs = costs
        self._embeddings = embeddings.unlabeled
        self._nearest_similarities = (embeddings.unlabeled @ embeddings.labeled.T).max(axis=1, initial=0)
        self._foreground_weights = compute_foreground_weights(unlabeled, labeled)
        self._image_coverage = create_image_objective(embeddings, self._foreground_weights)
        self._object_coverage = create_object_objective(unlabeled, labeled, _compute_class_balanced_weights(unlabeled))

        # Shape (images, classes + 1).
        self._candidate_class_counts = np.array([_count_effective_objects(features) for features in unlabeled])
        # Shape (classes + 1,): the total of the labeled and the selected images, starting at 1.
        initial_counts = np.ones(self._candidate_class_counts.shape[1])
        self._class_counts = sum(map(_count_effective_objects, labeled), start=initial_counts)
        self._class_counts[NO_CLASS_COLUMN] = self._class_counts.max()  # objects without a class are not a rare class

        # Shape (images, classes).
        uncertainties = [_compute_class_uncertainties(features["scores"][:, CLASS_COLUMNS]) for features in unlabeled]
        self._uncertainties = self._foreground_weights[:, None] * np.sqrt(uncertainties)

    def compute_gains(self) -> Array:
        image_gains = self._foreground_weights * self._image_coverage.compute_gains()
        object_gains = self._object_coverage.compute_gains()
        current_errors = self._class_counts**-ERROR_DECAY_EXPONENT
        errors_if_selected = (self._class_counts + self._candidate_class_counts) ** -ERROR_DECAY_EXPONENT
        balance_gains = (current_errors - errors_if_selected).sum(axis=1)
        uncertainty_gains = self._uncertainties @ (1 / self._class_counts[CLASS_COLUMNS])

        gains = _normalize_gains(image_gains) + _normalize_gains(object_gains) + _normalize_gains(balance_gains)
        gains += UNCERTAINTY_WEIGHT * _normalize_gains(uncertainty_gains)
        novelty_factors = ((1 - self._nearest_similarities) / DUPLICATE_COSINE_DISTANCE).clip(0, 1)
        gains *= novelty_factors / self._costs
        return gains + gains.max() * novelty_factors * self._name_search.compute_gains()

    def add_to_selection(self, index: int) -> None:
        self._nearest_similarities = np.maximum(self._nearest_similarities, self._embeddings @ self._embeddings[index])
        self._class_counts += self._candidate_class_counts[index]
        self._image_coverage.add_to_selection(index)
        self._object_coverage.add_to_selection(index)
        self._name_search.add_to_selection(index)


def _compute_name_features(model: DetectionModel, image: LazyImage) -> AcquisitionFeatures:
    name_scores = model.compute_name_scores(image)
    return {} if name_scores is None else {"names": name_scores}


def _get_actions(features: AcquisitionFeatures) -> float:
    if "actions" in features:
        return float(features["actions"].item())
    scores = features["scores"]  # stored by release 0.2.2
    return estimate_actions(scores.sum(axis=1), scores[:, CLASS_COLUMNS].max(axis=1))


def _normalize_gains(gains: Array) -> Array:
    return gains / max(gains.max(), 1e-9)


def _count_effective_objects(features: AcquisitionFeatures) -> Array:
    """Return the square root of each score column's sum, because the objects in one image are correlated."""
    return np.sqrt(features["scores"].sum(axis=0))


def _compute_class_uncertainties(class_scores: Array) -> Array:
    """Return an image's uncertainty per class, from its `class_scores` of shape (objects, classes).

    Each object adds the uncertainty about its existence and the Gini impurity of its class probabilities.
    """
    objectness = class_scores.sum(axis=1, keepdims=True).clip(1e-6, 1)
    class_probabilities = class_scores / objectness
    gini_impurity = (1 - np.square(class_probabilities).sum(axis=1, keepdims=True)).clip(0)
    existence_uncertainty = np.square(4 * objectness * (1 - objectness))
    class_uncertainty = 2 * objectness * gini_impurity
    return (class_probabilities * (existence_uncertainty + class_uncertainty)).sum(axis=0)


def compute_foreground_weights(
    unlabeled: Sequence[AcquisitionFeatures], labeled: Sequence[AcquisitionFeatures]
) -> Array:
    """Return a weight from 0 to 1 for how likely each unlabeled image is to contain an object.

    An image without detections may contain an unknown kind of object, but each labeled empty image lowers its weight.
    An image with unannotated classes may contain objects, so it does not count as empty.
    """
    empty_count = sum(not len(features["scores"]) and bool(features.get("is_complete", True)) for features in labeled)
    top_confidences = np.array([features["scores"].max(initial=0) for features in unlabeled])
    return np.square(top_confidences / FOREGROUND_CONFIDENCE).clip(1 / (1 + empty_count), 1)


def _compute_class_balanced_weights(unlabeled: Sequence[AcquisitionFeatures]) -> Array:
    """Return a weight for each object. Each class gets about the same total, because AP is a mean over classes."""
    scores = np.concatenate([features["scores"] for features in unlabeled])
    confidences = scores.max(axis=1)
    classes = scores.argmax(axis=1)
    class_totals = np.bincount(classes, weights=confidences)
    return confidences / (class_totals[classes] + 1)
