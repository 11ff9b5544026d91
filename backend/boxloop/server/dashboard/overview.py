"""The overview: the JSON document that a project's pages poll. It is read from the data directory without a model."""

import sqlite3
from collections.abc import Iterator, Sequence
from contextlib import contextmanager

from boxloop.label_studio.client import Json
from boxloop.label_studio.label_config import parse_config
from boxloop.pipeline.context import ProjectContext
from boxloop.pipeline.review_queue import read_review_queue
from boxloop.server.dashboard.audit import describe_unmet_requirement
from boxloop.server.dashboard.labeling_estimate import read_estimate
from boxloop.server.dashboard.order_comparison import read_order_comparison
from boxloop.server.dashboard.problems import Problem, iterate_problems
from boxloop.server.dashboard.projects import create_task_link
from boxloop.server.dashboard.summaries import estimate_gain, summarize_corrections
from boxloop.server.dashboard.task_lists import read_task_lists
from boxloop.services.status import ProjectStatus, read_status
from boxloop.settings import Settings
from boxloop.storage.data_directory import DataDirectory
from boxloop.storage.database import open_database
from boxloop.storage.job_state import Trigger
from boxloop.storage.project_directory import ProjectDirectory
from boxloop.storage.project_settings import MAX_SIMILARITY_QUERIES
from boxloop_model import strategies
from boxloop_model.detectors import settings as detector_settings
from boxloop_model.errors import BoxloopError


def get_setting_options(settings: Settings) -> dict[str, list[str]]:
    """Return the values that the page may select: the built-in names and the server's own setting.

    Any other name loads code or downloads weights, so only `boxloop set` accepts it.
    """
    return {
        "strategy": list(dict.fromkeys([*strategies.BUILT_IN_STRATEGIES, settings.strategy])),
        "detector": list(dict.fromkeys([*detector_settings.BUILT_IN_DETECTORS, settings.detector])),
    }


def read_overview(data: DataDirectory, project_directory: ProjectDirectory) -> Json:
    """Return the overview. A part that cannot be read keeps its empty value, and adds an entry to `problems`."""
    settings = data.settings
    # This is read before the status, so that the status message is the outcome of a request that has finished.
    is_training_requested = _is_training_requested(project_directory)
    server_status = read_status(data, project_directory.id)
    (status,) = server_status.projects
    overview = _create_initial_overview(settings, status, is_training_requested)

    read_errors: list[str] = []
    config = None
    webhook_error = None
    with _collect_error(read_errors):
        if record := project_directory.read_record():
            webhook_error = record.webhook_error
            config = parse_config(record.label_config)
            overview["labels"] = [label.name for label in config.labels]
    with _collect_error(read_errors):
        overview |= _read_versions(project_directory)
    with _collect_error(read_errors):
        project_settings = project_directory.read_settings()
        queries = project_settings.similarity_queries
        overview["has_project_threshold"] = project_settings.threshold is not None
        overview["references"] = [query.model_dump() for query in queries]
        database_path = project_directory.database_path
        with open_database(database_path, in_memory=not database_path.exists()) as database:
            overview["effort"] = summarize_corrections(database.tasks.list_corrections())
            overview |= read_task_lists(settings, project_directory.id, database, status.next_tasks, queries)
            overview["order_comparison"] = read_order_comparison(project_directory, database)
            if config:
                overview["audit_requirement"] = describe_unmet_requirement(database, config)
                context = ProjectContext(project_directory, database, config, project_settings.apply_to(settings))
                overview["estimate"] = read_estimate(context)
                overview["review"] = read_review_queue(context).model_dump(mode="json")

    status_problems = list(iterate_problems(status, server_status.server_problem, webhook_error))
    problems = _prepend_read_errors(read_errors, status_problems)
    overview["problems"] = [_serialize_problem(settings, project_directory.id, problem) for problem in problems]
    return overview


def _create_initial_overview(settings: Settings, status: ProjectStatus, is_training_requested: bool) -> Json:
    """Return an overview in which the parts that `read_overview` reads from files have their empty values."""
    return {
        "status": status.model_dump(mode="json", exclude={"image_errors", "next_tasks"}),
        "is_training_requested": is_training_requested,
        "url": settings.get_task_url(status.project_id),
        "min_labels": settings.min_labeled_task_count,
        "max_references": MAX_SIMILARITY_QUERIES,
        "options": get_setting_options(settings),
        "labels": [],
        "current": 0,  # the number of the version in use
        "versions": [],
        "advice": None,  # the expected gain in AP
        "effort": summarize_corrections([]),
        "has_project_threshold": False,
        "references": [],  # the similarity queries
        "next": [],  # the head of the queue
        "search_results": [],
        "order_comparison": None,
        "estimate": None,
        "review": None,
        "audit_requirement": None,
    }


def _is_training_requested(project_directory: ProjectDirectory) -> bool:
    """Return True from a click on Train now until its cycle has published.

    A cycle sets `forced_step` before it removes the trigger, so reading them in this order misses no request.
    """
    job_state = project_directory.job_state
    return Trigger.TRAINING in job_state.get_triggers() or job_state.read_state().forced_step is not None


def _read_versions(project_directory: ProjectDirectory) -> Json:
    versions = project_directory.versions
    history = versions.read_history()
    stored_numbers = set(versions.list_numbers())
    return {
        "current": versions.get_current_number(),
        "versions": [entry.model_dump(mode="json") | {"kept": entry.number in stored_numbers} for entry in history],
        "advice": estimate_gain(history),
    }


@contextmanager
def _collect_error(messages: list[str]) -> Iterator[None]:
    """Suppress a storage error in the block, and append its message to `messages`."""
    try:
        yield
    except (BoxloopError, OSError, sqlite3.Error) as error:
        messages.append(str(error))


def _prepend_read_errors(read_errors: Sequence[str], problems: list[Problem]) -> list[Problem]:
    """Return `problems`, preceded by those of `read_errors` that none of them mentions."""
    unreported = [message for message in read_errors if not any(message in problem.text for problem in problems)]
    return [Problem("error", message) for message in unreported] + problems


def _serialize_problem(settings: Settings, project_id: int, problem: Problem) -> Json:
    task_links = [create_task_link(settings, project_id, task_id) for task_id in problem.task_ids]
    return {"severity": problem.severity, "text": problem.text, "tasks": task_links}
