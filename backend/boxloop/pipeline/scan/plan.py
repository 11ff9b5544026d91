"""Decides whether the scan has work. It loads no network and no image."""

from contextlib import suppress
from typing import NamedTuple

from boxloop.pipeline.context import ProjectContext
from boxloop.services.scan_progress import ScanProgress, read_scan_progress
from boxloop.storage.database.checkpoints import QUERY_HASH, SCAN_ID, SELECTION_STATE, SelectionState
from boxloop.storage.job_state import Trigger
from boxloop.storage.scan_embeddings import open_embeddings
from boxloop.storage.scan_state import get_scan_state
from boxloop_model.errors import BoxloopError
from boxloop_model.strategies import create_strategy
from boxloop_model.utils.hashing import compute_hash

INITIAL_ROUND_COUNT = 3  # each round learns from the scores of the tasks that the previous one selected
POOL_GROWTH_FACTOR = 1.5  # of the scanned tasks, for a new series of rounds
MIN_NEW_LABELED_COUNT = 10  # for a further round
MIN_NEW_LABELED_FRACTION = 0.1
FAILURE_RETRY_SECONDS = 600


class Round(NamedTuple):
    state: SelectionState
    """To be stored once the round is done."""
    is_search_only: bool
    """True if it selects only for the similarity search, and so needs no scores from the strategy."""


def request_scan_if_due(context: ProjectContext) -> None:
    """Add the scan's trigger if there are tasks to scan or candidates to select. Only cycles call it."""
    progress = find_progress(context)
    if progress is None:
        return
    scan_state = get_scan_state(context.directory)
    if scan_state.has_failed_within(FAILURE_RETRY_SECONDS):
        return
    with open_embeddings(context.directory, context.settings.compact_backbone) as store:
        context.database.checkpoints.update(SCAN_ID, store.find_scan_id() or store.reset())
    if context.database.scan.has_due_tasks() or plan_round(context, progress):
        scan_state.add_trigger(Trigger.RESUME)


def discard_unused_selection(context: ProjectContext) -> None:
    """Make the candidate pool a random sample again if the settings no longer allow a selection."""
    checkpoints = context.database.checkpoints
    with suppress(BoxloopError):  # a missing strategy must not stop the training; the ranking reports it
        if checkpoints.get(SELECTION_STATE) and not (context.settings.scan and _has_selection_criteria(context)):
            context.database.acquisition.clear_selection()
            checkpoints.clear(SELECTION_STATE)


def find_progress(context: ProjectContext) -> ScanProgress | None:
    """Return None if the project is not to be scanned now."""
    progress = read_scan_progress(context.settings, context.database)
    if progress is None or context.directory.read_settings().paused or not _has_selection_criteria(context):
        return None
    return progress


def plan_round(context: ProjectContext, progress: ScanProgress) -> Round | None:
    """Return the selection round that is due, if any. Each costs the strategy a quarter of the candidate pool."""
    settings = context.settings
    database = context.database
    is_complete = not database.scan.has_due_tasks()
    if progress.scanned <= (0 if is_complete else 2 * settings.shortlist):
        return None
    previous = database.checkpoints.get(SELECTION_STATE) or SelectionState("", None, 0, 0, 0)
    query_hash = database.checkpoints.get(QUERY_HASH) if context.directory.read_settings().similarity_queries else None
    has_grown = progress.scanned >= POOL_GROWTH_FACTOR * previous.scanned_count
    has_new_tasks = has_grown or (is_complete and progress.scanned > previous.scanned_count)
    if not has_usable_scores(context):
        if query_hash and (query_hash != previous.query_hash or has_new_tasks):
            return Round(previous._replace(query_hash=query_hash, scanned_count=progress.scanned), is_search_only=True)
        return None
    if query_hash and query_hash != previous.query_hash:
        return Round(previous._replace(query_hash=query_hash), is_search_only=True)

    settings_hash = compute_hash(settings.strategy, settings.shortlist, database.checkpoints.get(SCAN_ID))
    labeled_count = database.tasks.count_by_state()["labeled"]
    min_new_count = max(MIN_NEW_LABELED_COUNT, MIN_NEW_LABELED_FRACTION * previous.labeled_count)
    starts_series = has_grown or settings_hash != previous.settings_hash
    has_new_inputs = starts_series or has_new_tasks or abs(labeled_count - previous.labeled_count) >= min_new_count
    round_count = INITIAL_ROUND_COUNT if starts_series else previous.remaining_round_count
    if not (has_new_inputs or (is_complete and round_count)):
        return None
    remaining_count = max(0, round_count - 1) if is_complete else round_count  # the series waits for the whole pool
    state = SelectionState(settings_hash, query_hash, progress.scanned, labeled_count, remaining_count)
    return Round(state, is_search_only=False)


def has_usable_scores(context: ProjectContext) -> bool:
    """Return True if the strategy allows a selection, and has ranked every task in the candidate pool."""
    if create_strategy(context.settings.strategy).needs_representative_pool:
        return False
    versions_by_id = context.database.acquisition.get_shortlist(context.settings.shortlist)
    return None not in versions_by_id.values() and versions_by_id.keys() <= context.database.rankings.get_all().keys()


def _has_selection_criteria(context: ProjectContext) -> bool:
    has_queries = bool(context.directory.read_settings().similarity_queries)
    return has_queries or not create_strategy(context.settings.strategy).needs_representative_pool
