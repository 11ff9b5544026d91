"""Plots an evaluation: AP by class, precision against recall, and the confusion matrix."""

from collections.abc import Sequence
from pathlib import Path

import matplotlib
import numpy as np
from matplotlib.figure import Figure

from boxloop_model.data.boxes import Boxes
from boxloop_model.evaluation.detection_errors import ImageErrors
from boxloop_model.evaluation.report import Evaluation, EvaluationReport

AP_FILE = "ap.png"
CURVE_FILE = "precision-recall.png"
CONFUSION_FILE = "confusion-matrix.png"
MAX_PLOTTED_CLASSES = 20
MAX_NAME_CHARACTERS = 30
MIN_CURVE_CONFIDENCE = 0.02
DOTS_PER_INCH = 110


def write_plots(evaluation: Evaluation, report: EvaluationReport, directory: Path) -> None:
    """Write three PNG files, for the MAX_PLOTTED_CLASSES classes with the most boxes."""
    frequent_names = sorted(report.confusion_matrix.classes, key=lambda name: -report.by_class[name].boxes)
    names = [name for name in report.by_class if name in frequent_names[:MAX_PLOTTED_CLASSES]]
    annotated_names = [name for name in names if report.by_class[name].boxes]
    errors = evaluation.find_errors(evaluation.thresholds.clip(max=MIN_CURVE_CONFIDENCE))
    with matplotlib.rc_context({"text.parse_math": False, "savefig.dpi": DOTS_PER_INCH}):  # a name may contain "$"
        _plot_ap(report, annotated_names).savefig(directory / AP_FILE)
        _plot_precision_recall(report, annotated_names, errors).savefig(directory / CURVE_FILE)
        _plot_confusion_matrix(report, names).savefig(directory / CONFUSION_FILE)


def _plot_ap(report: EvaluationReport, names: Sequence[str]) -> Figure:
    figure = Figure(figsize=(8, 1.8 + 0.35 * len(names)), layout="constrained")
    axes = figure.subplots()
    classes = [report.by_class[name] for name in names]
    positions = np.arange(len(names))
    axes.barh(positions, [entry.ap50 or 0 for entry in classes], color="#c6dbef", label="AP50")
    standard_errors = [entry.error or 0 for entry in classes]
    axes.barh(positions, [entry.ap or 0 for entry in classes], xerr=standard_errors, label="AP ± standard error")
    axes.set_yticks(positions, [f"{_shorten(name)} ({report.by_class[name].boxes})" for name in names])
    axes.set(xlim=(0, 100), ylabel="Class (boxes)", title=f"AP {report.ap:.1f} on {report.images} images")
    axes.invert_yaxis()
    figure.legend(loc="outside lower center", ncols=2)
    return figure


def _plot_precision_recall(report: EvaluationReport, names: Sequence[str], errors: Sequence[ImageErrors]) -> Figure:
    figure = Figure(figsize=(8, 5.5), layout="constrained")
    axes = figure.subplots()
    detections = Boxes.join([image.detections for image in errors])
    order = np.argsort(-detections.confidences, kind="stable")
    is_correct = np.concatenate([image.is_correct for image in errors])[order]
    classes = detections.classes[order]
    index_by_name = {name: index for index, name in enumerate(report.by_class)}
    lines = []
    for position, name in enumerate(names):
        entry = report.by_class[name]
        correct_counts = is_correct[classes == index_by_name[name]].cumsum()
        precisions = 100 * correct_counts / np.arange(1, len(correct_counts) + 1)
        color = f"C{position}"
        lines += axes.plot(100 * correct_counts / entry.boxes, precisions, "-" if position < 10 else "--", color=color)
        if entry.precision is not None and entry.recall is not None:
            axes.plot(entry.recall, entry.precision, "o", color=color, clip_on=False)
    axes.set(xlim=(0, 101), ylim=(0, 101), xlabel="Recall", ylabel="Precision")
    axes.set_title("At IoU 0.5. Dots: the thresholds in use.")
    axes.grid(alpha=0.3)
    figure.legend(lines, list(map(_shorten, names)), loc="outside right upper")
    return figure


def _plot_confusion_matrix(report: EvaluationReport, names: Sequence[str]) -> Figure:
    matrix = report.confusion_matrix
    indices = [*map(matrix.classes.index, names), len(matrix.classes)]
    counts = np.array([[matrix.counts[row][column] for column in indices] for row in indices])
    fractions = counts / counts.sum(axis=1, keepdims=True).clip(1)
    figure = Figure(figsize=(4 + 0.45 * len(indices), 3.5 + 0.45 * len(indices)), layout="constrained")
    axes = figure.subplots()
    axes.imshow(fractions, cmap="Blues", vmin=0, vmax=1)
    for row, column in np.argwhere(counts).tolist():
        color = "white" if fractions[row, column] > 0.6 else "black"
        axes.text(column, row, str(counts[row, column]), ha="center", va="center", color=color)
    short_names = list(map(_shorten, names))
    axes.set_xticks(range(len(indices)), [*short_names, "(missed)"], rotation=45, ha="right")
    axes.set_yticks(range(len(indices)), [*short_names, "(background)"])
    axes.set(xlabel="Detected class", ylabel="True class", title="Boxes at the thresholds in use")
    return figure


def _shorten(name: str) -> str:
    return name if len(name) <= MAX_NAME_CHARACTERS else f"{name[: MAX_NAME_CHARACTERS - 1]}…"
