"""`boxloop export --compact`: reuses a project's compact model, or first finishes or updates it."""

from datetime import UTC, datetime
from typing import NamedTuple

from filelock import FileLock

from boxloop.cli.model_card import Provenance
from boxloop.pipeline.compact.training import CompactTraining
from boxloop.pipeline.dataset import ProjectDataset, split_dataset
from boxloop.pipeline.snapshot import Snapshot
from boxloop.services.models import ModelCache
from boxloop.services.validation import compute_model_score
from boxloop.storage.compact_store import CompactRecord, CompactStore
from boxloop.storage.version_records import Version
from boxloop_model.data.exclusions import ExclusionReport
from boxloop_model.detectors.settings import COMPACT
from boxloop_model.errors import BoxloopError
from boxloop_model.interfaces import DetectionModel
from boxloop_model.utils.progress import Stage


class CompactResult(NamedTuple):
    model: DetectionModel
    provenance: Provenance
    messages: list[str]


def train_compact_model(
    snapshot: Snapshot, dataset: ProjectDataset, models: ModelCache, version: Version | None
) -> CompactResult:
    """Return a model of all labeled tasks but the validation set. `version` teaches it, if it has the same labels."""
    context = snapshot.context
    if not dataset.box_count:
        raise BoxloopError(f"Project {context.directory.id} has no labeled box to train on. Annotate some tasks first.")
    if version is None or list(models.load_version(context.versions, version.number).labels) != context.config.labels:
        return _train_without_teacher(snapshot, dataset, models)

    store = CompactStore(context.directory)
    training = CompactTraining(context, snapshot.images, models, dataset)

    def find_result(record: CompactRecord | None) -> CompactResult | None:
        model = training.load_model(record) if record and training.is_up_to_date(record, version) else None
        return _create_result(model, record, dataset, training.image_errors) if record and model else None

    if result := find_result(store.read_record()):  # without the locks, which a read-only directory refuses
        return result
    context.report_progress(Stage.WAITING, 0, 1)
    with FileLock(store.export_lock_path), FileLock(store.work_lock_path):
        context.report_progress(Stage.WAITING, 1, 1)
        if result := find_result(training.resume() or store.read_record()):
            return result
        record = training.start(version)
        return _create_result(models.registry.load(store.get_directory(record)), record, dataset, training.image_errors)


def _create_result(
    model: DetectionModel, record: CompactRecord, dataset: ProjectDataset, image_errors: list[str]
) -> CompactResult:
    summary = record.summary
    teacher_score = summary.teacher.score
    provenance = Provenance(
        COMPACT,
        f"{_describe_training(summary.trained_at, summary.labels_used, record.plan.box_count)}, and on "
        f"{summary.unlabeled_images} images model-labelled by version {summary.teacher_version}.",
        score=summary.student.score,
        # Prequential scores are not from the same images.
        teacher_score=teacher_score if teacher_score and teacher_score.basis != "recent" else None,
        training_examples=dataset.select(record.plan.task_ids).examples,
    )
    return CompactResult(model, provenance, ExclusionReport(image_errors=image_errors).format_lines())


def _train_without_teacher(snapshot: Snapshot, dataset: ProjectDataset, models: ModelCache) -> CompactResult:
    """The model is not stored in the project."""
    context = snapshot.context
    train_set, validation_set, has_test_set = split_dataset(dataset, context.versions)
    model = models.registry.compact_trainer.train(
        context.config.labels, train_set.examples, (), context.report_progress
    )
    score = compute_model_score(
        model, validation_set.examples, context.report_progress, has_test_set, compares_masks=False
    )
    summary = _describe_training(datetime.now(UTC), len(train_set.task_ids), train_set.box_count)
    message = "The project has no model for its current labels, so the compact model had no teacher."
    return CompactResult(model, Provenance(COMPACT, f"{summary}.", score, None, train_set.examples), [message])


def _describe_training(trained_at: datetime, task_count: int, box_count: int) -> str:
    return f"Trained by boxloop on {trained_at:%Y-%m-%d}, on {task_count} tasks with {box_count} boxes"
