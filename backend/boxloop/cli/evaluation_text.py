"""An evaluation report as terminal text."""

from collections.abc import Iterator, Sequence

from rich.cells import cell_len

from boxloop.cli.formatting import remove_unprintable
from boxloop_model.evaluation.report import ConfusionMatrix, EvaluationReport

MAX_MATRIX_CLASSES = 20
UNDEFINED_TEXT = "-"


def format_evaluation(report: EvaluationReport) -> Iterator[str]:
    yield (
        f"AP {_format_ap(report.ap, report.error)}, AP50 {report.ap50:.1f}, AP75 {report.ap75:.1f}, "
        f"on {report.images} images with {report.boxes} boxes."
    )
    if masks := report.segmentation:
        yield f"By masks: AP {_format_ap(masks.ap, masks.error)}, AP50 {masks.ap50:.1f}, AP75 {masks.ap75:.1f}."
    yield (
        f"At the thresholds in use and IoU 0.5: precision {_format_number(report.precision)}, "
        f"recall {_format_number(report.recall)}.\n"
    )
    rows = [["Class", "Boxes", "AP", "AP50", "Threshold", "Precision", "Recall"]]
    for name, entry in report.by_class.items():
        scores = [_format_ap(entry.ap, entry.error), _format_number(entry.ap50), _format_number(entry.threshold, 2)]
        rows.append([name, str(entry.boxes), *scores, _format_number(entry.precision), _format_number(entry.recall)])
    yield from _format_table(rows)
    yield ""
    yield from _format_confusion_matrix(report.confusion_matrix)


def _format_confusion_matrix(matrix: ConfusionMatrix) -> Iterator[str]:
    if len(matrix.classes) > MAX_MATRIX_CLASSES:
        yield f"--json and --out give the confusion matrix of these {len(matrix.classes)} classes."
        return
    rows = [["True \\ detected", *matrix.classes, "(missed)"]]
    for name, counts in zip([*matrix.classes, "(background)"], matrix.counts, strict=True):
        rows.append([name, *map(str, counts)])
    rows[-1][-1] = UNDEFINED_TEXT
    yield from _format_table(rows)


def _format_table(rows: Sequence[Sequence[str]]) -> Iterator[str]:
    """Align the first column left and the others right."""
    rows = [list(map(remove_unprintable, row)) for row in rows]
    widths = [max(map(cell_len, column)) for column in zip(*rows, strict=True)]
    for row in rows:
        paddings = [" " * (width - cell_len(text)) for text, width in zip(row, widths, strict=True)]
        values = [padding + text for padding, text in zip(paddings[1:], row[1:], strict=True)]
        yield "  ".join([row[0] + paddings[0], *values])


def _format_ap(ap: float | None, standard_error: float | None) -> str:
    return _format_number(ap) + ("" if standard_error is None else f" ± {standard_error:.1f}")


def _format_number(value: float | None, decimals: int = 1) -> str:
    return UNDEFINED_TEXT if value is None else f"{value:.{decimals}f}"
