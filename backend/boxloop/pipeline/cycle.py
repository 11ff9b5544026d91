"""One cycle of one project: sync, train, promote, rank, publish.

A cycle works from the state of Label Studio and of the data directory, not from what events said. So it also repairs
whatever a killed cycle left.
"""

import math
from collections.abc import Callable
from dataclasses import dataclass, replace
from enum import Enum, auto
from functools import partial
from typing import NamedTuple

from boxloop.label_studio.client import LabelStudioError, Project
from boxloop.label_studio.label_config import parse_config
from boxloop.pipeline import rank
from boxloop.pipeline.challenger import has_trained_challenger, promote_challenger, request_challenger_if_due
from boxloop.pipeline.compact.idle_job import request_compact_if_due
from boxloop.pipeline.context import ProjectContext
from boxloop.pipeline.dataset import ProjectDataset, load_dataset, record_malformed_regions
from boxloop.pipeline.image_outages import check_image_hosts, retry_unavailable_images
from boxloop.pipeline.preemption import PRELIMINARY_MESSAGE, DownloadWaitBudget, IdleGuard, PreemptedError, TimeBudget
from boxloop.pipeline.promote import promote_candidate
from boxloop.pipeline.publish import Publisher
from boxloop.pipeline.scan.plan import discard_unused_selection, request_scan_if_due
from boxloop.pipeline.search import SimilaritySearch
from boxloop.pipeline.sync import SyncResult, TaskSynchronizer
from boxloop.pipeline.train import train_candidate
from boxloop.pipeline.training_plan import plan_training
from boxloop.services.connection import Connection
from boxloop.services.container import Services
from boxloop.services.images import TaskImages
from boxloop.services.models import CurrentModel
from boxloop.storage.database import TaskDatabase, open_database
from boxloop.storage.database.checkpoints import (
    ANNOTATED_COUNT,
    BACKEND_TITLE,
    IS_PAUSED,
    ORDER_INPUTS,
    QUERY_HASH,
    REVISION,
    UP_TO_DATE,
    OrderInputs,
    UpToDateState,
)
from boxloop.storage.initial_model import InitialModelStore
from boxloop.storage.input_hashes import compute_config_hash, compute_query_hashes, compute_settings_hash
from boxloop.storage.job_state import ForcedStep, Trigger
from boxloop.storage.model_versions import NO_MODEL
from boxloop.storage.pinned_test_set import PinnedTestSetStore
from boxloop.storage.project_directory import ProjectDirectory
from boxloop_model.errors import BoxloopError, ImageError
from boxloop_model.utils.hashing import compute_hash
from boxloop_model.utils.progress import Stage

MAX_TRAINING_ATTEMPTS = 3


class CycleMode(Enum):
    SKIP = auto()
    """Nothing has changed since the last complete cycle."""
    REFRESH = auto()
    """The project is paused, so only its stored pre-annotations are kept up to date."""
    FULL = auto()


@dataclass(frozen=True)
class TrainResult:
    dataset: ProjectDataset
    """The labeled tasks that could be read at the end of training."""
    is_preliminary: bool = False
    """True if a preliminary model was trained just now."""
    is_deferred: bool = False
    """True if a full training is due, and waits until ranking and publishing have had their turn."""
    is_blocked: bool = False
    error: BoxloopError | None = None
    """Why training failed. The model in use still ranks."""


class RankResult(NamedTuple):
    ranker: rank.Ranker
    is_complete: bool


def run_cycle(
    services: Services, directory: ProjectDirectory, start_background_jobs: Callable[[ProjectContext], None]
) -> None:
    """Run one cycle. The caller holds the project's job lock, and has taken its triggers."""
    job_state = directory.job_state
    job_state.report_progress(Stage.READING_TASKS, 0, 0)
    connection = Connection(services.client, directory, services.settings.webhook_secret)
    try:
        state = connection.reconcile()
    except LabelStudioError as error:
        if error.status != 404:
            raise
        connection.mark_disconnected()
        job_state.update(status_message=str(error), forced_step=None)
        return
    if state is None:
        job_state.update(status_message=f"Run `boxloop connect {directory.id}` to start the loop.", forced_step=None)
        return
    with open_database(directory.database_path) as database:
        Cycle(services, directory, database, connection, state.project, state.title, start_background_jobs).run()
    if state.error:
        raise BoxloopError(state.error)


