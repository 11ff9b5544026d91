"""Statistics for the overview: the expected gain from more labeled tasks, and the annotators' corrections."""

from collections.abc import Sequence
from statistics import median

from boxloop.label_studio.client import Json
from boxloop.label_studio.corrections import CorrectionCounts
from boxloop.storage.version_records import HistoryEntry
from boxloop_model.analysis.learning_curve import CurvePoint, extrapolate_learning_curve

# The stored values of `Score.basis`.
VALIDATION_BASIS = "controls"
PREQUENTIAL_BASIS = "recent"
TEST_BASIS = "test"


def estimate_gain(history: Sequence[HistoryEntry]) -> Json | None:
    """Extrapolate the AP of the accepted versions, or return None if the curve has too few points.

    Scores of different bases come from different images, so they are never mixed. Fixed images are preferred.
    """
    for basis in (TEST_BASIS, VALIDATION_BASIS, PREQUENTIAL_BASIS):
        curve = [
            CurvePoint(entry.labeled_task_count, entry.score.ap, entry.score.error)
            for entry in history
            if entry.score and entry.score.basis == basis and not entry.rejection_reason
        ]
        if gain := extrapolate_learning_curve(curve, same_images=basis != PREQUENTIAL_BASIS):
            return {"low": gain.low, "likely": gain.likely, "high": gain.high, "basis": basis}
    return None


def summarize_corrections(task_corrections: Sequence[CorrectionCounts]) -> Json:
    """Sum the corrections of the pre-annotated tasks.

    `saved` is the fraction of actions saved, compared with drawing every box. `seconds` and `unaided_seconds` are the
    median annotation times of the tasks with and without pre-annotations.
    """
    preannotated = [corrections for corrections in task_corrections if corrections.shown]
    unaided = [corrections for corrections in task_corrections if not corrections.shown]
    count_names = [name for name in CorrectionCounts._fields if name != "seconds"]
    totals = {name: sum(getattr(corrections, name) for corrections in preannotated) for name in count_names}
    action_count = sum(corrections.action_count for corrections in preannotated)
    unaided_action_count = sum(corrections.unaided_action_count for corrections in preannotated)
    return totals | {
        "tasks": len(preannotated),
        "saved": 1 - action_count / unaided_action_count if unaided_action_count else None,
        "seconds": _compute_median_seconds(preannotated),
        "unaided_seconds": _compute_median_seconds(unaided),
    }


def _compute_median_seconds(task_corrections: Sequence[CorrectionCounts]) -> float | None:
    durations = [corrections.seconds for corrections in task_corrections if corrections.seconds]
    return median(durations) if durations else None
