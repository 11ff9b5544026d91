"""The scores of a model on labeled images. The field names are the keys of `boxloop evaluate --json`."""

from collections import Counter
from collections.abc import Sequence
from dataclasses import dataclass
from typing import NamedTuple

import numpy as np
from pydantic import BaseModel, Field

from boxloop_model.data.boxes import Array, Boxes
from boxloop_model.data.class_alignment import find_class_indices, merge_labels, reindex_boxes, reindex_dataset
from boxloop_model.data.dataset import Dataset, Label
from boxloop_model.data.outlined_boxes import OutlinedBoxes
from boxloop_model.data.postprocess import filter_detections
from boxloop_model.evaluation.average_precision import AP50_INDEX, DetectionMatches, find_mask_classes
from boxloop_model.evaluation.comparison import evaluate_predictions
from boxloop_model.evaluation.detection_errors import NO_MATCH, ImageErrors, match_detections
from boxloop_model.evaluation.splits import count_images_per_class

DECIMALS = 2
MIN_IMAGES_FOR_STANDARD_ERROR = 2


class ClassReport(BaseModel):
    """Scores are from 0 to 100, and None where they are undefined."""

    boxes: int
    ap: float | None
    error: float | None
    """The standard error of `ap`."""
    ap50: float | None
    threshold: float | None
    """From 0 to 1. None if the class is never predicted."""
    precision: float | None
    recall: float | None


class ConfusionMatrix(BaseModel):
    classes: list[str]
    """Those with a true or a detected box."""
    counts: list[list[int]]
    """A row per true class and a column per detected class, each followed by one for the background."""


class SegmentationReport(BaseModel):
    """The AP by the IoU of masks, from 0 to 100."""

    ap: float
    error: float | None
    ap50: float
    ap75: float
    ap_by_class: dict[str, float | None]


class EvaluationReport(BaseModel):
    images: int
    boxes: int
    ap: float
    error: float | None
    ap50: float
    ap75: float
    precision: float | None
    recall: float | None
    by_class: dict[str, ClassReport]
    confusion_matrix: ConfusionMatrix
    segmentation: SegmentationReport | None = Field(default=None, exclude_if=lambda report: report is None)
    """Present if both the model and the annotations have outlines."""


class ModelOutput(NamedTuple):
    """A model's predictions on the images of a data set, with the model's own class indices."""

    labels: Sequence[Label]
    thresholds: Array
    """Shape (classes,)."""
    predictions: Sequence[Boxes]
    """All candidate boxes of each image."""


