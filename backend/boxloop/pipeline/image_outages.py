"""Retries the downloads that failed for a transient error, and tells an outage from single failures."""

from contextlib import suppress

from boxloop.pipeline.context import ProjectContext
from boxloop.pipeline.preemption import PreemptedError
from boxloop.services.images import OUTAGE_FAILURE_COUNT, PREFETCH_TASK_COUNT, TaskImages
from boxloop.storage.database import TaskDatabase
from boxloop_model.errors import BoxloopError, ImageError
from boxloop_model.utils.progress import Stage, track_progress

OUTAGE_TASK_FRACTION = 0.1


class ImageOutageError(BoxloopError):
    """Too many images are unavailable for a transient error of their host."""


def retry_unavailable_images(context: ProjectContext, images: TaskImages) -> bool:
    """Download the images whose backoff has passed, until their host proves to be down. False if it is too slow."""
    task_ids = context.database.images.list_retry_ids()
    for index, task_id in enumerate(track_progress(task_ids, Stage.RETRYING_DOWNLOADS, context.report_progress)):
        if images.is_host_down:
            break
        images.prefetch(task_ids[index : index + 1 + PREFETCH_TASK_COUNT])
        try:
            with suppress(ImageError):
                images.get_images(context.database.tasks.get(task_id))
        except PreemptedError:
            return False
    return True


def check_image_hosts(database: TaskDatabase) -> None:
    """Raise ImageOutageError if a tenth of the tasks, or OUTAGE_FAILURE_COUNT, are unavailable. One never counts."""
    errors = [error for error in database.images.list_errors() if error.is_transient]
    if len(errors) >= max(2, min(OUTAGE_FAILURE_COUNT, OUTAGE_TASK_FRACTION * database.tasks.count_all())):
        raise ImageOutageError(
            f"The images of {len(errors)} tasks are unavailable. Task {errors[0].task_id}: {errors[0].message}. "
            "The downloads are retried."
        )
