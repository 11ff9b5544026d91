"""Decides whether a cycle trains, and on which tasks. It trains nothing and writes nothing."""

from collections.abc import Callable, Sequence
from dataclasses import dataclass, replace
from pathlib import Path

from boxloop.pipeline.context import ProjectContext
from boxloop.pipeline.dataset import ProjectDataset, split_dataset
from boxloop.pipeline.image_outages import ImageOutageError
from boxloop.storage.initial_model import InitialModelStore
from boxloop.storage.input_hashes import compute_training_hashes
from boxloop.storage.version_records import Version
from boxloop_model.detectors.settings import AUTO, OPEN_VOCABULARY, QUICK
from boxloop_model.evaluation.splits import Salt, compute_shuffle_key

MAX_PRELIMINARY_TASKS = 20  # that are new to a preliminary model, because their images may have to be encoded
MAX_LOST_FRACTION = 0.1  # of the labeled tasks


@dataclass(frozen=True)
class TrainingRun:
    input_hash: str
    train_set: ProjectDataset
    validation_set: ProjectDataset
    lost_task_ids: Sequence[int] = ()
    is_preliminary: bool = False
    """True for a short training, whose model serves until the full training has finished."""
    is_deferrable: bool = False
    """True for a full training that can wait for idle time, because preliminary models follow the annotations."""
    initial_model_directory: Path | None = None
    test_task_ids: frozenset[int] = frozenset()
    """The tasks that show an image of the pinned test set. Training continues from no model that has seen one."""
    has_test_set: bool = False
    """True if `validation_set` is the pinned test set."""


@dataclass(frozen=True)
class TrainingPlan:
    status_message: str
    """What to report if every run succeeds."""
    runs: Sequence[TrainingRun] = ()
    withdraws_model: bool = False
    """True if the annotations that the model in use was trained on no longer exist."""
    is_blocked: bool = False
    """True if no model may replace the one in use: it is pinned, or too many labeled tasks are excluded."""


def plan_training(
    context: ProjectContext,
    dataset: ProjectDataset,
    is_model_loadable: bool,
    has_pretrained_class: Callable[[], bool],
    is_forced: bool,
) -> TrainingPlan:
    """Compare the dataset with the current version's.

    `has_pretrained_class` tells whether the detector finds one of the labels without training. `is_forced` is for
    Start Training, which needs no minimum of labeled tasks and accepts the loss of permanently unreadable images.
    """
    if pinned_number := context.versions.get_pinned_number():
        release_command = f"boxloop rollback {context.directory.id} --release"
        return TrainingPlan(
            f"Version {pinned_number} is pinned, and nothing trains until `{release_command}`.", is_blocked=True
        )

    lost_ids = _find_lost_tasks(context, dataset, is_forced)
    if len(lost_ids) > MAX_LOST_FRACTION * (len(dataset.task_ids) + len(dataset.unreadable_task_ids)):
        return _plan_for_lost_tasks(context, dataset, lost_ids)

    current = context.versions.get_current() if is_model_loadable else None
    has_trained_model = current is not None and current.box_count > 0
    min_task_count = context.settings.min_labeled_task_count
    test_task_ids = frozenset(dataset.list_test_task_ids())
    trainable = dataset.exclude(test_task_ids)
    has_minimum = is_forced or has_trained_model or len(trainable.task_ids) >= min_task_count
    initial_directory = (
        InitialModelStore(context.directory).find_directory() if context.settings.is_incremental else None
    )
    message = _describe_up_to_date(dataset)
    if not (has_minimum and trainable.box_count):
        message = (
            f"Training starts at {min_task_count} labeled tasks with a box among them; "
            f"there are {len(trainable.task_ids)}{' outside the test set' if test_task_ids else ''}."
            f"{_describe_exclusions(dataset)}"
        )
        if current and has_trained_model and (dataset.unreadable_task_ids or dataset.conflict_task_ids):
            return TrainingPlan(f"Version {current.number} stays in use. {message}", is_blocked=True)
        if not (initial_directory or has_pretrained_class()):
            return TrainingPlan(message, withdraws_model=bool(context.versions.get_current_number()))
        if not has_minimum:
            dataset = ProjectDataset()  # from the minimum on, tasks without boxes can overrule a pretrained class

    fingerprints = [example.fingerprint for example in dataset.examples]
    if dataset.test_set:
        fingerprints += [f"test {example.fingerprint}" for example in dataset.test_set.examples]
    if initial_directory:
        fingerprints.append(f"initial {initial_directory.name}")
    input_hashes = compute_training_hashes(context.settings, context.config.labels, fingerprints)
    if current and current.input_hash in input_hashes and not current.is_preliminary:
        return TrainingPlan(message)
    if current and _has_lost_to_current(context, current, input_hashes):
        return TrainingPlan(
            f"Version {current.number} stays in use; the model of the latest labels did not replace it."
        )

    split = split_dataset(dataset, context.versions)
    full_run = TrainingRun(
        input_hashes[0],
        split.train_set,
        split.validation_set,
        lost_ids,
        initial_model_directory=initial_directory,
        test_task_ids=test_task_ids,
        has_test_set=split.has_test_set,
    )
    if current and not test_task_ids.isdisjoint(current.task_ids):  # no update can make it forget the test set
        return TrainingPlan(message, [full_run])
    has_damaged_record = is_model_loadable and current is None
    preliminary_run = None if has_damaged_record else _plan_preliminary_run(context, current, full_run)
    has_fallback = bool(split.train_set.box_count and (preliminary_run or has_trained_model))
    full_run = replace(full_run, is_deferrable=context.settings.is_incremental and has_fallback and not is_forced)
    return TrainingPlan(message, [preliminary_run, full_run] if preliminary_run else [full_run])


