"""A project's annotations as labeled images, and their split into a training and a validation set."""

import math
from collections.abc import Iterable
from dataclasses import dataclass, field, replace
from typing import NamedTuple

import numpy as np

from boxloop.label_studio.results.regions import read_boxes
from boxloop.pipeline.context import ProjectContext
from boxloop.services.images import PREFETCH_TASK_COUNT, TaskImages
from boxloop.storage.class_history import ClassHistory
from boxloop.storage.database.tasks import Task
from boxloop.storage.model_versions import VersionStore
from boxloop.storage.pinned_test_set import PinnedTestSetStore
from boxloop_model.data.boxes import Array, Boxes
from boxloop_model.data.dataset import LabeledImage
from boxloop_model.errors import ImageError
from boxloop_model.evaluation.splits import RANDOM_SAMPLE_INTERVAL, Salt, compute_shuffle_key, select_validation_set
from boxloop_model.utils.progress import Stage, track_progress


@dataclass
class ProjectDataset:
    by_task: dict[int, list[LabeledImage]] = field(default_factory=dict)
    random_sample_ids: set[int] = field(default_factory=set)
    excluded_box_count: int = 0
    conflict_task_ids: list[int] = field(default_factory=list)
    """Labeled tasks that are excluded because their annotators disagree."""
    unreadable_task_ids: list[int] = field(default_factory=list)
    """Labeled tasks that are excluded because their image is bad or unavailable."""
    test_set: ProjectDataset | None = None
    """The labeled part of the pinned test set. An image from a file has a negative id, unless a task shows it too."""

    @property
    def task_ids(self) -> list[int]:
        return list(self.by_task)

    @property
    def examples(self) -> list[LabeledImage]:
        return [example for examples in self.by_task.values() for example in examples]

    @property
    def box_count(self) -> int:
        return sum(len(example.boxes) for example in self.examples)

    def select(self, task_ids: Iterable[int]) -> ProjectDataset:
        selected_ids = set(task_ids)
        by_task = {task_id: examples for task_id, examples in self.by_task.items() if task_id in selected_ids}
        return ProjectDataset(by_task, self.random_sample_ids & selected_ids, self.excluded_box_count)

    def exclude(self, task_ids: Iterable[int]) -> ProjectDataset:
        return self.select(self.by_task.keys() - set(task_ids))

    def list_test_task_ids(self) -> list[int]:
        """Return the tasks that must not be trained on: those that show an image of the test set."""
        test_keys = {example.image.key for example in self.test_set.examples} if self.test_set else set()
        return [
            task_id
            for task_id, examples in self.by_task.items()
            if any(example.image.key in test_keys for example in examples)
        ]


class DatasetSplit(NamedTuple):
    train_set: ProjectDataset
    validation_set: ProjectDataset
    has_test_set: bool = False
    """True if `validation_set` is the pinned test set, which needs a box for that."""


def load_dataset(context: ProjectContext, images: TaskImages) -> ProjectDataset:
    """Read every labeled task. Only images that have never been read are downloaded."""
    database = context.database
    dataset = ProjectDataset(conflict_task_ids=database.tasks.list_conflict_ids())
    task_ids = database.tasks.list_labeled_ids()
    annotation_times = {}
    for index, task_id in enumerate(track_progress(task_ids, Stage.READING_LABELED_IMAGES, context.report_progress)):
        task = database.tasks.get(task_id)
        if task.image_descriptions is None:
            images.prefetch(task_ids[index : index + 1 + PREFETCH_TASK_COUNT])
        try:
            task_images = images.get_images(task)
        except ImageError:
            continue
        dataset.by_task[task_id] = []
        annotation_times[task_id] = task.annotated_at or math.inf
        for source, image in zip(task.sources, task_images, strict=True):
            reading = read_boxes(task.results or [], context.config, source, image.size)
            dataset.by_task[task_id].append(LabeledImage(image, reading.boxes))
            dataset.excluded_box_count += reading.excluded.total()
        if _is_random_sample(task):
            dataset.random_sample_ids.add(task_id)
    failed_ids = {error.task_id for error in database.images.list_errors() if error.is_labeled}
    dataset.unreadable_task_ids = sorted(failed_ids.union(task_ids) - dataset.by_task.keys())
    if history := ClassHistory.read_if_valid(context.directory.class_history_path):
        added_at = np.array([history.added_at.get(label.name, math.inf) for label in context.config.labels])
        _mark_unannotated_classes(dataset, annotation_times, added_at)
    dataset.test_set = _load_test_set(context, dataset)
    return dataset