def decide_mode(is_up_to_date: bool, is_paused: bool, is_forced: bool, has_challenger: bool) -> CycleMode:
    """`has_challenger` means that a trained challenger waits, and no version is pinned."""
    if is_forced:
        return CycleMode.FULL
    if is_paused:
        return CycleMode.SKIP if is_up_to_date else CycleMode.REFRESH
    return CycleMode.SKIP if is_up_to_date and not has_challenger else CycleMode.FULL


class Cycle:
    def __init__(
        self,
        services: Services,
        directory: ProjectDirectory,
        database: TaskDatabase,
        connection: Connection,
        project: Project,
        backend_title: str,
        start_background_jobs: Callable[[ProjectContext], None],
    ) -> None:
        self._project = project
        self._connection = connection
        self._models = services.models
        self._job_state = directory.job_state
        self._checkpoints = database.checkpoints
        self._project_settings = directory.read_settings()
        settings = self._project_settings.apply_to(services.settings)
        config = parse_config(project.label_config)
        self._context = ProjectContext(directory, database, config, settings, self._job_state.report_progress)
        self._images = TaskImages(services.image_store, database, DownloadWaitBudget(services.data, directory.id))
        self._time_budget = TimeBudget(self._job_state)
        self._idle_guard = IdleGuard(services.data, directory)
        self._synchronizer = TaskSynchronizer(self._context, services.client, backend_title)
        self._start_background_jobs = partial(start_background_jobs, self._context)

    def run(self) -> None:
        discard_unused_selection(self._context)
        revision = self._sync().revision
        self._record_activity()
        self._start_background_jobs()
        versions = self._context.versions
        input_hash = self._compute_input_hash(revision)
        is_forced = self._job_state.get_forced_step() is not None
        mode = decide_mode(
            is_up_to_date=self._checkpoints.get(UP_TO_DATE) == (input_hash, versions.get_current_number()),
            is_paused=self._project_settings.paused,
            is_forced=is_forced,
            has_challenger=has_trained_challenger(self._context.directory) and not versions.get_pinned_number(),
        )
        if mode != CycleMode.SKIP:
            self._checkpoints.clear(UP_TO_DATE)
            is_complete = self._run_steps(mode)
            if is_complete:
                self._checkpoints.update(UP_TO_DATE, UpToDateState(input_hash, versions.get_current_number()))
                self._job_state.update(forced_step=None)
            if not is_complete or (self._checkpoints.get(REVISION) != revision and not is_forced):
                self._job_state.add_trigger(Trigger.RESUME)
        check_image_hosts(self._context.database)
        request_scan_if_due(self._context)
        if mode == CycleMode.SKIP and request_compact_if_due(self._context):
            self._start_background_jobs()

    def _record_activity(self) -> None:
        counts = self._context.database.tasks.count_by_state()
        had_count = self._checkpoints.get(ANNOTATED_COUNT) is not None
        if self._checkpoints.update(ANNOTATED_COUNT, counts["labeled"] + counts["skipped"]) and had_count:
            self._job_state.record_activity()

    def _run_steps(self, mode: CycleMode) -> bool:
        """Return True if no work is left."""
        try:
            has_retried_all = retry_unavailable_images(self._context, self._images)
            is_complete = self._refresh_paused() if mode == CycleMode.REFRESH else self._train_rank_publish()
        except PreemptedError as error:
            self._job_state.update(status_message=str(error))
            return False
        return is_complete and has_retried_all

    def _train_rank_publish(self) -> bool:
        self._checkpoints.update(IS_PAUSED, self._project_settings.paused)
        self._publish_first_order()
        training = self._train(is_idle=False)
        current = self._models.load_current(self._context.versions)
        if current.error:  # going on without the model would blank the stored pre-annotations
            raise training.error or current.error
        ranking = self._rank(current, may_load_weights=training.error is None)
        if not self._sync_again():
            return False
        is_complete = self._publish(current, ranking, training)
        if training.is_deferred and self._time_budget.get_last_event_time() is None:
            training = replace(training, error=self._train(is_idle=True).error)
        if training.error:
            raise training.error
        return is_complete

    def _sync(self) -> SyncResult:
        is_forced = self._job_state.get_forced_step() == ForcedStep.SYNC
        self._synchronizer.sync(self._project, read_all=is_forced)
        self._synchronizer.record_classes(self._project)
        self._checkpoints.update(BACKEND_TITLE, self._synchronizer.backend_title)
        self._context.database.images.release_due_retries(ignore_delay=is_forced)
        result = self._synchronizer.rescan_annotations()
        if is_forced:
            self._job_state.update(forced_step=ForcedStep.TRAIN)
        return result

    def _sync_again(self) -> bool:
        """Read what has changed during training and ranking. Return False if the project was disconnected."""
        state = self._connection.reconcile()
        if state is not None:
            self._synchronizer = replace(self._synchronizer, backend_title=state.title)
            self._synchronizer.sync(state.project)
        return state is not None

    def _train(self, is_idle: bool) -> TrainResult:
        """`is_idle` allows a full training that was deferred. New annotations interrupt it."""
        is_forced = self._job_state.get_forced_step() == ForcedStep.TRAIN
        result = TrainResult(load_dataset(self._context, self._images))
        record_malformed_regions(self._context, result.dataset)
        try:
            if is_forced or not self._project_settings.paused:
                result = self._train_with_readable_images(result.dataset, is_forced, is_idle)
                if not result.is_blocked:
                    self._update_challenger(result.dataset)
        except LabelStudioError:  # Start Training stays requested until Label Studio is back
            raise
        except BoxloopError as error:
            result = replace(result, error=error)
        if is_forced:
            self._job_state.update(forced_step=ForcedStep.RANK)
        return result

    def _update_challenger(self, dataset: ProjectDataset) -> None:
        promote_challenger(self._context, self._models, dataset)
        request_challenger_if_due(self._context, self._models, dataset)
        self._start_background_jobs()

    def _train_with_readable_images(self, dataset: ProjectDataset, is_forced: bool, is_idle: bool) -> TrainResult:
        for _ in range(MAX_TRAINING_ATTEMPTS - 1):
            try:
                return self._train_and_promote(dataset, is_forced, is_idle)
            except ImageError:  # an image has left the cache and cannot be downloaded, which may be true of others too
                self._images.invalidate_uncached(dataset.task_ids)
                dataset = load_dataset(self._context, self._images)
        return self._train_and_promote(dataset, is_forced, is_idle)

    def _train_and_promote(self, dataset: ProjectDataset, is_forced: bool, is_idle: bool) -> TrainResult:
        context = self._context
        context.report_progress(Stage.LOADING_WEIGHTS, 0, 1)
        is_model_loadable = self._models.load_current(context.versions).model is not None
        trainer = self._models.registry.get_trainer(context.settings.detector)
        has_pretrained_class = partial(trainer.has_pretrained_class, context.config.labels)
        plan = plan_training(context, dataset, is_model_loadable, has_pretrained_class, is_forced)
        if plan.withdraws_model:
            context.versions.set_current(NO_MODEL)
        message = plan.status_message
        for run in plan.runs:
            if run.is_deferrable and not is_idle:
                self._job_state.update(status_message=PRELIMINARY_MESSAGE)
                return TrainResult(dataset, is_deferred=True)
            run_context = replace(context, report_progress=self._idle_guard) if run.is_deferrable else context
            version = promote_candidate(context, self._models, train_candidate(run_context, self._models, run))
            if run.is_preliminary and not (version.rejection_reason or is_forced):
                self._job_state.update(status_message=PRELIMINARY_MESSAGE)
                return TrainResult(dataset, is_preliminary=True)
            if version.rejection_reason and not run.is_preliminary:
                message = f"The newest model is not used: {version.rejection_reason}."
        self._job_state.update(status_message=message)
        return TrainResult(dataset, is_blocked=plan.is_blocked)

    def _rank(self, current: CurrentModel, may_load_weights: bool) -> RankResult:
        queries = self._project_settings.similarity_queries
        create_untrained_model = None
        if may_load_weights:
            create_untrained_model = partial(self._models.create_untrained_model, self._context.config.labels)
        ranker = rank.Ranker(self._context, self._images, self._time_budget, current, create_untrained_model)
        is_search_complete = True
        if may_load_weights:
            get_features = partial(self._models.get_features, model=current.model)
            search = SimilaritySearch(self._context, self._images, self._time_budget, get_features)
            is_search_complete = search.update_similarities(queries)
        # A new model or search shows in the order at once. The long ranking follows in the next cycle.
        order_inputs = OrderInputs(current.version_number, self._checkpoints.get(QUERY_HASH))
        has_new_inputs = self._checkpoints.update(ORDER_INPUTS, order_inputs) and bool(current.model or queries)
        is_time_limited = has_new_inputs or not is_search_complete
        has_all_features = ranker.update_features(rank.MIN_SECONDS if is_time_limited else math.inf)
        return RankResult(ranker, is_complete=has_all_features and is_search_complete)

    def _publish(self, current: CurrentModel, ranking: RankResult, training: TrainResult) -> bool:
        """Return True if the final order is written and every stored pre-annotation is up to date."""
        publisher = self._create_publisher(current)
        is_final = ranking.is_complete and not training.is_preliminary
        queue = ranking.ranker.create_queue(training.dataset.examples)
        is_published = publisher.publish(queue, is_final).is_complete
        # The other tasks are refreshed rarely, so they wait for the fully trained model.
        return (
            is_final
            and is_published
            and ranking.ranker.explain_remaining_tasks()
            and not training.is_deferred
            and publisher.refresh(len(training.dataset.task_ids)).is_complete
        )

    def _publish_first_order(self) -> None:
        """Give a new project a random order at once, before any image or weight is loaded."""
        if not self._context.database.queue.list_head(1) and self._context.versions.get_current_number() == NO_MODEL:
            queue = rank.Ranker(self._context, self._images, self._time_budget, CurrentModel()).create_queue([])
            self._create_publisher(CurrentModel()).publish(queue, is_final=False)

    def _refresh_paused(self) -> bool:
        """Apply a rollback or a new threshold to the stored pre-annotations. Return True if all are up to date."""
        if self._checkpoints.update(IS_PAUSED, True):  # once, so that the outcome of Start Training stays visible
            resume_command = f"boxloop set {self._context.directory.id} --resume"
            self._job_state.update(status_message=f"Paused: the model and the order stay. `{resume_command}` goes on.")
        current = self._models.load_current(self._context.versions)
        if current.error:
            raise current.error
        labeled_task_count = len(self._context.database.tasks.list_labeled_ids())
        return self._create_publisher(current).refresh(labeled_task_count).is_complete

    def _create_publisher(self, current: CurrentModel) -> Publisher:
        synchronizer = self._synchronizer
        return Publisher(
            self._context,
            self._images,
            self._time_budget,
            current,
            synchronizer.client,
            synchronizer.backend_title,
            synchronizer.sync,
        )

    def _compute_input_hash(self, revision: int | None) -> str:
        return compute_hash(
            revision,
            self._synchronizer.backend_title,
            compute_config_hash(self._context.config),
            compute_settings_hash(self._context.settings),
            compute_query_hashes(self._project_settings.similarity_queries)[0],
            self._project_settings.paused,
            self._context.versions.get_rollback_state(),
            str(InitialModelStore(self._context.directory).find_directory()),
            PinnedTestSetStore(self._context.directory).get_modification_time(),
        )
