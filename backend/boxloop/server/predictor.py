"""Answers /predict. The request's thread resolves and downloads each task; child processes only run models."""

import logging
import sqlite3
import threading
import time
from collections import defaultdict
from collections.abc import Callable, Iterator
from concurrent.futures import Future
from concurrent.futures.process import BrokenProcessPool
from contextlib import contextmanager, suppress
from functools import partial
from typing import Any

from boxloop.jobs.processes import WorkerProcess, call_with_services
from boxloop.label_studio.client import Json
from boxloop.label_studio.label_config import LabelConfig, parse_config
from boxloop.label_studio.results.regions import Result
from boxloop.server.click_preparation import ClickPreparer
from boxloop.services.container import Services
from boxloop.services.images import ImageFile, TaskImages
from boxloop.services.interactive import Segmentation, find_clicks, suggest_regions
from boxloop.services.preannotation import Preannotator
from boxloop.settings import Settings
from boxloop.storage.database import TaskDatabase, open_database
from boxloop.storage.database.tasks import Task
from boxloop.storage.input_hashes import compute_display_hash, compute_preannotation_hash
from boxloop.storage.job_state import Trigger
from boxloop.storage.project_directory import ProjectDirectory
from boxloop_model.data.images import LazyImage
from boxloop_model.errors import BoxloopError, ImageError

DEADLINE_SECONDS = 80  # Label Studio waits 100
DOWNLOAD_WAIT_SECONDS = 10  # a waiting call also holds one of Label Studio's workers, which all projects share
MAX_WAITING_REQUESTS = 24  # fewer than the server's threads, so that /health always finds one
MAX_WAITING_FOR_DOWNLOADS = 8  # per project, so that a slow image host leaves request slots to other projects
PredictionResponse = Json | list[Json]
"""A prediction, or an empty list, for which Label Studio stores nothing and asks again."""
Submit = Callable[..., Future[Any]]
"""Runs `job(services, *arguments)` in a child process."""
log = logging.getLogger(__name__)


