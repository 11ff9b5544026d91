"""Train: carries out one run of a training plan."""

import time
from collections.abc import Iterator
from contextlib import suppress
from dataclasses import dataclass

from boxloop.pipeline.context import ProjectContext
from boxloop.pipeline.training_plan import TrainingRun
from boxloop.services.models import ModelCache
from boxloop.storage.model_versions import VersionStore
from boxloop_model.detectors.settings import QUICK
from boxloop_model.errors import WeightsError
from boxloop_model.interfaces import DetectionModel


@dataclass(frozen=True)
class Candidate:
    """A trained model that has not been stored yet."""

    model: DetectionModel
    run: TrainingRun
    training_seconds: float


def train_candidate(context: ProjectContext, models: ModelCache, run: TrainingRun) -> Candidate:
    started = time.monotonic()
    registry = models.registry.copy_with_initial_model(run.initial_model_directory)
    trainer = registry.get_trainer(context.settings.detector)
    labels = context.config.labels
    examples = run.train_set.examples
    warm_starts = iterate_warm_starts(context.versions, models, run.test_task_ids)
    if not run.is_preliminary:
        model = trainer.train(labels, examples, warm_starts, context.report_progress)
    elif context.settings.is_incremental:
        model = registry.quick_trainer.update(labels, examples, warm_starts, context.report_progress)
    else:
        model = trainer.train_preliminary(labels, examples, context.report_progress)
    region_trainer = models.registry.region_trainer
    if run.is_preliminary:
        model = region_trainer.reuse_convention(model, examples, models.load_current(context.versions).model)
    else:
        model = region_trainer.train(model, examples, context.report_progress)
    return Candidate(model, run, time.monotonic() - started)


def iterate_warm_starts(
    versions: VersionStore, models: ModelCache, test_task_ids: frozenset[int] = frozenset()
) -> Iterator[DetectionModel]:
    """Yield the quick models that training may continue from, newest first.

    Left out are those that were rejected for their own quality, those that a rollback has abandoned, and those
    that were trained on one of `test_task_ids`.
    """
    from boxloop_model.detectors.segmentation.model import get_detector

    for version in versions.list_newest_first():
        if not test_task_ids.isdisjoint(version.task_ids):
            continue
        is_abandoned = version.number > versions.get_current_number()
        if version.detector == QUICK and (version.is_outperformed or not (version.rejection_reason or is_abandoned)):
            with suppress(WeightsError):
                yield get_detector(models.load_version(versions, version.number))
