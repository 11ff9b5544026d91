"""Sync: brings the task database up to date with Label Studio, reading only what has changed."""

import time
from dataclasses import dataclass
from datetime import UTC, datetime, timedelta
from typing import NamedTuple

from boxloop.label_studio.annotations import select_annotation
from boxloop.label_studio.client import Filter, Json, LabelStudioClient, Project
from boxloop.label_studio.corrections import count_annotation_corrections
from boxloop.label_studio.queue_scores import find_queue_prediction
from boxloop.label_studio.results.regions import filter_region_results
from boxloop.pipeline.context import ProjectContext
from boxloop.storage.class_history import ClassHistory
from boxloop.storage.database.checkpoints import RESCAN_CURSOR, REVISION, SYNC_CURSOR, RescanCursor, SyncCursor
from boxloop.storage.database.tasks import SyncedTask
from boxloop.storage.input_hashes import compute_config_hash
from boxloop_model.utils.hashing import compute_hash
from boxloop_model.utils.progress import Stage

# Label Studio also filters the nested annotations and predictions by these names.
TASK_FIELDS = "id,data,updated_at,annotations,predictions"
ANNOTATION_FIELDS = "result,was_cancelled,ground_truth,parent_prediction,lead_time,completed_by,draft_created_at"
PREDICTION_FIELDS = "model_version,score,created_at"
FIELDS = f"{TASK_FIELDS},{ANNOTATION_FIELDS},{PREDICTION_FIELDS}"
OVERLAP = timedelta(seconds=10)  # a change gets its `updated_at` a moment before it can be read
RESCAN_TIME_FRACTION = 0.02
ANNOTATED: Filter = ("total_annotations", "greater", "Number", 0)
SKIPPED: Filter = ("cancelled_annotations", "greater", "Number", 0)


class SyncResult(NamedTuple):
    revision: int | None
    """The database's revision afterwards. It is unchanged if nothing new was read."""


