"""The format of audit.json. The stored keys are also those of `boxloop audit --json`."""

from datetime import datetime
from typing import Literal

from pydantic import BaseModel

from boxloop.storage.json_record import JsonRecord
from boxloop_model.utils.stored_keys import ALIAS_CONFIG, store_as

AuditIssueKind = Literal["missing", "class", "loose", "new_class"]


class AuditBox(BaseModel):
    model_config = ALIAS_CONFIG

    label: str
    xyxy_normalized: list[float] = store_as("xyxy_share")


class AuditIssue(BaseModel):
    """A likely label error."""

    model_config = ALIAS_CONFIG

    task_id: int
    image_index: int = store_as("item")
    kind: AuditIssueKind
    score: float = store_as("suspicion")
    """From 0 to 1. The higher, the more likely an error."""
    text: str
    labeled: AuditBox | None
    """The annotated box, or None if it is missing."""
    suggested: AuditBox
    url: str


class AuditReport(JsonRecord):
    created_at: datetime
    task_count: int = store_as("tasks")
    issues: list[AuditIssue] = store_as("suspects")
    fingerprints: dict[int, str] = {}
    """By task id, of each listed task's annotation as it was audited. Release 0.2.2 stored none."""
    new_class_issues: list[AuditIssue] = []
    """The issues of the kind "new_class", which `issues` never has. Their score is the model's confidence."""
    searched_classes: list[str] = []
    """The classes of the model that found `new_class_issues`."""
