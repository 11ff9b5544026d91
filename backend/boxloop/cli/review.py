"""`boxloop review`: the review queue with the annotators' agreement, as text or JSON."""

from collections.abc import Collection, Iterator

from boxloop.cli.echo import Echo
from boxloop.cli.formatting import remove_unprintable
from boxloop.cli.synced_snapshot import open_synced_snapshot
from boxloop.label_studio.client import LabelStudioError
from boxloop.pipeline.agreement import AgreementReader, PairAgreement, ProjectAgreement, TaskAgreement
from boxloop.pipeline.review_queue import ReviewQueue, dismiss_tasks, read_review_queue, restore_tasks
from boxloop.services.container import Services
from boxloop_model.data.class_names import format_class_names
from boxloop_model.utils.progress import ignore_progress

MAX_PRINTED_ENTRIES = 20  # of the conflicts, and of the others
MAX_PRINTED_PAIRS = 10
MAX_PRINTED_DISMISSALS = 20


class ReviewReport(ReviewQueue):
    conflicts: list[TaskAgreement] = []
    """The annotators of each conflict in `entries`. Like `agreement`, it stays empty if Label Studio is down."""
    agreement: ProjectAgreement | None = None


def review_project(
    services: Services, project_id: int, dismissed_ids: Collection[int], restored_ids: Collection[int], warn: Echo
) -> ReviewReport:
    """Dismiss and restore the given tasks, and return the queue as it is then."""
    services.data.get_known_project(project_id)
    with open_synced_snapshot(services, project_id, ignore_progress) as (snapshot, sync_errors):
        context = snapshot.context
        if dismissed_ids:
            dismiss_tasks(context, dismissed_ids)
        if restored_ids:
            restore_tasks(context, restored_ids)
        report = ReviewReport(**dict(read_review_queue(context)))
    for message in sync_errors:
        warn(message)
    if not sync_errors:
        reader = AgreementReader(services.client, project_id, context.config)
        try:
            report.conflicts = reader.read_tasks([each.task_id for each in report.entries if each.kind == "conflict"])
            report.agreement = reader.read_project()
        except LabelStudioError as error:
            warn(f"The annotators' agreement cannot be read. {error}")
    return report


def format_review(report: ReviewReport, project_id: int) -> str:
    lines = [*_format_entries(report), *_format_agreement(report.agreement), "", *_format_hints(report, project_id)]
    return "\n".join(map(remove_unprintable, lines))


def _format_entries(report: ReviewReport) -> Iterator[str]:
    conflicts = [entry for entry in report.entries if entry.kind == "conflict"]
    issues = [entry for entry in report.entries if entry.kind != "conflict"]
    printed_entries = conflicts[:MAX_PRINTED_ENTRIES] + issues[:MAX_PRINTED_ENTRIES]
    entry_count = len(report.entries) + report.unlisted_conflict_count
    pairs_by_task = {task.task_id: task.pairs for task in report.conflicts}
    yield f"Entries to review: {entry_count}." if entry_count else "Nothing to review."
    for entry in printed_entries:
        score = "" if entry.score is None else f"{entry.score:.2f}"
        yield f"{score:>5}  Task {entry.task_id}: {entry.text}  {entry.url}"
        if entry.kind == "conflict":
            for pair in pairs_by_task.get(entry.task_id, [])[:MAX_PRINTED_PAIRS]:
                yield f"         {_format_pair(pair)}"
    if entry_count > len(printed_entries):
        yield f"and {entry_count - len(printed_entries)} more; --json lists {len(report.entries)} entries"


def _format_agreement(agreement: ProjectAgreement | None) -> Iterator[str]:
    if agreement and agreement.pairs:
        yield ""
        counts = f"{agreement.task_count} of {agreement.total_task_count}"
        yield f"Mean agreement, on {counts} tasks with several annotations:"
        for pair in agreement.pairs[:MAX_PRINTED_PAIRS]:
            yield f"  {_format_pair(pair)} (disagreeing on {pair.disagreement_count} of {pair.task_count} tasks)"


def _format_pair(pair: PairAgreement) -> str:
    return f"{' and '.join(pair.annotators)}: {pair.agreement:.0%}"


def _format_hints(report: ReviewReport, project_id: int) -> Iterator[str]:
    audit_command = f"`boxloop audit {project_id}`"
    if audit := report.audit:
        yield f"The last audit checked {audit.task_count} tasks on {audit.created_at.astimezone():%Y-%m-%d}."
    else:
        yield f"No audit yet. {audit_command} adds likely label errors."
    if report.unsearched_classes:
        yield f"Added classes: {format_class_names(report.unsearched_classes)}. {audit_command} searches older tasks."
    if report.entries:
        yield "Correct a task in the editor, or pass --dismiss TASK_ID."
    if task_ids := sorted({entry.task_id for entry in report.dismissed}):
        listed_ids = ", ".join(map(str, task_ids[:MAX_PRINTED_DISMISSALS]))
        suffix = ", ..." if len(task_ids) > MAX_PRINTED_DISMISSALS else ""
        yield f"Dismissed tasks: {listed_ids}{suffix}. --restore TASK_ID lists one again."
