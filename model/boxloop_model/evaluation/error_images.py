"""Writes the images with the most errors, with those errors drawn."""

from collections.abc import Iterator, Sequence
from pathlib import Path

from boxloop_model.data.dataset import Label
from boxloop_model.data.drawing import DrawnBox, render_boxes
from boxloop_model.data.file_names import assign_stems
from boxloop_model.evaluation.detection_errors import NO_MATCH, ImageErrors
from boxloop_model.evaluation.report import Evaluation
from boxloop_model.utils.files import write_atomically

MAX_IMAGE_COUNT = 20
CORRECT_COLOR = "#00d29a"
MISSED_COLOR = "#f0e442"
FALSE_COLOR = "#ff7f50"
WRONG_CLASS_COLOR = "#b9a3ff"


def write_worst_images(evaluation: Evaluation, directory: Path) -> int:
    """Write up to MAX_IMAGE_COUNT images, each named by its rank and its source, and return their number."""
    errors = evaluation.find_errors(evaluation.thresholds)
    pairs = [pair for pair in zip(evaluation.dataset.examples, errors, strict=True) if pair[1].error_count]
    worst_pairs = sorted(pairs, key=lambda pair: -pair[1].error_count)[:MAX_IMAGE_COUNT]
    for rank, (example, image_errors) in enumerate(worst_pairs, 1):
        (stem,) = assign_stems([example.name])
        content = render_boxes(example.image, list(_iterate_drawn_boxes(image_errors, evaluation.dataset.labels)))
        write_atomically(directory / f"{rank:02}-{stem.rpartition('/')[2]}.jpg", content, durable=False)
    return len(worst_pairs)


def _iterate_drawn_boxes(errors: ImageErrors, labels: Sequence[Label]) -> Iterator[DrawnBox]:
    detections = errors.detections
    for xyxy_px in detections.xyxy_px[errors.is_correct]:
        yield DrawnBox(xyxy_px, CORRECT_COLOR)
    for xyxy_px, true_class in zip(errors.missed_boxes.xyxy_px, errors.missed_boxes.classes, strict=True):
        yield DrawnBox(xyxy_px, MISSED_COLOR, f"missed {labels[true_class].name}")
    rows = zip(detections.xyxy_px, detections.classes, detections.confidences, errors.true_classes, strict=True)
    for xyxy_px, detected_class, confidence, true_class in rows:
        caption = f"{labels[detected_class].name} {confidence:.2f}"
        if true_class == NO_MATCH:
            yield DrawnBox(xyxy_px, FALSE_COLOR, f"false {caption}")
        elif true_class != detected_class:
            yield DrawnBox(xyxy_px, WRONG_CLASS_COLOR, f"{labels[true_class].name} as {caption}")
