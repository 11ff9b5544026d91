"""One selection round: replaces the weakest tasks of the candidate pool by the most promising scanned ones."""

from collections.abc import Callable, Iterator, Sequence

import numpy as np

from boxloop.label_studio.results.regions import read_boxes
from boxloop.pipeline.context import ProjectContext
from boxloop.pipeline.preemption import PreemptedError
from boxloop.pipeline.scan.plan import MIN_NEW_LABELED_COUNT, Round
from boxloop.services.queue_listing import SIMILARITY_MEASURE
from boxloop.storage.database.checkpoints import SELECTION_STATE
from boxloop.storage.scan_embeddings import EmbeddingStore
from boxloop_model.analysis.pool_scan.selection import (
    MAX_REFERENCE_COUNT,
    EmbeddingBlock,
    SelectionInputs,
    compute_priorities,
    compute_round_sizes,
    select_candidates,
)
from boxloop_model.data.boxes import Array
from boxloop_model.evaluation.splits import Salt, compute_shuffle_key

BLOCK_SIZE = 4096  # tasks
HEAD_FRACTION = 0.05  # of the candidate pool: the first tasks of the queue, which count as the strategy's choice


def run_round(
    context: ProjectContext,
    store: EmbeddingStore,
    planned_round: Round,
    search_examples: Sequence[Array],
    should_yield: Callable[[], bool],
) -> None:
    """Store the new candidate pool. If `should_yield` interrupts it, raise PreemptedError and change nothing."""
    database = context.database
    limit = context.settings.shortlist
    sizes = compute_round_sizes(limit)
    candidate_ids = list(database.acquisition.get_shortlist(limit))
    priorities = _compute_priorities(context, candidate_ids)
    labeled_count = database.tasks.count_by_state()["labeled"]
    excluded_ids = {*candidate_ids}
    if planned_round.is_search_only:
        excluded_ids.update(database.acquisition.get_similarities())
    else:  # a replaced task gets another chance once the labeled tasks have doubled
        excluded_ids.update(database.acquisition.list_replaced_ids((labeled_count - MIN_NEW_LABELED_COUNT) // 2))

    def iterate_blocks() -> Iterator[EmbeddingBlock]:
        last_id = 0
        while task_ids := database.scan.list_scanned_ids(last_id, BLOCK_SIZE):
            if should_yield():
                raise PreemptedError
            last_id = task_ids[-1]
            yield store.read(task_id for task_id in task_ids if task_id not in excluded_ids)

    inputs = _read_inputs(context, store, {} if planned_round.is_search_only else priorities, search_examples)
    new_ids = select_candidates(inputs, iterate_blocks(), sizes.new_count) if len(inputs.background) else []
    if new_ids:
        random_ids = database.acquisition.get_candidates(sizes.random_count)
        other_ids = [task_id for task_id in candidate_ids if task_id not in random_ids]
        other_ids.sort(key=lambda task_id: -priorities.get(task_id, -1))
        kept_ids = other_ids[: limit - sizes.random_count - len(new_ids)]
        database.acquisition.replace_selection(kept_ids + new_ids, limit, labeled_count)
    database.checkpoints.update(SELECTION_STATE, planned_round.state)


def _compute_priorities(context: ProjectContext, candidate_ids: Sequence[int]) -> dict[int, float]:
    """Return the priority of each candidate that the strategy has scored. A search result shows no such score."""
    rankings = context.database.rankings.get_all()
    scores_by_id = {
        task_id: ranking.explanation.score
        for task_id in candidate_ids
        if (ranking := rankings.get(task_id))
        and ranking.version_number is not None
        and ranking.explanation.measure != SIMILARITY_MEASURE
    }
    queue = context.database.queue.list_head(context.settings.queue_length)
    head_ids = [task.id for task in queue if task.id in scores_by_id and not task.is_random_sample]
    return compute_priorities(scores_by_id, head_ids[: max(1, round(HEAD_FRACTION * len(candidate_ids)))])


def _read_inputs(
    context: ProjectContext, store: EmbeddingStore, priorities: dict[int, float], search_examples: Sequence[Array]
) -> SelectionInputs:
    database = context.database
    background = store.read(database.acquisition.get_candidates(MAX_REFERENCE_COUNT))
    assessed = store.read(_sample_ids(list(priorities)))
    labeled = store.read(_sample_ids(database.tasks.list_labeled_ids()) if priorities else [])
    labeled_classes = np.zeros((len(labeled.ids), len(context.config.labels)), bool)
    for has_class, task_id in zip(labeled_classes, labeled.ids.tolist(), strict=True):
        if task := database.tasks.find(task_id):
            for source, (_, size) in zip(task.sources, task.image_descriptions or (), strict=False):
                has_class[read_boxes(task.results or [], context.config, source, size).boxes.classes] = True
    return SelectionInputs(
        background=background.embeddings,
        assessed=assessed.embeddings,
        priorities=np.array([priorities[task_id] for task_id in assessed.ids.tolist()]),
        labeled=labeled.embeddings,
        labeled_classes=labeled_classes,
        search_examples=search_examples,
    )


def _sample_ids(task_ids: list[int]) -> list[int]:
    return sorted(task_ids, key=lambda task_id: compute_shuffle_key(task_id, Salt.TIES))[:MAX_REFERENCE_COUNT]
