"""The formats of version.json and history.json."""

from datetime import datetime
from typing import Literal

from pydantic import BaseModel

from boxloop.storage.json_record import JsonRecord
from boxloop_model.utils.stored_keys import store_as

CHALLENGER_HASH = "challenger"
"""In place of an input hash, so that no later training takes a challenger for its own result."""
ScoreBasis = Literal["controls", "recent", "test"]
"""What a score was measured on: the validation set, the latest images before their training, or the test set."""


class Score(BaseModel):
    """COCO AP from 0 to 100. The field names are keys of `boxloop status --json`."""

    basis: ScoreBasis
    images: int
    ap: float
    ap50: float
    error: float
    """The standard error of `ap`."""
    by_class: dict[str, tuple[float, float]]
    """AP and its standard error, per class name."""


class VersionSummary(JsonRecord):
    number: int
    created_at: datetime
    box_count: int = store_as("boxes")
    training_seconds: float
    detector: str = "quick"
    score: Score | None = None
    rejection_reason: str | None = store_as("refusal", default=None)
    """Why the version was not promoted."""


class Version(VersionSummary):
    input_hash: str = store_as("stamp")
    """Equal for equal annotations, labels and detector settings."""
    task_ids: list[int]
    """The training set."""
    random_sample_task_ids: list[int] = store_as("control_task_ids")
    validation_task_ids: list[int] = store_as("held_out_task_ids", default=[])
    excluded_box_count: int = store_as("dropped_boxes")
    is_outperformed: bool = store_as("outdone", default=False)
    """True if it was rejected only because another detector is ahead, so that it can still be a warm start."""
    lost_task_ids: list[int] = []
    """Tasks that an earlier version had and this one lacks for an unreadable image, unless the user accepted that."""
    display_hash: str | None = None
    """Hash of the label config and the threshold at the time of training."""
    is_preliminary: bool = False
    """True if it was trained briefly, to serve until the full training on the same inputs has finished."""

    @property
    def labeled_task_count(self) -> int:
        return len(self.task_ids) + len(self.validation_task_ids)

    def to_history_entry(self) -> HistoryEntry:
        return HistoryEntry(**dict(self), labeled_task_count=self.labeled_task_count)


class HistoryEntry(VersionSummary):
    labeled_task_count: int = store_as("labels_used")


class History(JsonRecord):
    """The learning curve, which outlives the versions' directories."""

    entries: list[HistoryEntry] = []
