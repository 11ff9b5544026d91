"""With `auto`, a model from a background job is promoted if it beats the one in use.

It is a full detector, which needs a GPU, or a compact model that has outscored its teacher.
"""

import shutil
import time
from pathlib import Path

from boxloop.pipeline.context import ProjectContext
from boxloop.pipeline.dataset import ProjectDataset, load_dataset, split_dataset
from boxloop.pipeline.promote import promote_candidate
from boxloop.pipeline.train import Candidate
from boxloop.pipeline.training_plan import TrainingRun
from boxloop.services.images import TaskImages
from boxloop.services.models import ModelCache
from boxloop.storage.database.checkpoints import CHALLENGER_INPUTS, ChallengerInputs
from boxloop.storage.input_hashes import compute_challenger_hashes
from boxloop.storage.job_state import BackgroundJob, JobPhase, Trigger
from boxloop.storage.json_record import JsonRecord
from boxloop.storage.project_directory import ProjectDirectory
from boxloop.storage.version_records import CHALLENGER_HASH, Version
from boxloop_model.detectors.settings import AUTO, COMPACT
from boxloop_model.errors import WeightsError
from boxloop_model.interfaces import DetectionModel, DetectorTrainer

RETRAIN_CHANGE_FRACTION = 0.2  # of the labeled images, new or edited
FAILURE_RETRY_SECONDS = 3600
FINGERPRINT_LENGTH = 10


class ChallengerRecord(JsonRecord):
    """Written last, so its presence means that the model beside it is complete."""

    task_ids: list[int]
    training_seconds: float
    is_compact: bool = False


def request_challenger_if_due(context: ProjectContext, models: ModelCache, dataset: ProjectDataset) -> bool:
    """Return True if the background job was triggered."""
    job_state = context.directory.get_background_state(BackgroundJob.CHALLENGER)
    if job_state.get_phase() != JobPhase.IDLE or _get_trainer(context, models, dataset) is None:
        return False
    config_hashes = compute_challenger_hashes(context.settings, context.config.labels)
    fingerprints = [example.fingerprint[:FINGERPRINT_LENGTH] for example in dataset.examples]
    if job_state.read_state().failing:
        is_due = not job_state.has_failed_within(FAILURE_RETRY_SECONDS)
    else:
        current = context.versions.get_current()
        has_validation_set = bool(dataset.test_set or (current and current.validation_task_ids))
        is_due = has_validation_set and _have_inputs_changed(context, config_hashes, fingerprints)
    if is_due:
        job_state.add_trigger(Trigger.TRAINING)
        context.database.checkpoints.update(CHALLENGER_INPUTS, ChallengerInputs(config_hashes[0], fingerprints))
    return is_due


def train_challenger(context: ProjectContext, images: TaskImages, models: ModelCache) -> None:
    dataset = load_dataset(context, images)
    started = time.monotonic()
    if trainer := _get_trainer(context, models, dataset):
        train_set = split_dataset(dataset, context.versions).train_set
        model = trainer.train(context.config.labels, train_set.examples, (), context.report_progress)
        save_challenger(context, models, model, train_set, started)


def save_challenger(
    context: ProjectContext, models: ModelCache, detector: DetectionModel, train_set: ProjectDataset, started: float
) -> None:
    """The next cycle promotes it, because only cycles write versions. `started` is a `time.monotonic()`."""
    model = models.registry.region_trainer.train(detector, train_set.examples, context.report_progress)
    record_path = _get_record_path(context.directory)
    record_path.unlink(missing_ok=True)
    model.save(context.directory.challenger_directory)
    ChallengerRecord(
        task_ids=train_set.task_ids, training_seconds=time.monotonic() - started, is_compact=model.name == COMPACT
    ).write(record_path)


def has_trained_challenger(directory: ProjectDirectory) -> bool:
    return _get_record_path(directory).exists()


def promote_challenger(context: ProjectContext, models: ModelCache, dataset: ProjectDataset) -> Version | None:
    """Store a trained challenger as a version. If evaluating it fails, it is kept for the next cycle."""
    if not has_trained_challenger(context.directory):
        return None
    model_directory = context.directory.challenger_directory
    record = ChallengerRecord.read_if_valid(_get_record_path(context.directory))
    version = None
    if record and (context.settings.detector == AUTO if record.is_compact else _get_trainer(context, models, dataset)):
        try:
            model = models.registry.load(model_directory)
        except WeightsError:  # a full model's directory holds all of its weights, so this is permanent
            shutil.rmtree(model_directory)
            raise
        has_seen_test_set = not set(record.task_ids).isdisjoint(dataset.list_test_task_ids())
        if list(model.labels) == context.config.labels and not has_seen_test_set:
            split = split_dataset(dataset, context.versions)
            run = TrainingRun(
                CHALLENGER_HASH,
                dataset.select(record.task_ids),
                split.validation_set.exclude(record.task_ids),
                has_test_set=split.has_test_set,
            )
            version = promote_candidate(context, models, Candidate(model, run, record.training_seconds))
    shutil.rmtree(model_directory)
    return version


def _have_inputs_changed(context: ProjectContext, config_hashes: list[str], fingerprints: list[str]) -> bool:
    previous = context.database.checkpoints.get(CHALLENGER_INPUTS)
    if previous is None or previous.config_hash not in config_hashes:
        return True
    changed_count = len(set(previous.fingerprints) ^ set(fingerprints))
    return changed_count >= RETRAIN_CHANGE_FRACTION * len(previous.fingerprints)


def _get_trainer(context: ProjectContext, models: ModelCache, dataset: ProjectDataset) -> DetectorTrainer | None:
    return models.registry.get_challenger(context.settings.detector, len(dataset.examples))


def _get_record_path(directory: ProjectDirectory) -> Path:
    return directory.challenger_directory / "trained.json"
