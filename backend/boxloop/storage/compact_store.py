"""A project's compact model, beside the version that taught it, and the state of its unfinished training."""

import shutil
from datetime import datetime
from pathlib import Path

from pydantic import BaseModel

from boxloop.storage.job_state import BackgroundJob
from boxloop.storage.json_record import JsonRecord
from boxloop.storage.project_directory import ProjectDirectory
from boxloop.storage.version_records import Score, Version
from boxloop_model.interfaces import DetectionModel

DIRECTORY_SUFFIX = "-compact"
RECORD_FILE = "compact.json"


class CompactPlan(JsonRecord):
    """The inputs of one training. They stay fixed while it runs, however many tasks are labeled meanwhile."""

    teacher: Version
    config_hash: str
    task_ids: list[int]
    annotation_hash: str
    """A hash of the images and boxes of `task_ids`."""
    box_count: int
    unlabeled_task_ids: list[int]


class ModelMeasurements(BaseModel):
    score: Score | None
    megabytes: float
    """Of all weights, the pretrained ones included."""
    latency_ms: float
    """Of one new image in PyTorch, on the machine that trained the compact model."""


class CompactSummary(BaseModel):
    """The field names are keys of `boxloop status --json`."""

    teacher_version: int
    trained_at: datetime
    labels_used: int
    unlabeled_images: int
    student: ModelMeasurements
    teacher: ModelMeasurements


class CompactRecord(JsonRecord):
    plan: CompactPlan
    summary: CompactSummary


class CompactStore:
    """Only the holder of `work_lock_path` may write."""

    def __init__(self, directory: ProjectDirectory) -> None:
        self._versions = directory.versions
        self._work_directory = directory.path / "compact-training"
        self._plan_path = self._work_directory / "plan.json"
        self.teacher_directory = self._work_directory / "teacher"
        self.pseudo_label_directory = self._work_directory / "pseudo-labels"
        self.checkpoint_path = self._work_directory / "checkpoint.safetensors"
        self.result_directory = self._work_directory / "result"
        run_directory = directory.get_background_state(BackgroundJob.COMPACT).directory
        self.work_lock_path = run_directory / "work.lock"
        self.export_lock_path = run_directory / "export.lock"
        """An export holds it, which makes the background job hand the training over."""

    def read_plan(self) -> CompactPlan | None:
        return CompactPlan.read_if_valid(self._plan_path)

    def start_plan(self, plan: CompactPlan) -> None:
        """Discard any unfinished training. The teacher is copied, because old versions are deleted."""
        self._discard_work()
        shutil.copytree(self._versions.get_directory(plan.teacher.number), self.teacher_directory)
        plan.write(self._plan_path)

    def read_record(self) -> CompactRecord | None:
        """Return the newest readable record."""
        records = (CompactRecord.read_if_valid(directory / RECORD_FILE) for directory in self._list_directories())
        return max(filter(None, records), key=lambda record: record.summary.trained_at, default=None)

    def get_directory(self, record: CompactRecord) -> Path:
        version_directory = self._versions.get_directory(record.summary.teacher_version)
        return version_directory.with_name(version_directory.name + DIRECTORY_SUFFIX)

    def save_result(self, model: DetectionModel) -> None:
        model.save(self.result_directory)

    def finish_plan(self, record: CompactRecord) -> None:
        """Make the saved result the project's only compact model."""
        record.write(self.result_directory / RECORD_FILE)
        directory = self.get_directory(record)
        shutil.rmtree(directory, ignore_errors=True)
        self.result_directory.rename(directory)
        self._discard_work()
        for other_directory in set(self._list_directories()) - {directory}:
            shutil.rmtree(other_directory)

    def _list_directories(self) -> list[Path]:
        return list(self._versions.get_directory(1).parent.glob(f"*{DIRECTORY_SUFFIX}"))

    def _discard_work(self) -> None:
        self._plan_path.unlink(missing_ok=True)  # first, so that a plan always has its teacher
        shutil.rmtree(self._work_directory, ignore_errors=True)
