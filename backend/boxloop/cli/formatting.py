"""Status and audit reports as terminal text."""

from collections.abc import Iterator
from datetime import datetime
from typing import NamedTuple

from boxloop.services.status import ProjectStatus, Status, TaskImageError
from boxloop.storage.audit_report import AuditReport
from boxloop.storage.compact_store import ModelMeasurements
from boxloop.storage.version_records import Score
from boxloop_model.utils.progress import Stage

MAX_LISTED_ISSUES = 20
MAX_LISTED_ERRORS = 10
MAX_LISTED_TASKS = 10
TASK_STATE_NAMES = {"open": "unlabeled"}
"""The displayed name of each task state whose stored name differs from it."""


class StatusRow(NamedTuple):
    heading: str
    text: str | None
    """A row without text is not printed."""


def format_audit(report: AuditReport) -> Iterator[str]:
    summary = "The most likely label errors:" if report.issues else "No likely label error was found."
    yield f"Checked {report.task_count} tasks. {summary}"
    for issue in report.issues[:MAX_LISTED_ISSUES]:
        yield f"{issue.score:5.2f}  {remove_unprintable(issue.text)}  {issue.url}"


def format_status(status: Status) -> Iterator[str]:
    yield f"Server: {status.server_url or 'not running; start it with `boxloop serve`'}"
    if status.server_problem:
        yield f"Problem: {status.server_problem}"
    if not status.projects:
        yield "No project yet. Run `boxloop connect PROJECT_ID`."
    for project in status.projects:
        suffix = "" if project.connected else " (not connected)"
        yield f"\nProject {project.project_id}: {remove_unprintable(project.title)}{suffix}"
        for row in _iterate_project_rows(project):
            if row.text:
                yield f"  {row.heading:<12}{row.text}"


def _iterate_project_rows(project: ProjectStatus) -> Iterator[StatusRow]:
    yield from _iterate_model_rows(project)
    yield StatusRow("Settings", _format_settings(project))
    yield StatusRow("Starts from", remove_unprintable(project.initial_model or ""))
    if project.test_set_size:
        yield StatusRow("Test set", f"{project.test_set_size} pinned tasks and images")
    for job, job_status in project.side_jobs.items():
        progress = _format_progress(job_status.stage, job_status.done, job_status.total)
        yield StatusRow(job.capitalize(), job_status.error or progress)
    yield from _iterate_task_rows(project)
    if project.polling:
        yield StatusRow("Events", "by polling, because Label Studio refuses the webhook's address")
    for warning in project.warnings:
        yield StatusRow("Warning", warning)
    yield from _iterate_cycle_rows(project)
    yield from _iterate_image_error_rows("Bad image", project.image_errors)
    yield from _iterate_image_error_rows("Unavailable", project.unavailable_images)


def _iterate_model_rows(project: ProjectStatus) -> Iterator[StatusRow]:
    if project.trained_at:
        pinned_suffix = ", pinned" if project.held else ""
        name = f"{project.model_version} ({project.model_detector}{pinned_suffix})"
        yield StatusRow("Model", f"{name}, {_format_time(project.trained_at)}, took {project.training_seconds:.0f} s")
        if score := project.score:
            yield StatusRow("Score", _format_score(score))
        counts = f"{project.labels_used} tasks, {project.boxes_used} boxes"
        if project.dropped_boxes:
            counts += f"; {project.dropped_boxes} without area or known label left out"
        yield StatusRow("Labels used", counts)
    else:
        yield StatusRow("Model", "none yet")
    yield StatusRow("Rejected", project.refusal)
    if compact := project.compact:
        yield StatusRow("Student", f"compact: {_format_measurements(compact.student)}")
        yield StatusRow("Teacher", f"version {compact.teacher_version}: {_format_measurements(compact.teacher)}")


def _format_score(score: Score) -> str:
    basis = "validation" if score.basis == "controls" else score.basis
    return f"{score.ap} ± {score.error} AP on {score.images} {basis} images"


def _format_measurements(measurements: ModelMeasurements) -> str:
    score_text = _format_score(measurements.score) if measurements.score else "no score yet"
    return f"{score_text}, {measurements.megabytes:g} MB, {measurements.latency_ms:.0f} ms per image"


def _format_settings(project: ProjectStatus) -> str:
    threshold = "learned" if project.threshold is None else project.threshold
    paused_suffix = ", paused" if project.paused else ""
    return f"strategy {project.strategy}, detector {project.detector}, threshold {threshold}{paused_suffix}"


def _iterate_task_rows(project: ProjectStatus) -> Iterator[StatusRow]:
    if project.tasks:
        counts = ", ".join(f"{count} {TASK_STATE_NAMES.get(state, state)}" for state, count in project.tasks.items())
        if project.model_version:
            counts += f"; {project.ranked} ranked by this model"
        yield StatusRow("Tasks", counts)
    if scan := project.scan:
        text = f"{scan.scanned} of {scan.total} unlabeled tasks ({100 * scan.scanned // scan.total} %)"
        yield StatusRow("Scanned", f"{text}; {scan.unreadable} cannot be read" if scan.unreadable else text)
    if project.unreadable_labeled_tasks:
        yield StatusRow("Left out", f"{project.unreadable_labeled_tasks} labeled tasks whose image cannot be read")
    if conflict_ids := project.conflict_task_ids:
        listed_ids = ", ".join(map(str, conflict_ids[:MAX_LISTED_ERRORS]))
        text = f"{len(conflict_ids)} tasks are left out because their annotators disagree: {listed_ids}"
        yield StatusRow("Conflicts", text)


def _iterate_cycle_rows(project: ProjectStatus) -> Iterator[StatusRow]:
    yield StatusRow("Stage", _format_progress(project.stage, project.done, project.total))
    next_tasks = [
        f"{task.task_id} (random)" if task.control else str(task.task_id)
        for task in project.next_tasks[:MAX_LISTED_TASKS]
    ]
    yield StatusRow("Next", ", ".join(next_tasks))
    if project.stage == Stage.IDLE and not project.failing:
        yield StatusRow("Note", project.note)
    if project.last_error_at:
        resolved_suffix = "" if project.failing else " (resolved)"
        yield StatusRow("Last error", f"{_format_time(project.last_error_at)}{resolved_suffix}: {project.last_error}")


def _iterate_image_error_rows(heading: str, errors: list[TaskImageError]) -> Iterator[StatusRow]:
    for error in errors[:MAX_LISTED_ERRORS]:
        yield StatusRow(heading, f"task {error.task_id}: {error.error}")
    if len(errors) > MAX_LISTED_ERRORS:
        yield StatusRow("", f"and {len(errors) - MAX_LISTED_ERRORS} more; --json lists them all")


def _format_progress(stage: str, done: int, total: int) -> str:
    return f"{stage}, {done} of {total}" if total else stage


def _format_time(timestamp: datetime) -> str:
    """Return `timestamp` in the local time zone."""
    return f"{timestamp.astimezone():%Y-%m-%d %H:%M:%S}"


def remove_unprintable(text: str) -> str:
    """Remove control characters, with which text from Label Studio could send commands to the terminal."""
    return "".join(filter(str.isprintable, text))
