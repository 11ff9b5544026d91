"""The dashboard's JSON API. Each POST route responds with the project's overview after the change."""

import sqlite3
import threading
import time
from collections.abc import Iterator
from concurrent.futures.process import BrokenProcessPool
from contextlib import contextmanager

from flask import Blueprint, Response, send_file
from pydantic import Base64Bytes, BaseModel, Field
from werkzeug.exceptions import NotFound, TooManyRequests

from boxloop.label_studio.client import Json
from boxloop.pipeline.agreement import AgreementReader
from boxloop.pipeline.review_queue import dismiss_tasks, restore_tasks
from boxloop.server.bodies import read_body
from boxloop.server.dashboard.audit import request_audit
from boxloop.server.dashboard.boxes import compute_preview, iterate_labeled_boxes
from boxloop.server.dashboard.images import encode_thumbnail, read_task_image
from boxloop.server.dashboard.labeling_estimate import start_estimate
from boxloop.server.dashboard.overview import get_setting_options, read_overview
from boxloop.server.dashboard.projects import create_context, read_label_config
from boxloop.server.dashboard.similarity_queries import check_query_count, encode_uploads, replace_queries
from boxloop.server.predictor import Predictor
from boxloop.services.container import Services
from boxloop.services.queue_listing import list_ranked_tasks
from boxloop.services.status import read_status
from boxloop.storage.database import open_database
from boxloop.storage.dismissals import ReviewKind
from boxloop.storage.job_state import Trigger
from boxloop.storage.project_settings import Fraction, SimilarityQuery
from boxloop_model.errors import BoxloopError

MAX_SLOW_REQUESTS = 4
"""The limit on concurrent requests that decode images, run a model or read annotations from Label Studio.

It leaves threads for Label Studio's calls.
"""
DOWNLOAD_TIMEOUT_SECONDS = 10
"""After this time a thumbnail request releases its slot. The download continues, and the page retries."""
MAX_LIST_LENGTH = 10_000
"""This limit only bounds parsing. `check_query_count` enforces the lower one, with a clearer message."""
PROJECT_ROUTE = "/projects/<int(min=1,max=999999999999):project_id>"
TASK_ROUTE = f"{PROJECT_ROUTE}/tasks/<int(min=1,max=999999999999999):task_id>"


class SettingsBody(BaseModel, extra="forbid"):
    """Only the fields that are present are changed. None restores the server's setting."""

    strategy: str | None = None
    detector: str | None = None
    threshold: Fraction | None = None
    paused: bool = False


class RollbackBody(BaseModel):
    version: int | None = Field(ge=1, lt=2**63)
    """The version number to pin, or None to unpin."""


class SimilarityQueriesBody(BaseModel):
    queries: list[SimilarityQuery] = Field(validation_alias="references", max_length=MAX_LIST_LENGTH)
    files: list[Base64Bytes] = Field([], max_length=MAX_LIST_LENGTH)
    """Image files, each of which becomes one more query."""


class DismissalBody(BaseModel, extra="forbid"):
    task_id: int
    kind: ReviewKind
    is_dismissed: bool


class EmptyBody(BaseModel):
    """A POST route without parameters still requires JSON, which a page of another origin cannot send."""


