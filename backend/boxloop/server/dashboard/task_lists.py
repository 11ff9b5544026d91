"""The head of the queue and the results of the similarity search, with the reason for each task's position."""

from collections.abc import Mapping, Sequence
from itertools import islice

from boxloop.label_studio.client import Json
from boxloop.server.dashboard.projects import create_task_link
from boxloop.services.queue_listing import (
    DISPLAYED_SIMILARITY_MEASURE,
    EARLIER_RANKING_REASON,
    RANDOM_SAMPLE_REASON,
    SEARCH_REASON_TEXT,
    SIMILARITY_MEASURE,
)
from boxloop.services.status import NextTask
from boxloop.settings import Settings
from boxloop.storage.database import TaskDatabase
from boxloop.storage.database.checkpoints import QUERY_HASH
from boxloop.storage.input_hashes import compute_query_hashes
from boxloop.storage.project_settings import SimilarityQuery
from boxloop_model.strategies.interface import Reason

MAX_LISTED_TASKS = 12


def read_task_lists(
    settings: Settings,
    project_id: int,
    database: TaskDatabase,
    queue: Sequence[NextTask],
    queries: list[SimilarityQuery],
) -> Json:
    """Return the overview's entries `next` and `search_results`."""
    similarities = _read_similarities(database, queries)

    def create_entry(task_id: int, reason: Reason) -> Json:
        link = create_task_link(settings, project_id, task_id)
        return link | {"text": reason.text, "measure": reason.measure, "value": reason.value}

    next_tasks = []
    for task in queue[:MAX_LISTED_TASKS]:
        reason = _get_queue_reason(task, database.rankings.find_reason(task.task_id), similarities)
        next_tasks.append(create_entry(task.task_id, reason) | {"control": task.control})
    search_results = [
        create_entry(task_id, _create_search_reason(similarity))
        for task_id, similarity in islice(similarities.items(), MAX_LISTED_TASKS)
    ]
    return {"next": next_tasks, "search_results": search_results}


def _read_similarities(database: TaskDatabase, queries: list[SimilarityQuery]) -> Mapping[int, float]:
    """Return the similarities by task id, highest first. Those that were computed for other `queries` are ignored."""
    if queries and database.checkpoints.get(QUERY_HASH) in compute_query_hashes(queries):
        return database.acquisition.get_similarities()
    return {}


def _get_queue_reason(task: NextTask, stored_reason: Reason | None, similarities: Mapping[int, float]) -> Reason:
    if task.control:
        return RANDOM_SAMPLE_REASON
    if stored_reason is None:
        return EARLIER_RANKING_REASON
    if stored_reason.measure != SIMILARITY_MEASURE:
        return stored_reason
    if stored_reason.value != similarities.get(task.task_id):
        return Reason("From an earlier search")
    return _create_search_reason(similarities[task.task_id])


def _create_search_reason(similarity: float) -> Reason:
    return Reason(SEARCH_REASON_TEXT, DISPLAYED_SIMILARITY_MEASURE, similarity)
