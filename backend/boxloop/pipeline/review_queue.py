"""The review queue: the conflicts and the last audit's issues, less those that were corrected or dismissed.

It is derived from the task database and two files on each read, without a model or a request.
"""

from collections.abc import Collection, Iterable
from datetime import datetime
from itertools import islice

from pydantic import BaseModel

from boxloop.pipeline.annotation_boxes import compute_fingerprint
from boxloop.pipeline.context import ProjectContext
from boxloop.storage.audit_report import AuditBox, AuditIssue, AuditReport
from boxloop.storage.class_history import ClassHistory
from boxloop.storage.dismissals import Dismissal, Dismissals, ReviewKind, edit_dismissals
from boxloop_model.errors import BoxloopError

MAX_LISTED_CONFLICTS = 200
CONFLICT_TEXT = "The annotators disagree, so the task is not trained on"


class ReviewEntry(BaseModel):
    """The field names of this and the following models are keys of `boxloop review --json`."""

    task_id: int
    url: str
    kind: ReviewKind
    text: str
    image_index: int = 0
    score: float | None = None
    """From 0 to 1. A conflict has none, since it is no estimate."""
    labeled: AuditBox | None = None
    suggested: AuditBox | None = None


class AuditSummary(BaseModel):
    created_at: datetime
    task_count: int
    resolved_count: int
    """The number of its tasks that were corrected or deleted since."""


class ReviewQueue(BaseModel):
    entries: list[ReviewEntry]
    """The conflicts, followed by the other entries by descending score."""
    dismissed: list[ReviewEntry]
    unlisted_conflict_count: int
    """The conflicts beyond MAX_LISTED_CONFLICTS."""
    audit: AuditSummary | None
    unsearched_classes: list[str]
    """The classes that were added to the project, and for which no audit has searched the older tasks."""


def read_review_queue(context: ProjectContext) -> ReviewQueue:
    report = _read_report(context)
    added_at = _read_class_times(context)
    dismissals = (Dismissals.read(context.directory.dismissals_path) or Dismissals()).entries
    dismissal_task_ids = {dismissal.task_id for dismissal in dismissals}

    def is_dismissed(entry: ReviewEntry) -> bool:
        return entry.task_id in dismissal_task_ids and _to_dismissal(context, entry) in dismissals

    conflict_ids = context.database.tasks.list_conflict_ids()
    conflicts_with_dismissal = _iterate_conflicts(context, sorted(dismissal_task_ids.intersection(conflict_ids)))
    dismissed_conflicts = {entry.task_id: entry for entry in conflicts_with_dismissal if is_dismissed(entry)}
    pending_ids = [task_id for task_id in conflict_ids if task_id not in dismissed_conflicts]
    entries = list(islice(_iterate_conflicts(context, pending_ids), MAX_LISTED_CONFLICTS))
    dismissed = list(dismissed_conflicts.values())

    issue_entries = _list_unresolved_issues(context, report, added_at)
    for entry in issue_entries:
        (dismissed if is_dismissed(entry) else entries).append(entry)
    searched_classes = report.searched_classes if report else []
    return ReviewQueue(
        entries=entries,
        dismissed=dismissed,
        unlisted_conflict_count=max(0, len(pending_ids) - MAX_LISTED_CONFLICTS),
        audit=_summarize_audit(report, issue_entries) if report else None,
        unsearched_classes=[name for name, time in added_at.items() if time and name not in searched_classes],
    )


def dismiss_tasks(context: ProjectContext, task_ids: Collection[int], kind: ReviewKind | None = None) -> None:
    """Dismiss the tasks' entries, or only those of `kind`. If one of the tasks has none, nothing is dismissed."""
    conflict_ids = set(context.database.tasks.list_conflict_ids()).intersection(task_ids)
    issue_entries = _list_unresolved_issues(context, _read_report(context), _read_class_times(context))
    entries = [
        entry
        for entry in [*_iterate_conflicts(context, conflict_ids), *issue_entries]
        if entry.task_id in task_ids and kind in (None, entry.kind)
    ]
    if unlisted_ids := set(task_ids) - {entry.task_id for entry in entries}:
        raise BoxloopError(
            f"Task {min(unlisted_ids)} is not in the review queue of project {context.directory.id}, so nothing was "
            f"dismissed. `boxloop review {context.directory.id}` lists the queue."
        )
    with edit_dismissals(context.directory.dismissals_path) as dismissals:
        dismissals.update(filter(None, (_to_dismissal(context, entry) for entry in entries)))