def split_dataset(dataset: ProjectDataset, versions: VersionStore) -> DatasetSplit:
    """Hold out the pinned test set or, without one, random samples for validation.

    Once there is a validation set, a task stays on its side: a change would prevent both warm starts and comparisons.
    """
    test_set = dataset.test_set
    dataset = dataset.exclude(dataset.list_test_task_ids())
    if test_set and test_set.box_count:
        return DatasetSplit(dataset, test_set, has_test_set=True)
    previous = next((version for version in versions.list_newest_first() if version.task_ids), None)
    previous_validation_ids = set(previous.validation_task_ids if previous else ())
    previous_train_ids = set(previous.task_ids if previous and previous_validation_ids else ())
    eligible_ids = (dataset.random_sample_ids | (previous_validation_ids & dataset.by_task.keys())) - previous_train_ids
    candidate_ids = sorted(
        eligible_ids,
        key=lambda task_id: (task_id not in previous_validation_ids, compute_shuffle_key(task_id, Salt.VALIDATION)),
    )
    # Prevent leakage: exclude candidates whose content hash also occurs in the training set.
    train_hashes = {example.image.key for example in dataset.exclude(candidate_ids).examples}
    candidates = [
        example
        for task_id in candidate_ids
        for example in dataset.by_task[task_id]
        if example.image.key not in train_hashes
    ]
    selected = set(select_validation_set(candidates, dataset.examples))
    validation_ids = {task_id for task_id in candidate_ids if selected.issuperset(dataset.by_task[task_id])}
    return DatasetSplit(dataset.exclude(validation_ids), dataset.select(validation_ids))


def _load_test_set(context: ProjectContext, dataset: ProjectDataset) -> ProjectDataset | None:
    store = PinnedTestSetStore(context.directory)
    pinned = store.read()
    test_set = dataset.select(pinned.task_ids)
    if pinned.image_count:  # they are stored without outlines, and one AP must not mix masks and boxes
        for task_id, examples in test_set.by_task.items():
            test_set.by_task[task_id] = [
                replace(example, boxes=Boxes(example.boxes.xyxy_px, example.boxes.class_scores)) for example in examples
            ]
    # By its task's id, such an image is left out when a model that was trained on that task is compared.
    task_id_by_key = {example.image.key: task_id for task_id in dataset.by_task for example in dataset.by_task[task_id]}
    pinned_keys = {example.image.key for example in test_set.examples}
    for index, example in enumerate(store.read_examples(pinned, context.config.labels)):
        if example.image.key not in pinned_keys:
            test_set.by_task.setdefault(task_id_by_key.get(example.image.key, -1 - index), []).append(example)
    return test_set if test_set.by_task else None


def _is_random_sample(task: Task) -> bool:
    """Of the tasks that were labeled outside the queue, a random tenth counts."""
    if task.queue_prediction is None and compute_shuffle_key(task.id, Salt.RANDOM_SAMPLE) % RANDOM_SAMPLE_INTERVAL == 0:
        return True
    return task.is_random_sample


def _mark_unannotated_classes(dataset: ProjectDataset, annotation_times: dict[int, float], added_at: Array) -> None:
    """Record on each example the classes that were added after its annotation.

    `added_at` has shape (classes,) and holds Unix times. A class is at least as old as its first box, even where no
    cycle saw it earlier or it had another name then.
    """
    if not added_at.any():
        return
    for task_id, examples in dataset.by_task.items():
        for example in examples:
            np.minimum.at(added_at, example.boxes.classes, annotation_times[task_id])
    for task_id, examples in dataset.by_task.items():
        if classes := frozenset(np.flatnonzero(added_at > annotation_times[task_id]).tolist()):
            dataset.by_task[task_id] = [replace(example, unannotated_classes=classes) for example in examples]
