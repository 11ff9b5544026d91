"""The base class of the strategies that cover an embedding space. `facility_location.py` has their selection method.

The acquisition features of an image are:

- "image", shape (channels,): the image embedding.
- "objects", shape (objects, channels), float16: an embedding for each detected or annotated object.
- "scores", shape (objects, classes + 1): the class scores in CLASS_COLUMNS. The last column, NO_CLASS_COLUMN, is the
  score of an object without a class, and is 0 for all others.
- "actions", shape (1,), for unlabeled images only: the annotator's expected actions. Release 0.2.2 did not store it.
- "is_complete", shape (1,), for labeled images only: whether the image is annotated for all classes.
"""

from collections.abc import Sequence
from functools import lru_cache
from typing import NamedTuple

import numpy as np

from boxloop_model.data.boxes import Array, Boxes
from boxloop_model.data.dataset import Label, LabeledImage
from boxloop_model.data.images import LazyImage
from boxloop_model.data.postprocess import filter_detections
from boxloop_model.interfaces import DetectionModel, iterate_prefetched
from boxloop_model.strategies.expected_actions import estimate_actions
from boxloop_model.strategies.facility_location import normalize_embeddings
from boxloop_model.strategies.interface import AcquisitionFeatures, Reason, Strategy

CLASS_COLUMNS = slice(None, -1)
NO_CLASS_COLUMN = -1

MAX_OBJECTS_PER_IMAGE = 24
MIN_OBJECT_CONFIDENCE = 0.1
MIN_PROPOSAL_OBJECTNESS = 0.3

# These affect only `explain`.
MIN_LABELED_COUNT_FOR_NOVELTY = 3
MIN_EXPECTED_OBJECT_COUNT = 0.3  # for a class to count as present in an image
HIGH_NOVELTY = 0.5


class _LabeledSummary(NamedTuple):
    labeled: Sequence[AcquisitionFeatures]
    embeddings: Array
    """Unit vectors of shape (images, channels), after subtracting `center`."""
    center: Array
    image_counts: Array
    """The number of images with each class, shape (classes,)."""


class CoverageStrategy(Strategy):
    starts_untrained = True
    _labeled_summary: _LabeledSummary | None = None

    def assess(self, model: DetectionModel, image: LazyImage) -> AcquisitionFeatures:
        """The objects are the detections or, until the model detects anything, the proposals, which have no class."""
        if model.can_detect:
            boxes = filter_detections(model.predict(image), MIN_OBJECT_CONFIDENCE)
        else:
            boxes = filter_detections(model.propose_boxes(image), MIN_PROPOSAL_OBJECTNESS)
        confidences = boxes.confidences if model.can_detect else np.zeros(len(boxes))
        actions = estimate_actions(boxes.objectness, confidences)  # before MAX_OBJECTS_PER_IMAGE applies
        return _compute_features(model, image, boxes, has_classes=model.can_detect) | {"actions": np.array([actions])}

    def recall(self, model: DetectionModel, example: LabeledImage) -> AcquisitionFeatures:
        features = _compute_features(model, example.image, example.boxes, has_classes=True)
        return features | {"is_complete": np.array([not example.unannotated_classes])}

    def recall_all(self, model: DetectionModel, examples: Sequence[LabeledImage]) -> list[AcquisitionFeatures]:
        """Reuse the previous call's results, which depend on the model's feature space but not on its heads."""
        cache = _get_labeled_feature_cache(model.feature_space, tuple(model.labels))
        uncached = [example for example in examples if example.fingerprint not in cache]
        prefetched_images = iterate_prefetched(model, [example.image for example in uncached])
        for example, _ in zip(uncached, prefetched_images, strict=True):
            cache[example.fingerprint] = self.recall(model, example)
        for fingerprint in cache.keys() - {example.fingerprint for example in examples}:
            del cache[fingerprint]
        return [cache[example.fingerprint] for example in examples]

    def explain(
        self, features: AcquisitionFeatures, labeled: Sequence[AcquisitionFeatures], labels: Sequence[Label]
    ) -> Reason:
        """Report the novelty, which is the cosine distance to the nearest labeled image, and any rare class."""
        if len(labeled) < MIN_LABELED_COUNT_FOR_NOVELTY:
            return Reason("Representative of many images in the pool")
        summary = self._labeled_summary
        if summary is None or summary.labeled is not labeled:  # a ranking explains thousands of images with one list
            summary = self._labeled_summary = _summarize_labeled(labeled)
        (embedding,) = normalize_embeddings(features["image"][None], summary.center)
        novelty = float(np.clip(1 - (summary.embeddings @ embedding).max(), 0, 1))
        text = _describe_rare_class(features, summary, labels)
        if text is None:
            text = "Unlike the labeled images" if novelty > HIGH_NOVELTY else "Representative of images not yet covered"
        return Reason(text, "novelty", novelty)


@lru_cache(maxsize=4)
def _get_labeled_feature_cache(feature_space: str, labels: tuple[Label, ...]) -> dict[str, AcquisitionFeatures]:
    """Return the same dictionary for equal arguments. The caller fills it, with example fingerprints as keys."""
    return {}


def _compute_features(model: DetectionModel, image: LazyImage, boxes: Boxes, has_classes: bool) -> AcquisitionFeatures:
    """Return the features of `image`. If `has_classes` is false, `boxes` has one score per box."""
    boxes = boxes[_interleave_classes(boxes)[:MAX_OBJECTS_PER_IMAGE]]
    image_embedding, object_embeddings = model.compute_embeddings(image, boxes)
    padding = (0, 1) if has_classes else (len(model.labels), 0)  # zeros in NO_CLASS_COLUMN, or in CLASS_COLUMNS
    scores = np.pad(boxes.class_scores, ((0, 0), padding))
    return {"image": image_embedding, "objects": object_embeddings.astype(np.float16), "scores": scores}


def _interleave_classes(boxes: Boxes) -> Array:
    """Return the box indices in round-robin order of their classes, so that truncation keeps a rare class."""
    is_in_class = boxes.classes[:, None] == np.arange(boxes.class_scores.shape[1])
    ranks_within_class = is_in_class.cumsum(axis=0)[np.arange(len(boxes)), boxes.classes]
    return np.argsort(ranks_within_class, kind="stable")


def _summarize_labeled(labeled: Sequence[AcquisitionFeatures]) -> _LabeledSummary:
    embeddings = np.array([example["image"] for example in labeled], np.float32)
    center = embeddings.mean(axis=0)
    image_counts = np.sum([example["scores"][:, CLASS_COLUMNS].any(axis=0) for example in labeled], axis=0)
    return _LabeledSummary(labeled, normalize_embeddings(embeddings, center), center, image_counts)


def _describe_rare_class(
    features: AcquisitionFeatures, summary: _LabeledSummary, labels: Sequence[Label]
) -> str | None:
    """Name the image's rarest class, if fewer than a third of the labeled images contain it."""
    is_expected = features["scores"][:, CLASS_COLUMNS].sum(axis=0) >= MIN_EXPECTED_OBJECT_COUNT
    expected_classes = [
        (int(image_count), label.name)
        for image_count, label, is_in_image in zip(summary.image_counts, labels, is_expected, strict=True)
        if is_in_image
    ]
    if not expected_classes:
        return None
    image_count, class_name = min(expected_classes)
    if image_count >= len(summary.labeled) / 3:
        return None
    return f"Probably shows {class_name}, which only {image_count} of the labeled images have"
