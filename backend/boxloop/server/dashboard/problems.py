"""The errors, warnings and notices at the top of a project's pages."""

from collections.abc import Iterator, Sequence
from typing import Literal, NamedTuple

from boxloop.services.connection import describe_polling
from boxloop.services.status import ProjectStatus, TaskImageError
from boxloop.storage.job_state import BackgroundJob

MAX_LISTED_IMAGE_ERRORS = 5
MAX_LINKED_TASKS = 20
JOB_NAMES = {
    BackgroundJob.AUDIT: "The last audit",
    BackgroundJob.CHALLENGER: "The last training in the background",
    BackgroundJob.COMPACT: "The compact model's last training",
}
LIST_ALL_HINT = "`boxloop status --json` lists them all."


class Problem(NamedTuple):
    severity: Literal["error", "warning", "info"]
    text: str
    task_ids: Sequence[int] = ()
    """The tasks to link to."""


def iterate_problems(status: ProjectStatus, server_error: str | None, webhook_error: str | None) -> Iterator[Problem]:
    """Yield errors, then warnings, then notices."""
    if server_error:
        yield Problem("error", server_error)
    if status.failing and status.last_error:
        yield Problem("error", status.last_error)
    if status.title and not status.connected:
        yield Problem("error", f"The project is not connected. Run `boxloop connect {status.project_id}`.")
    if status.refusal:
        yield Problem("error", f"{status.refusal} Check the latest labels, or use it anyway under Versions.")
    for job, job_status in status.side_jobs.items():
        if job_status.error:
            yield Problem("error", f"{JOB_NAMES[job]} failed. {job_status.error}")
    yield from _iterate_task_problems(status)
    for warning in status.warnings:
        yield Problem("warning", warning)
    if status.connected and webhook_error:
        yield Problem("info", describe_polling(webhook_error))


def _iterate_task_problems(status: ProjectStatus) -> Iterator[Problem]:
    yield from _iterate_image_problems(status.image_errors, "is excluded for a bad image")
    yield from _iterate_image_problems(status.unavailable_images, "has an unavailable image, which is retried")
    if count := status.unreadable_labeled_tasks:
        yield Problem("warning", f"Labeled tasks excluded from training because their image cannot be read: {count}.")
    if conflict_ids := status.conflict_task_ids:
        text = (
            f"Labeled tasks excluded from training because their annotators disagree: {len(conflict_ids)}. "
            "Correct or delete the wrong annotation."
        )
        yield _create_task_warning(text, conflict_ids)
    if region_counts := status.malformed_regions:
        text = (
            f"Regions excluded from training as malformed or over a limit: {sum(region_counts.values())}. "
            "Draw them again."
        )
        yield _create_task_warning(text, list(region_counts))


def _create_task_warning(text: str, task_ids: Sequence[int]) -> Problem:
    if len(task_ids) > MAX_LINKED_TASKS:
        text += f" {LIST_ALL_HINT}"
    return Problem("warning", text, task_ids[:MAX_LINKED_TASKS])


def _iterate_image_problems(errors: Sequence[TaskImageError], description: str) -> Iterator[Problem]:
    for error in errors[:MAX_LISTED_IMAGE_ERRORS]:
        yield Problem("warning", f"Task {error.task_id} {description}: {error.error}.", [error.task_id])
    unlisted_count = len(errors) - MAX_LISTED_IMAGE_ERRORS
    if unlisted_count > 0:
        yield Problem("warning", f"More tasks of this kind: {unlisted_count}. {LIST_ALL_HINT}")
