"""What an idle worker does for a cycle that another worker runs: a share of its encoding or its ranking."""

import time
from functools import partial

from boxloop.label_studio.label_config import parse_config
from boxloop.pipeline.context import ProjectContext
from boxloop.pipeline.dataset import load_dataset, split_dataset
from boxloop.pipeline.preemption import SHARED_STAGES, DownloadWaitBudget, TimeBudget
from boxloop.pipeline.rank import Ranker
from boxloop.pipeline.train import iterate_warm_starts
from boxloop.services.container import Services
from boxloop.services.images import TaskImages
from boxloop.services.models import ModelCache
from boxloop.storage.database import open_database
from boxloop.storage.job_state import JobPhase
from boxloop_model.utils.progress import Stage

MAX_ENCODING_SECONDS = 10  # then the worker looks whether another project's cycle is waiting


def help_cycle(services: Services, project_id: int) -> None:
    directory = services.data.get_project(project_id)
    phase, stage = directory.job_state.get_progress()
    record = directory.read_record()
    if record is None or phase != JobPhase.RUNNING or stage not in SHARED_STAGES:
        return
    with open_database(directory.database_path, in_memory=stage == Stage.ENCODING) as database:
        settings = directory.read_settings().apply_to(services.settings)
        context = ProjectContext(directory, database, parse_config(record.label_config), settings)
        images = TaskImages(services.image_store, database, DownloadWaitBudget(services.data, project_id))
        if stage == Stage.ENCODING:
            _help_encode(context, images, services.models)
        else:
            _help_rank(context, images, services.models)


def _help_rank(context: ProjectContext, images: TaskImages, models: ModelCache) -> None:
    time_budget = TimeBudget(context.directory.job_state)
    create_untrained_model = partial(models.create_untrained_model, context.config.labels)
    Ranker(
        context, images, time_budget, models.load_current(context.versions), create_untrained_model
    ).help_update_features()


def _help_encode(context: ProjectContext, images: TaskImages, models: ModelCache) -> None:
    started = time.monotonic()
    train_set = split_dataset(load_dataset(context, images), context.versions).train_set
    warm_starts = iterate_warm_starts(context.versions, models)
    for _ in models.registry.quick_trainer.prefetch_training_features(train_set.examples, warm_starts):
        is_cycle_encoding = context.directory.job_state.read_state().stage == Stage.ENCODING
        if time.monotonic() - started > MAX_ENCODING_SECONDS or not is_cycle_encoding:
            break