def restore_tasks(context: ProjectContext, task_ids: Collection[int], kind: ReviewKind | None = None) -> None:
    """Undo `dismiss_tasks`. If one of the tasks has no dismissal, nothing is restored."""
    with edit_dismissals(context.directory.dismissals_path) as dismissals:
        restored = {each for each in dismissals if each.task_id in task_ids and kind in (None, each.kind)}
        if unlisted_ids := set(task_ids) - {dismissal.task_id for dismissal in restored}:
            raise BoxloopError(
                f"Task {min(unlisted_ids)} of project {context.directory.id} is not dismissed, so nothing was "
                f"restored. `boxloop review {context.directory.id}` names the dismissed tasks."
            )
        dismissals.difference_update(restored)


def _read_report(context: ProjectContext) -> AuditReport | None:
    try:
        return AuditReport.read(context.directory.audit_path)
    except BoxloopError as error:
        raise BoxloopError(f"{error} A new audit replaces it.") from error


def _read_class_times(context: ProjectContext) -> dict[str, float]:
    history = ClassHistory.read_if_valid(context.directory.class_history_path)
    return history.added_at if history else {}


def _iterate_conflicts(context: ProjectContext, task_ids: Iterable[int]) -> Iterable[ReviewEntry]:
    for task_id in task_ids:
        url = context.settings.get_task_url(context.directory.id, task_id)
        yield ReviewEntry(task_id=task_id, url=url, kind="conflict", text=CONFLICT_TEXT)


def _list_unresolved_issues(
    context: ProjectContext, report: AuditReport | None, added_at: dict[str, float]
) -> list[ReviewEntry]:
    """Return the issues whose task still has the annotation that was audited, by descending score.

    `added_at` is that of the ClassHistory. Saving an annotation again confirms that it lacks a new class.
    """
    if report is None:
        return []

    def is_unresolved(issue: AuditIssue) -> bool:
        task = context.database.tasks.find(issue.task_id)
        if task is None or task.results is None:
            return False
        annotated_at = task.annotated_at or 0
        if issue.kind == "new_class" and annotated_at >= added_at.get(issue.suggested.label, 0):
            return False
        if task.id in report.fingerprints:
            return report.fingerprints[task.id] == compute_fingerprint(task, context.config)
        return annotated_at <= report.created_at.timestamp()

    issues = sorted(filter(is_unresolved, report.issues + report.new_class_issues), key=lambda issue: -issue.score)
    entries = [ReviewEntry(**dict(issue)) for issue in issues]
    for entry in entries:  # the stored link is outdated if Label Studio has moved
        entry.url = context.settings.get_task_url(context.directory.id, entry.task_id)
    return entries


def _summarize_audit(report: AuditReport, unresolved: list[ReviewEntry]) -> AuditSummary:
    listed_ids = {issue.task_id for issue in report.issues + report.new_class_issues}
    resolved_ids = listed_ids - {entry.task_id for entry in unresolved}
    return AuditSummary(created_at=report.created_at, task_count=report.task_count, resolved_count=len(resolved_ids))


def _to_dismissal(context: ProjectContext, entry: ReviewEntry) -> Dismissal | None:
    """Return None if a concurrent sync has deleted the task."""
    task = context.database.tasks.find(entry.task_id)
    if task is None:
        return None
    label = entry.suggested.label if entry.suggested else None
    fingerprint = compute_fingerprint(task, context.config)
    return Dismissal(task_id=task.id, kind=entry.kind, label=label, fingerprint=fingerprint)
