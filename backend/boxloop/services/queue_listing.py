"""The list of ranked tasks, for `boxloop queue` and the dashboard. It is read from the data directory alone."""

import os
from collections.abc import Sequence
from statistics import fmean

from pydantic import BaseModel

from boxloop.label_studio.client import Json
from boxloop.label_studio.results.regions import Result
from boxloop.settings import Settings
from boxloop.storage.database import TaskDatabase, open_database
from boxloop.storage.database.queue import QueuedTask
from boxloop.storage.database.rankings import StoredRanking
from boxloop.storage.project_directory import ProjectDirectory
from boxloop_model.strategies.interface import Reason
from boxloop_model.strategies.ranking import Explanation

SIMILARITY_MEASURE = "likeness"  # as stored; it is displayed as DISPLAYED_SIMILARITY_MEASURE
DISPLAYED_SIMILARITY_MEASURE = "similarity"
SEARCH_REASON_TEXT = "Resembles your examples"
RANDOM_SAMPLE_REASON = Reason("Drawn at random, for evaluating models")
EARLIER_RANKING_REASON = Reason("From an earlier ranking")
UNKNOWN_RANKING = StoredRanking(Explanation(EARLIER_RANKING_REASON), version_number=None, confidence=None)


class ListedTask(BaseModel):
    """The field names are the keys of `boxloop queue --json` and the columns of `--csv`."""

    position: int | None
    """From 1, in the order in which Label Studio serves the tasks. None for a ranked task outside the queue."""
    task_id: int
    score: float | None
    measure: str | None
    """The name of `score`."""
    confidence: float | None
    """The mean confidence of the boxes that the task would open with. None if there are none, or they are unknown."""
    reason: str
    random_sample: bool
    version: int | None
    """The model version on which `score` is based. 0 is the untrained model."""
    url: str


def compute_mean_confidence(regions: Sequence[Result]) -> float | None:
    scores = [region["score"] for region in regions if "score" in region]
    return fmean(scores) if scores else None


def list_ranked_tasks(settings: Settings, directory: ProjectDirectory) -> list[ListedTask]:
    """Return the queue, and then the other ranked tasks by descending score."""
    path = directory.database_path
    with open_database(path, in_memory=not os.access(path, os.W_OK)) as database:
        queue = database.queue.list_head(database.queue.count_queued())
        rankings = database.rankings.get_all()
        tasks: list[Json] = [
            _create_entry(task.id, _get_queued_ranking(database, task, rankings.pop(task.id, UNKNOWN_RANKING)))
            | {"position": position, "random_sample": task.is_random_sample}
            for position, task in enumerate(queue, 1)
        ]
    tasks += [_create_entry(task_id, ranking) for task_id, ranking in rankings.items()]
    return [ListedTask(**task, url=settings.get_task_url(directory.id, task["task_id"])) for task in tasks]


def _get_queued_ranking(database: TaskDatabase, task: QueuedTask, ranking: StoredRanking) -> StoredRanking:
    """A queued task's confidence is that of its stored pre-annotations, so that it equals Label Studio's."""
    if task.is_random_sample:
        ranking = ranking._replace(explanation=ranking.explanation._replace(reason=RANDOM_SAMPLE_REASON))
    regions = database.rankings.find_preannotations(task.id)
    if regions is None or (task.version_number or 0) < (ranking.version_number or 0):
        return ranking
    return ranking._replace(confidence=compute_mean_confidence(regions))


def _create_entry(task_id: int, ranking: StoredRanking) -> Json:
    reason, measure, score = ranking.explanation
    return {
        "position": None,
        "task_id": task_id,
        "score": score,
        "measure": DISPLAYED_SIMILARITY_MEASURE if measure == SIMILARITY_MEASURE else measure,
        "confidence": ranking.confidence,
        "reason": reason.text,
        "random_sample": False,
        "version": ranking.version_number,
    }