@dataclass(frozen=True)
class Evaluation:
    """Predictions and ground truth with the same classes: those of the model, then those that only the data has."""

    dataset: Dataset
    predictions: list[Boxes]
    thresholds: Array
    """Shape (classes,). Infinite for a class that is never predicted."""

    @classmethod
    def align_classes(cls, dataset: Dataset, output: ModelOutput) -> Evaluation:
        """Match classes by name. Detections of a class are ignored on the images where it is unannotated."""
        labels = merge_labels(output.labels, dataset.labels)
        dataset = reindex_dataset(dataset, labels)
        indices = find_class_indices(output.labels, labels)
        predictions = [
            reindex_boxes(boxes, indices, len(labels)).drop_classes(example.unannotated_classes)
            for example, boxes in zip(dataset.examples, output.predictions, strict=True)
        ]
        thresholds = np.full(len(labels), np.inf)
        thresholds[indices] = output.thresholds
        return cls(dataset, predictions, thresholds)

    def find_errors(self, thresholds: Array | float) -> list[ImageErrors]:
        """Return for each image the errors of the boxes that an annotator would see at `thresholds`."""
        pairs = zip(self.dataset.examples, self.predictions, strict=True)
        return [match_detections(example.boxes, filter_detections(boxes, thresholds)) for example, boxes in pairs]

    def create_report(self) -> EvaluationReport:
        """At least one image must have a box."""
        ground_truths = [example.boxes for example in self.dataset.examples]
        result = evaluate_predictions(ground_truths, self.predictions)
        ap_table = DetectionMatches(ground_truths, self.predictions).compute_ap_table(np.ones(len(ground_truths), bool))
        pairs = _count_class_pairs(self.find_errors(self.thresholds))
        true_counts = Counter(true_class for true_class, _ in pairs.elements())
        detected_counts = Counter(detected_class for _, detected_class in pairs.elements())
        image_counts = count_images_per_class(self.dataset.examples)
        standard_errors = result.standard_errors_by_class
        by_class = {
            label.name: ClassReport(
                boxes=true_counts[index],
                ap=_round_if_finite(result.scores.ap_by_class[index]),
                error=_round_standard_error(standard_errors[index], image_counts[index]),
                ap50=_round_if_finite(ap_table[AP50_INDEX, index]),
                threshold=_round_if_finite(self.thresholds[index], 2 * DECIMALS),
                precision=_compute_percentage(pairs[index, index], detected_counts[index]),
                recall=_compute_percentage(pairs[index, index], true_counts[index]),
            )
            for index, label in enumerate(self.dataset.labels)
        }
        correct_count = sum(pairs[index, index] for index in true_counts)
        box_count = sum(map(len, ground_truths))
        return EvaluationReport(
            images=len(ground_truths),
            boxes=box_count,
            ap=round(result.scores.ap, DECIMALS),
            error=_round_standard_error(result.standard_error, sum(len(boxes) > 0 for boxes in ground_truths)),
            ap50=round(result.scores.ap50, DECIMALS),
            ap75=round(result.scores.ap75, DECIMALS),
            precision=_compute_percentage(correct_count, pairs.total() - detected_counts[NO_MATCH]),
            recall=_compute_percentage(correct_count, box_count),
            by_class=by_class,
            confusion_matrix=_create_confusion_matrix(pairs, self.dataset.labels),
            segmentation=self._create_segmentation_report(ground_truths),
        )

    def _create_segmentation_report(self, ground_truths: list[Boxes]) -> SegmentationReport | None:
        mask_classes = find_mask_classes(ground_truths)
        if not mask_classes or not any(isinstance(boxes, OutlinedBoxes) for boxes in self.predictions):
            return None
        result = evaluate_predictions(ground_truths, self.predictions, mask_classes)
        class_aps = zip(self.dataset.labels, result.scores.ap_by_class, strict=True)
        return SegmentationReport(
            ap=round(result.scores.ap, DECIMALS),
            error=_round_standard_error(result.standard_error, sum(len(boxes) > 0 for boxes in ground_truths)),
            ap50=round(result.scores.ap50, DECIMALS),
            ap75=round(result.scores.ap75, DECIMALS),
            ap_by_class={label.name: _round_if_finite(ap) for label, ap in class_aps},
        )


def _count_class_pairs(errors: Sequence[ImageErrors]) -> Counter[tuple[int, int]]:
    """Count the boxes by true and detected class. NO_MATCH stands for the background."""
    pairs = Counter[tuple[int, int]]()
    for image in errors:
        pairs.update(zip(image.true_classes.tolist(), image.detections.classes.tolist(), strict=True))
        pairs.update((true_class, NO_MATCH) for true_class in image.missed_boxes.classes.tolist())
    return pairs


def _create_confusion_matrix(pairs: Counter[tuple[int, int]], labels: Sequence[Label]) -> ConfusionMatrix:
    classes = sorted({index for pair in pairs for index in pair} - {NO_MATCH})
    indices = [*classes, NO_MATCH]
    return ConfusionMatrix(
        classes=[labels[index].name for index in classes],
        counts=[[pairs[row, column] for column in indices] for row in indices],
    )


def _compute_percentage(count: int, total: int) -> float | None:
    return round(100 * count / total, DECIMALS) if total else None


def _round_standard_error(standard_error: float, image_count: int) -> float | None:
    return _round_if_finite(standard_error) if image_count >= MIN_IMAGES_FOR_STANDARD_ERROR else None


def _round_if_finite(value: float, decimals: int = DECIMALS) -> float | None:
    return round(float(value), decimals) if np.isfinite(value) else None
