"""Progress reporting for long operations."""

from collections.abc import Callable, Iterator, Sequence
from enum import StrEnum

ProgressCallback = Callable[[str, int, int], None]
"""Called with a Stage or a text that contains one, the number of completed steps and the total number of steps."""


class Stage(StrEnum):
    """The stages of all jobs and commands. The values appear in `boxloop status --json`, so they do not change."""

    IDLE = "idle"
    WAITING = "waiting"
    STARTING = "starting"
    READING_TASKS = "reading tasks"
    READING_IMAGES = "reading images"
    READING_LABELED_IMAGES = "reading labeled images"
    RETRYING_DOWNLOADS = "retrying downloads"
    LOADING_WEIGHTS = "loading weights"
    CHECKING_PRETRAINED_CLASSES = "checking pretrained classes"
    ENCODING = "encoding labeled images"
    TRAINING = "training"
    PREQUENTIAL_EVALUATION = "trying unlearned images"
    VALIDATING = "judging"
    SEARCHING = "searching"
    RANKING = "ranking"
    PUBLISHING = "publishing"
    REFRESHING = "renewing stored boxes"
    PREDICTING = "predicting"
    SCORING = "scoring"
    MEASURING_LATENCY = "measuring latency"
    SIMULATING = "rounds"
    WRITING_ANNOTATIONS = "writing annotations"
    COMPARING_IMAGES = "comparing images"
    WRITING_IMAGES = "writing images"
    WRITING_ONNX = "writing ONNX"


def ignore_progress(stage: str, done: int, total: int) -> None:
    """The callback for callers that show no progress."""


def track_progress[Item](items: Sequence[Item], stage: str, report_progress: ProgressCallback) -> Iterator[Item]:
    """Yield `items`, reporting before each one and after the last."""
    for done, item in enumerate(items):
        report_progress(stage, done, len(items))
        yield item
    if items:
        report_progress(stage, len(items), len(items))


def add_stage_prefix(report_progress: ProgressCallback, prefix: str) -> ProgressCallback:
    """Return a callback that reports each stage as "prefix: stage"."""
    return lambda stage, done, total: report_progress(f"{prefix}: {stage}", done, total)