class Predictor:
    def __init__(self, settings: Settings, services: Services | None = None, submit: Submit | None = None) -> None:
        self._services = services or Services(settings)
        self._submit = submit or _create_process(settings)
        self._submit_click = submit or _create_process(settings)  # it starts with its first job
        self.click_preparer = ClickPreparer(self._prepare_clicks)
        self._request_slots = threading.Semaphore(MAX_WAITING_REQUESTS)
        self._download_slots: dict[int, threading.Semaphore] = defaultdict(
            lambda: threading.Semaphore(MAX_WAITING_FOR_DOWNLOADS)
        )
        self._submit(_warm_up)

    def predict(
        self,
        project_directory: ProjectDirectory,
        config_hint: str,
        tasks: list[tuple[int, Json]],
        context: list[Json] | None = None,
    ) -> list[PredictionResponse]:
        """Return one answer per task: its pre-annotations, or with a `context` of drawn regions, suggestions.

        `config_hint` and the data in `tasks` only show whether the stored copies are current: no URL from a request
        is fetched. Each task is a job of its own, so an annotator never waits for a whole Retrieve Predictions.
        """
        answers: list[PredictionResponse] = []
        if self._request_slots.acquire(blocking=False):
            try:
                for answer in self._iterate_answers(project_directory, config_hint, tasks, context):
                    answers.append(answer)
            except TimeoutError:
                pass  # the remaining tasks are marked as pending below
            except (BoxloopError, BrokenProcessPool, OSError, sqlite3.Error) as error:
                log.error("Project %d: no pre-annotations for %d tasks. %s", project_directory.id, len(tasks), error)
            finally:
                self._request_slots.release()
        self.click_preparer.schedule(project_directory, [task_id for task_id, _ in tasks])
        remaining_ids = [task_id for task_id, _ in tasks[len(answers) :]]
        if remaining_ids and not context:
            with (
                suppress(BoxloopError, OSError, sqlite3.Error),
                open_database(project_directory.database_path) as database,
            ):
                database.queue.mark_pending(remaining_ids)
                project_directory.job_state.add_trigger(Trigger.RESUME)
        return answers + [[] for _ in remaining_ids]

    def run_on_task[Value](self, job: Callable[..., Value], project_directory: ProjectDirectory, task_id: int) -> Value:
        """Download a task's images here, then call `job(services, project_id, task, images)` in the child process."""
        return self._run_on_task(self._submit, job, project_directory, task_id)

    def _prepare_clicks(self, project_directory: ProjectDirectory, task_id: int) -> None:
        with suppress(ImageError):
            self._run_on_task(self._submit_click, _prepare_clicks, project_directory, task_id)

    def _run_on_task[Value](
        self, submit: Submit, job: Callable[..., Value], project_directory: ProjectDirectory, task_id: int
    ) -> Value:
        with open_database(project_directory.database_path) as database:
            if (task := database.tasks.find(task_id)) is None:
                raise ImageError(f"the project has no task {task_id}")
            deadline = time.monotonic() + DEADLINE_SECONDS
            return self._run_with_images(submit, job, project_directory.id, database, task, deadline)

    def _iterate_answers(
        self,
        project_directory: ProjectDirectory,
        config_hint: str,
        tasks: list[tuple[int, Json]],
        context: list[Json] | None,
    ) -> Iterator[PredictionResponse]:
        deadline = time.monotonic() + DEADLINE_SECONDS
        record = project_directory.read_record()
        if record is None:
            return
        label_config = record.label_config
        if config_hint != label_config:
            label_config = self._services.client.get_project(project_directory.id).label_config
        config = parse_config(label_config)
        version_number = project_directory.versions.get_current_number()
        threshold = project_directory.read_settings().apply_to(self._services.settings).threshold
        display_hash = compute_display_hash(config, threshold)
        version_name = self._services.data.get_prediction_version(project_directory, version_number, label_config)
        is_click = bool(context and find_clicks(context, config))
        if is_click:
            self.click_preparer.record_click(project_directory.id)
        submit = self._submit_click if is_click or (context and config.has_outline_tool) else self._submit
        if context:
            job: Callable[..., Any] = partial(_suggest, version_number=version_number, config=config, context=context)
        else:
            job = partial(_preannotate, version_number=version_number, config=config, threshold=threshold)
        with open_database(project_directory.database_path) as database:
            for task_id, data_hint in tasks:
                if time.monotonic() > deadline:
                    return
                input_hash = compute_preannotation_hash(version_number, display_hash, config.get_sources(data_hint))
                results = None if context else database.queue.get_preannotations(task_id, input_hash)
                if results is None and (
                    task := self._find_task(project_directory.id, database, config, task_id, data_hint)
                ):
                    with suppress(ImageError):
                        results = self._run_with_images(submit, job, project_directory.id, database, task, deadline)
                yield [] if results is None else _format_prediction(version_name, results)

    def _find_task(
        self, project_id: int, database: TaskDatabase, config: LabelConfig, task_id: int, data_hint: Json
    ) -> Task | None:
        task = database.tasks.find(task_id)
        if task and task.sources == config.get_sources(data_hint):
            return task
        pages = self._services.client.iterate_task_pages(project_id, "id,data", [("id", "equal", "Number", task_id)])
        return next((Task(task_id, config.get_sources(tasks[0]["data"])) for tasks, _ in pages), None)

    def _run_with_images[Value](
        self,
        submit: Submit,
        job: Callable[..., Value],
        project_id: int,
        database: TaskDatabase,
        task: Task,
        deadline: float,
    ) -> Value:
        with self._limit_download_wait(project_id) as on_wait:
            files = TaskImages(self._services.image_store, database, on_wait).get_files(task)
        future = submit(_call_with_images, job, project_id, task, files)
        try:
            return future.result(deadline - time.monotonic())
        finally:
            future.cancel()

    @contextmanager
    def _limit_download_wait(self, project_id: int) -> Iterator[Callable[[], None]]:
        """Yield a callback that raises TimeoutError once a request may wait no longer for its download."""
        deadline = time.monotonic() + DOWNLOAD_WAIT_SECONDS
        slots = self._download_slots[project_id]
        has_slot = False

        def on_wait() -> None:
            nonlocal has_slot
            has_slot = has_slot or slots.acquire(blocking=False)
            if not has_slot or time.monotonic() > deadline:
                raise TimeoutError("The image is still being downloaded. Try again.")

        try:
            yield on_wait
        finally:
            if has_slot:
                slots.release()


def _create_process(settings: Settings) -> Submit:
    return partial(WorkerProcess(settings, runs_cycles=False).submit, call_with_services)


def _format_prediction(version_name: str, results: list[Result]) -> Json:
    mean_score = sum(result.get("score") or 0 for result in results) / max(len(results), 1)
    return {"model_version": version_name, "score": round(mean_score, 3), "result": results}


def _preannotate(
    services: Services,
    project_id: int,
    task: Task,
    images: list[LazyImage],
    version_number: int,
    config: LabelConfig,
    threshold: float | None,
) -> list[Result] | None:
    if not version_number:
        return None
    model = services.models.load_version(services.data.get_project(project_id).versions, version_number)
    return Preannotator(model, config, threshold).create_regions(task.sources, images)


def _suggest(
    services: Services,
    project_id: int,
    task: Task,
    images: list[LazyImage],
    version_number: int,
    config: LabelConfig,
    context: list[Result],
) -> list[Result] | None:
    model = None
    if version_number and not find_clicks(context, config):  # a click does not wait for a new version to load
        model = services.models.load_version(services.data.get_project(project_id).versions, version_number)
    clicks = services.clicks
    get_features = partial(clicks.get_features, model=model)
    segmentation = Segmentation(
        clicks.select_outliner(model, config), partial(clicks.create_segmenter, project_id, config)
    )
    return suggest_regions(context, config, task.sources, images, get_features, segmentation)


def _prepare_clicks(services: Services, project_id: int, _task: Task, images: list[LazyImage]) -> None:
    services.clicks.prepare_in_background(project_id, images)


def _call_with_images[Value](
    services: Services, job: Callable[..., Value], project_id: int, task: Task, files: list[ImageFile]
) -> Value:
    return job(services, project_id, task, [file.to_image() for file in files])


def _warm_up(services: Services) -> None:
    """Load the weights before the first annotator waits for them. The cycle reports any error."""
    with suppress(BoxloopError):
        services.models.registry.warm_up()