@dataclass(frozen=True)
class TaskSynchronizer:
    context: ProjectContext
    client: LabelStudioClient
    backend_title: str
    """The `model_version` of the queue predictions."""

    def sync(self, project: Project | None = None, read_all: bool = False) -> SyncResult:
        """Read the changed tasks. `project` saves a request where the caller has just read it."""
        project = project or self.client.get_project(self.context.directory.id)
        database = self.context.database
        previous = database.checkpoints.get(SYNC_CURSOR)
        outline_inputs = ["outlines"] if self.context.config.has_outline_tool else []
        reader_hash = compute_hash(self.context.config.data_keys, self.backend_title, *outline_inputs)
        config_hash = compute_config_hash(self.context.config)
        prediction_count = project.fields.get("total_predictions_number") or 0
        # Deleting predictions leaves no trace but their count, and may have deleted the queue predictions.
        if (
            read_all
            or not previous
            or previous.reader_hash != reader_hash
            or prediction_count < previous.prediction_count
        ):
            late_read_after_id = self._read_tasks([])
            self._reconcile_ids(project)
        else:
            late_read_after_id = self._read_changes(previous)
            # "Remove duplicates" moves annotations to the tasks that it keeps, and a new label config may come with a
            # bulk rename. Neither changes `updated_at`.
            if self._reconcile_ids(project) or previous.config_hash != config_hash:
                self._read_tasks([ANNOTATED])
                self._read_tasks([SKIPPED])
        cursor = SyncCursor(
            reader_hash=reader_hash,
            config_hash=config_hash,
            prediction_count=prediction_count,
            read_at=_format_time(project.read_at),
            changed_since=_format_time(project.read_at - OVERLAP),
            late_read_after_id=late_read_after_id,
        )
        database.checkpoints.update(SYNC_CURSOR, cursor)
        return SyncResult(database.checkpoints.get(REVISION))

    def rescan_annotations(self) -> SyncResult:
        """Read the next page of annotated tasks again if it is due, and all of them if that page has changed.

        This finds bulk changes that leave no trace, in at most RESCAN_TIME_FRACTION of the time.
        """
        checkpoints = self.context.database.checkpoints
        sync_seconds = self.context.settings.sync_seconds
        started = time.time()
        cursor = checkpoints.get(RESCAN_CURSOR) or RescanCursor(after_id=0, due_at=started + sync_seconds)
        if started >= cursor.due_at:
            revision = checkpoints.get(REVISION)
            filters: list[Filter] = [ANNOTATED, ("id", "greater", "Number", cursor.after_id)]
            pages = self.client.iterate_task_pages(self.context.directory.id, FIELDS, filters)
            tasks, remaining_count = next(pages, ([], 0))
            self.context.database.tasks.upsert(map(self._parse_task, tasks))
            interval_seconds = max(sync_seconds / 2, (time.time() - started) / RESCAN_TIME_FRACTION)
            cursor = RescanCursor(tasks[-1]["id"] if remaining_count > len(tasks) else 0, started + interval_seconds)
            if checkpoints.get(REVISION) != revision:
                self._read_tasks([ANNOTATED])
        checkpoints.update(RESCAN_CURSOR, cursor)
        return SyncResult(checkpoints.get(REVISION))

    def record_classes(self, project: Project) -> None:
        """Record when each class of the label config was first seen."""
        path = self.context.directory.class_history_path
        previous = ClassHistory.read_if_valid(path)
        now = project.read_at.timestamp() + 1  # Label Studio's clock is read in whole seconds
        history = ClassHistory.create_updated(previous, [label.name for label in self.context.config.labels], now)
        if history != previous:
            history.write(path)

    def _read_changes(self, cursor: SyncCursor) -> int | None:
        """Tasks that the last sync reached late need no overlap, or the end of a fresh import would be read twice."""
        changed: Filter = ("updated_at", "greater", "Datetime", cursor.changed_since)
        boundary_id = cursor.late_read_after_id
        if boundary_id is None:
            return self._read_tasks([changed])
        self._read_tasks([changed, ("id", "less_or_equal", "Number", boundary_id)])
        changed_after_read: Filter = ("updated_at", "greater", "Datetime", cursor.read_at)
        return self._read_tasks([changed_after_read, ("id", "greater", "Number", boundary_id)])

    def _read_tasks(self, filters: list[Filter]) -> int | None:
        """Store the matching tasks. Return the id above which they were requested after OVERLAP had passed, if any."""
        read_count = 0
        started = time.monotonic()
        late_read_after_id = None
        for tasks, remaining_count in self.client.iterate_task_pages(self.context.directory.id, FIELDS, filters):
            self.context.database.tasks.upsert(map(self._parse_task, tasks))
            has_next_page = remaining_count > len(tasks)
            if has_next_page or read_count:
                self.context.report_progress(Stage.READING_TASKS, read_count + len(tasks), read_count + remaining_count)
            read_count += len(tasks)
            if late_read_after_id is None and has_next_page and time.monotonic() - started > OVERLAP.total_seconds():
                late_read_after_id = tasks[-1]["id"]
        return late_read_after_id

    def _reconcile_ids(self, project: Project) -> bool:
        """If the task counts differ, find the deleted tasks and those of a long import. True if any was deleted."""
        task_store = self.context.database.tasks
        if task_store.count_all() == project.fields["task_number"]:
            return False
        remote_ids = {task["id"] for tasks, _ in self.client.iterate_task_pages(project.id, "id") for task in tasks}
        local_ids = task_store.get_ids()
        if deleted_ids := local_ids - remote_ids:
            task_store.delete(deleted_ids)
        if missing_ids := remote_ids - local_ids:
            self._read_tasks([("id", "greater", "Number", min(missing_ids) - 1)])
        return bool(deleted_ids)

    def _parse_task(self, task: Json) -> SyncedTask:
        annotation, is_conflict = select_annotation(task["annotations"])
        unlabeled = SyncedTask(
            id=task["id"],
            sources=self.context.config.get_sources(task["data"]),
            results=None,
            is_skipped=bool(task["annotations"]),
            queue_prediction=find_queue_prediction(task["predictions"], self.backend_title),
        )
        if annotation is None:
            return unlabeled
        updated_at = annotation.get("updated_at")
        results = filter_region_results(annotation["result"] or [], self.context.config.has_outline_tool)
        return unlabeled._replace(
            results=results,
            corrections=count_annotation_corrections(annotation, task["predictions"]),
            annotated_at=datetime.fromisoformat(updated_at).timestamp() if updated_at else None,
            is_conflict=is_conflict,
        )


def _format_time(moment: datetime) -> str:
    return moment.astimezone(UTC).strftime("%Y-%m-%dT%H:%M:%S.%fZ")
