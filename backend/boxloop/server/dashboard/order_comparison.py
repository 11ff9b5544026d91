"""The overview's comparison of the ordered tasks with the random samples."""

from functools import lru_cache
from pathlib import Path

import numpy as np

from boxloop.label_studio.client import Json
from boxloop.storage.database import TaskDatabase
from boxloop.storage.database.checkpoints import REVISION
from boxloop.storage.project_directory import ProjectDirectory
from boxloop.storage.served_tasks import list_served_tasks
from boxloop_model.analysis.informativeness import compare_with_random, count_task_actions

MAX_CACHED_COMPARISONS = 16


def read_order_comparison(project_directory: ProjectDirectory, database: TaskDatabase) -> Json | None:
    """Return None if there is nothing to compare. Tasks from before the first model show none of a model's errors."""
    history = project_directory.versions.read_history()
    first_version = next((entry for entry in history if not entry.rejection_reason), None)
    if first_version is None:
        return None
    since = first_version.created_at.timestamp()
    return _compare_tasks(project_directory.database_path, since, database.checkpoints.get(REVISION))


@lru_cache(MAX_CACHED_COMPARISONS)
def _compare_tasks(database_path: Path, since: float, _revision: int | None) -> Json | None:
    """The page polls every 2 s, so the result is kept until the database's revision changes."""
    tasks = list_served_tasks(database_path, since)
    corrections = [task.corrections for task in tasks]
    comparison = compare_with_random(
        is_random=np.array([task.is_random_sample for task in tasks], bool),
        error_counts=np.array([each.shown - each.accepted + each.drawn for each in corrections]),
        action_counts=np.array([count_task_actions(each.action_count, each.shown) for each in corrections]),
    )
    if comparison is None:
        return None
    return comparison._asdict() | {"ordered": comparison.ordered._asdict(), "random": comparison.random._asdict()}