def create_api_blueprint(services: Services, predictor: Predictor) -> Blueprint:
    """Return the API's routes. Their `endpoint` names are label values of a metric, so they must not change."""
    api = Blueprint("api", __name__)
    data = services.data
    request_slots = threading.Semaphore(MAX_SLOW_REQUESTS)

    @contextmanager
    def acquire_request_slot() -> Iterator[None]:
        if not request_slots.acquire(blocking=False):
            raise TooManyRequests(f"{MAX_SLOW_REQUESTS} slow requests are already in progress. Try again.")
        try:
            yield
        finally:
            request_slots.release()

    @api.errorhandler(sqlite3.Error)
    @api.errorhandler(BrokenProcessPool)
    def report_unavailable(error: Exception) -> tuple[Json, int]:
        return {"error": f"The request failed ({type(error).__name__}: {error}). Try again."}, 503

    @api.get("/projects", endpoint="projects")
    def list_projects() -> list[Json]:
        return [
            {"id": status.project_id, "title": status.title}
            for status in read_status(data, None).projects
            if status.title or status.connected or status.failing
        ]

    @api.get(PROJECT_ROUTE, endpoint="project")
    def get_overview(project_id: int) -> Json:
        return read_overview(data, data.get_project(project_id))

    @api.get(f"{PROJECT_ROUTE}/queue", endpoint="queue")
    def list_queue(project_id: int) -> list[Json]:
        return [task.model_dump() for task in list_ranked_tasks(data.settings, data.get_known_project(project_id))]

    @api.get(f"{PROJECT_ROUTE}/boxes", endpoint="labeled_boxes")
    def list_labeled_boxes(project_id: int) -> list[Json]:
        return list(iterate_labeled_boxes(data.get_known_project(project_id)))

    @api.get(f"{TASK_ROUTE}/images/<int:image_index>", endpoint="image")
    def get_thumbnail(project_id: int, task_id: int, image_index: int) -> Response:
        deadline = time.monotonic() + DOWNLOAD_TIMEOUT_SECONDS

        def check_deadline() -> None:
            if time.monotonic() > deadline:
                raise TooManyRequests(f"The image of task {task_id} is still being downloaded. Try again.")

        with acquire_request_slot():
            project_directory = data.get_known_project(project_id)
            image = read_task_image(services.image_store, project_directory, task_id, image_index, check_deadline)
            return Response(encode_thumbnail(image), content_type="image/jpeg")

    @api.get(f"{TASK_ROUTE}/preview", endpoint="preview")
    def get_preview(project_id: int, task_id: int) -> list[Json]:
        with acquire_request_slot():
            return predictor.run_on_task(compute_preview, data.get_known_project(project_id), task_id)

    @api.get(f"{PROJECT_ROUTE}/uploads/<string(length=32):content_hash>", endpoint="upload")
    def get_upload(project_id: int, content_hash: str) -> Response:
        project_directory = data.get_known_project(project_id)
        queries = project_directory.read_settings().similarity_queries
        if not any(query.upload == content_hash for query in queries):
            raise NotFound(f"Project {project_id} has no uploaded example with this content hash.")
        return send_file(project_directory.uploads_directory / content_hash, "image/jpeg")

    def create_agreement_reader(project_id: int) -> AgreementReader:
        return AgreementReader(services.client, project_id, read_label_config(data.get_known_project(project_id)))

    @api.get(f"{PROJECT_ROUTE}/agreement", endpoint="agreement")
    def get_project_agreement(project_id: int) -> Json:
        with acquire_request_slot():
            return create_agreement_reader(project_id).read_project().model_dump()

    @api.get(f"{TASK_ROUTE}/agreement", endpoint="task_agreement")
    def get_task_agreement(project_id: int, task_id: int) -> Json:
        with acquire_request_slot():
            agreements = create_agreement_reader(project_id).read_tasks([task_id])
        if not agreements:
            raise NotFound(f"Project {project_id} has no task {task_id}.")
        return agreements[0].model_dump()

    @api.post(f"{PROJECT_ROUTE}/settings", endpoint="change")
    def update_settings(project_id: int) -> Json:
        changes = read_body(SettingsBody).model_dump(exclude_unset=True)
        for name, options in get_setting_options(data.settings).items():
            value = changes.get(name)
            if value is not None and value not in options:
                raise BoxloopError(f"Choose a {name} among {', '.join(options)}, or use `boxloop set`.")
        data.get_known_project(project_id).update_settings(**changes)
        return get_overview(project_id)

    @api.post(f"{PROJECT_ROUTE}/train", endpoint="train")
    def trigger_training(project_id: int) -> Json:
        read_body(EmptyBody)
        data.get_known_project(project_id).job_state.add_trigger(Trigger.TRAINING)
        # The cycle may finish before the overview is read, and the page must still report its outcome.
        return get_overview(project_id) | {"is_training_requested": True}

    @api.post(f"{PROJECT_ROUTE}/audit", endpoint="audit")
    def trigger_audit(project_id: int) -> Json:
        read_body(EmptyBody)
        request_audit(data.get_known_project(project_id))
        return get_overview(project_id)

    @api.post(f"{PROJECT_ROUTE}/estimate", endpoint="estimate")
    def trigger_estimate(project_id: int) -> Json:
        read_body(EmptyBody)
        start_estimate(services, predictor, data.get_known_project(project_id))
        return get_overview(project_id)

    @api.post(f"{PROJECT_ROUTE}/dismissals", endpoint="dismissals")
    def update_dismissal(project_id: int) -> Json:
        body = read_body(DismissalBody)
        project_directory = data.get_known_project(project_id)
        update_tasks = dismiss_tasks if body.is_dismissed else restore_tasks
        with open_database(project_directory.database_path) as database:
            update_tasks(create_context(data.settings, project_directory, database), [body.task_id], body.kind)
        return get_overview(project_id)

    @api.post(f"{PROJECT_ROUTE}/rollback", endpoint="rollback")
    def set_pinned_version(project_id: int) -> Json:
        version_number = read_body(RollbackBody).version
        project_directory = data.get_known_project(project_id)
        if version_number is None:
            project_directory.unpin_version()
        else:
            project_directory.pin_version(version_number)
        return get_overview(project_id)

    @api.post(f"{PROJECT_ROUTE}/examples", endpoint="examples")
    def set_similarity_queries(project_id: int) -> Json:
        body = read_body(SimilarityQueriesBody)
        project_directory = data.get_known_project(project_id)
        check_query_count(len(body.files))  # before any file is decoded
        with acquire_request_slot():
            uploads = encode_uploads(body.files)
        replace_queries(project_directory, body.queries, uploads)
        return get_overview(project_id)

    return api
