"""Turns a teacher's predictions on unlabeled images into soft targets."""

from collections.abc import Sequence
from contextlib import suppress
from typing import NamedTuple

import safetensors.numpy

from boxloop_model.data.boxes import Array, Boxes
from boxloop_model.data.dataset import LabeledImage
from boxloop_model.data.images import LazyImage
from boxloop_model.data.postprocess import filter_detections
from boxloop_model.errors import ImageError
from boxloop_model.interfaces import DetectionModel
from boxloop_model.utils.cache import Cache, NoCache
from boxloop_model.utils.progress import ProgressCallback, Stage, ignore_progress, track_progress

UNLABELED_IMAGE_COUNT = 500  # at an effort of 1; the teacher's prediction is the main cost of each
# A teacher's threshold spares annotators false boxes, so many true objects are below it. Both are fractions of it.
MIDPOINT_RELATIVE_CONFIDENCE = 0.7
MIN_RELATIVE_CONFIDENCE = 0.42
CALIBRATION_EXPONENT = 4
MIN_THRESHOLD = 0.01


class PseudoLabels(NamedTuple):
    examples: list[LabeledImage]
    """Model-labelled images. A box's objectness is the probability that it is an object."""
    image_errors: list[str]
    """One message for each image that could not be read."""


def compute_unlabeled_limit(training_scale: float) -> int:
    """Return the number of unlabeled images to predict on, for the `effort` setting `training_scale`."""
    return round(UNLABELED_IMAGE_COUNT * training_scale)


def create_pseudo_labels(
    teacher: DetectionModel,
    images: Sequence[LazyImage],
    report_progress: ProgressCallback = ignore_progress,
    cache: Cache | None = None,
) -> PseudoLabels:
    """Predict on `images` with `teacher`, which must have the student's labels. Unreadable images are left out.

    `cache` keeps the results for a later call, and so must be used with only one teacher.
    """
    cache = cache or NoCache()
    pseudo_labels = PseudoLabels([], [])
    for index, image in enumerate(track_progress(images, Stage.PREDICTING, report_progress)):
        if content := cache.get(image.key):
            pseudo_labels.examples.append(LabeledImage(image, Boxes(**safetensors.numpy.load(content))))
            continue
        if index % teacher.batch_size == 0:
            with suppress(ImageError):  # `predict` raises it again for the one image that caused it
                teacher.prefetch(images[index : index + teacher.batch_size])
        try:
            boxes = teacher.predict(image)
        except ImageError as error:
            pseudo_labels.image_errors.append(str(error))
            continue
        targets = to_soft_targets(boxes, teacher.thresholds)
        arrays = {"xyxy_px": targets.xyxy_px.copy(), "class_scores": targets.class_scores.copy()}
        cache.put(image.key, safetensors.numpy.save(arrays))
        pseudo_labels.examples.append(LabeledImage(image, targets))
    return pseudo_labels


def to_soft_targets(candidates: Boxes, thresholds: Array) -> Boxes:
    """Rescale a teacher's scores so that the objectness is one half at `MIDPOINT_RELATIVE_CONFIDENCE`.

    The scales of the scores differ between detectors and classes, and the thresholds, of shape (classes,), reflect it.
    """
    thresholds = thresholds.clip(MIN_THRESHOLD)
    boxes = filter_detections(candidates, thresholds * MIN_RELATIVE_CONFIDENCE)
    midpoints = MIDPOINT_RELATIVE_CONFIDENCE * thresholds[boxes.classes]
    probabilities = 1 / (1 + (midpoints / boxes.confidences) ** CALIBRATION_EXPONENT)
    return boxes.scale_scores((probabilities / boxes.objectness)[:, None])
