"""The routes of Label Studio's ML backend protocol. Only /predict waits for a model or a download."""

import logging
import sqlite3
from collections.abc import Iterator
from contextlib import contextmanager

from flask import Flask, request
from werkzeug.exceptions import Forbidden

from boxloop.label_studio.client import Json
from boxloop.label_studio.label_config import parse_config
from boxloop.server.auth import Authenticator
from boxloop.server.calls import ProjectCall, read_predict_call, read_setup_call, read_webhook_event
from boxloop.server.first_version import FirstVersionWaiter
from boxloop.server.predictor import PredictionResponse, Predictor
from boxloop.server.registration import BackendRegistrar
from boxloop.services.connection import get_anonymous_version
from boxloop.services.interactive import NO_SUGGESTIONS
from boxloop.storage.data_directory import DataDirectory
from boxloop.storage.job_state import Trigger
from boxloop.storage.project_directory import ProjectDirectory
from boxloop_model.errors import BoxloopError

log = logging.getLogger(__name__)


def add_ml_backend(app: Flask, data: DataDirectory, authenticator: Authenticator, predictor: Predictor) -> None:
    """Add the routes to `app`. Their `endpoint` names are label values of a metric, so they must not change."""
    registrar = BackendRegistrar(data, authenticator)
    first_version_waiter = FirstVersionWaiter()

    @app.get("/health", endpoint="health")
    def get_health() -> Json:
        return {"status": "UP"}

    @app.post("/setup", endpoint="setup")
    def set_up_project() -> Json:
        """Return the current `model_version`. The first authenticated call for a project triggers its first cycle."""
        call = read_setup_call()
        parse_config(call.label_config)  # raises for an unsupported label config
        project_directory = data.get_project(call.project_id)
        if not authenticator.has_valid_login(request):
            return _handle_anonymous_setup(registrar, project_directory)
        version_number = _get_version_number(project_directory, call)
        if version_number is None:
            project_directory.job_state.add_trigger(Trigger.EVENT)
        else:
            predictor.click_preparer.schedule(project_directory, [])
        version_name = data.get_prediction_version(project_directory, version_number or 0, call.label_config)
        return {"model_version": version_name}

    @app.post("/predict", endpoint="predict")
    def predict_tasks() -> Json:
        """Return a prediction for each task, or an empty list, for which Label Studio stores nothing."""
        call = read_predict_call()
        project_directory = data.get_project(call.project.project_id)
        version_number = _get_version_number(project_directory, call.project)
        is_interactive = call.context_regions is not None
        if is_interactive:  # suggestions need regions to compare with, but no model version
            can_predict = version_number is not None and bool(call.context_regions)
        elif version_number == 0:
            can_predict = bool(first_version_waiter.wait_for_version(project_directory))
        else:
            can_predict = version_number is not None
        predictions: list[PredictionResponse] = [[] for _ in call.tasks]
        if can_predict:
            label_config = call.project.label_config
            predictions = predictor.predict(project_directory, label_config, [*call.tasks], call.context_regions)
        elif version_number is not None:
            predictor.click_preparer.schedule(project_directory, [task.task_id for task in call.tasks])
        if is_interactive:  # the editor's interactive mode accepts only an object
            predictions = [prediction or NO_SUGGESTIONS for prediction in predictions]
        return {"results": predictions}

    @app.post("/webhook", endpoint="webhook")
    def receive_event() -> Json:
        """Trigger a cycle of the event's project, or of every project if the event names none."""
        event = read_webhook_event()
        trigger = Trigger.TRAINING if event.action == "START_TRAINING" else Trigger.EVENT
        for project_id in data.list_project_ids():
            if event.project_id == project_id:
                data.get_project(project_id).job_state.add_trigger(trigger)
                predictor.click_preparer.schedule(data.get_project(project_id), [])
            elif event.project_id is None:
                with _isolate_errors(project_id):
                    data.get_project(project_id).job_state.add_trigger(trigger)
        return {"status": "accepted"}

    @app.get("/versions", endpoint="versions")
    def list_versions() -> Json:
        """Return the version names of all projects, highest number first. The request names no project."""
        names: dict[int, str] = {}
        for project_id in data.list_project_ids():
            with _isolate_errors(project_id):
                versions = data.get_project(project_id).versions
                names |= {number: versions.format_name(number) for number in versions.list_numbers()}
        return {"versions": [names[number] for number in sorted(names, reverse=True)]}


def _handle_anonymous_setup(registrar: BackendRegistrar, project_directory: ProjectDirectory) -> Json:
    """Respond to a /setup call without a valid login. The response reveals nothing about the project."""
    if request.authorization and registrar.receive_challenge(request.authorization.password):
        raise Forbidden("The challenge was received. It is not a login.")
    registrar.schedule_check(project_directory.id)
    return {"model_version": get_anonymous_version(project_directory)}


def _get_version_number(project_directory: ProjectDirectory, call: ProjectCall) -> int | None:
    """Return the version in use, 0 without a model, or None for a project that no cycle has connected yet."""
    record = project_directory.read_record()
    if record and record.connected and call.matches_creation_time(record.created):
        return project_directory.versions.get_current_number()
    return None


@contextmanager
def _isolate_errors(project_id: int) -> Iterator[None]:
    """Keep one project's storage error from failing a request that covers all projects."""
    try:
        yield
    except (BoxloopError, OSError, sqlite3.Error) as error:
        log.warning("Project %d is omitted from %s: %s", project_id, request.path, error)