def _plan_preliminary_run(
    context: ProjectContext, current: Version | None, full_run: TrainingRun
) -> TrainingRun | None:
    """Return the short training that should precede `full_run`, if any."""
    settings = context.settings
    if settings.detector == OPEN_VOCABULARY:  # its full training is short
        return None
    same_inputs = [each for each in context.versions.list_newest_first() if each.input_hash == full_run.input_hash]
    if current and any(version.rejection_reason or version.number == current.number for version in same_inputs):
        return None

    known_ids = set(current.task_ids if current and settings.is_incremental else ())
    new_ids = full_run.train_set.exclude(known_ids).task_ids
    new_ids.sort(key=lambda task_id: compute_shuffle_key(task_id, Salt.PRELIMINARY))
    train_set = full_run.train_set.select([*known_ids, *new_ids[:MAX_PRELIMINARY_TASKS]])
    if not train_set.box_count:
        return None
    if current is None or not current.box_count:  # validating would delay the first model
        return replace(full_run, train_set=train_set, validation_set=ProjectDataset(), is_preliminary=True)
    # Other detectors start from scratch each time, so their preliminary models stop growing.
    if settings.is_incremental or (current.is_preliminary and len(current.task_ids) < len(train_set.task_ids)):
        return replace(full_run, train_set=train_set, is_preliminary=True)
    return None


def _find_lost_tasks(context: ProjectContext, dataset: ProjectDataset, is_forced: bool) -> list[int]:
    """Return the unreadable tasks that the version in use, or one before it, was built on."""
    if (version := context.versions.get_current()) is None:
        return []
    previous_ids = {*version.task_ids, *version.validation_task_ids, *version.lost_task_ids}
    lost_ids = previous_ids.intersection(dataset.unreadable_task_ids)
    if is_forced:
        lost_ids &= {error.task_id for error in context.database.images.list_errors() if error.is_transient}
    return sorted(lost_ids)


def _plan_for_lost_tasks(context: ProjectContext, dataset: ProjectDataset, lost_ids: list[int]) -> TrainingPlan:
    unreadable_count = len(dataset.unreadable_task_ids)
    message = (
        f"Version {context.versions.get_current_number()} stays in use, because the images of {unreadable_count} of "
        f"{unreadable_count + len(dataset.task_ids)} labeled tasks cannot be read."
    )
    transient_errors = {error.task_id: error for error in context.database.images.list_errors() if error.is_transient}
    if error := next((transient_errors[task_id] for task_id in lost_ids if task_id in transient_errors), None):
        raise ImageOutageError(f"{message} Task {error.task_id}: {error.message}. The downloads are retried.")
    remedy = "Restore the images, or click Start Training to train without them."
    return TrainingPlan(f"{message} {remedy}", is_blocked=True)


def _has_lost_to_current(context: ProjectContext, current: Version, input_hashes: list[str]) -> bool:
    """Return True if a fully trained model of these inputs was rejected, or a challenger has taken over from it."""
    versions = context.versions.list_newest_first()
    same_inputs = [version for version in versions if version.input_hash in input_hashes and not version.is_preliminary]
    is_challenger_current = context.settings.detector == AUTO and current.detector != QUICK
    return any(version.rejection_reason or is_challenger_current for version in same_inputs)


def _describe_up_to_date(dataset: ProjectDataset) -> str:
    if exclusions := _describe_exclusions(dataset):
        return f"There is nothing new to train on.{exclusions}"
    return "The model has learned every label; there is nothing new to train on."


def _describe_exclusions(dataset: ProjectDataset) -> str:
    reasons = {"an unreadable image": dataset.unreadable_task_ids, "conflicting annotations": dataset.conflict_task_ids}
    return "".join(f" Labeled tasks left out for {reason}: {len(ids)}." for reason, ids in reasons.items() if ids)
