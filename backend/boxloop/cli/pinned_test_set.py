"""`boxloop set --test-tasks` and `--test-file`: pins the images on which a project's models are scored."""

import re
from bisect import bisect_left
from typing import NamedTuple

from boxloop.cli.echo import Echo
from boxloop.cli.labeled_files import LabeledFiles
from boxloop.cli.progress import show_progress_bars
from boxloop.label_studio.label_config import parse_config
from boxloop.storage.data_directory import DataDirectory
from boxloop.storage.database import open_database
from boxloop.storage.pinned_test_set import MAX_TEST_IMAGES, PinnedTestSetStore
from boxloop.storage.project_directory import ProjectDirectory
from boxloop_model.data.class_names import format_class_names
from boxloop_model.data.dataset import Dataset, Label
from boxloop_model.data.formats.names import SCORING_SPLITS
from boxloop_model.errors import BoxloopError
from boxloop_model.evaluation.splits import MIN_VALIDATION_IMAGES

NO_TASKS = "none"
TASK_RANGE_PATTERN = re.compile(r"([0-9]{1,18})(?:-([0-9]{1,18}))?")


class SelectedTestSet(NamedTuple):
    task_ids: list[int]
    files: Dataset

    @property
    def image_count(self) -> int:
        return len(self.task_ids) + len(self.files.examples)


def read_test_set(
    data: DataDirectory, project_id: int, task_ranges: str | None, files: LabeledFiles | None, echo: Echo
) -> SelectedTestSet:
    """Return the tasks in `task_ranges`, such as "4,10-30", and the images of `files`. Nothing is stored."""
    directory = data.get_known_project(project_id)
    record = data.read_known_record(project_id)
    task_ids = _find_tasks(directory, task_ranges) if task_ranges not in (None, NO_TASKS) else []
    dataset = _read_files(files, parse_config(record.label_config).labels, echo) if files else Dataset([], [])
    test_set = SelectedTestSet(task_ids, dataset)
    if (image_count := test_set.image_count) > MAX_TEST_IMAGES:
        raise BoxloopError(f"The test set has {image_count:,} images, and the limit is {MAX_TEST_IMAGES:,}. Pin fewer.")
    return test_set


def pin_test_set(directory: ProjectDirectory, test_set: SelectedTestSet, echo: Echo) -> None:
    with show_progress_bars() as report_progress:
        PinnedTestSetStore(directory).replace(test_set.task_ids, test_set.files, report_progress)
    if 0 < test_set.image_count < MIN_VALIDATION_IMAGES:
        echo(f"Versions are compared only once the test set has {MIN_VALIDATION_IMAGES} images with boxes.")


def parse_task_ranges(text: str) -> list[range]:
    """Parse ids and inclusive ranges, separated by commas or spaces."""
    ranges = []
    for part in text.replace(",", " ").split() or [text]:
        match = TASK_RANGE_PATTERN.fullmatch(part)
        if not match or int(match[2] or match[1]) < int(match[1]):
            raise BoxloopError(f"--test-tasks has {part!r}. Give task ids and ranges such as 4,10-30, or {NO_TASKS}.")
        ranges.append(range(int(match[1]), int(match[2] or match[1]) + 1))
    return ranges


def _find_tasks(directory: ProjectDirectory, task_ranges: str) -> list[int]:
    """A range may span the tasks of other projects, since Label Studio numbers all tasks in one sequence."""
    ranges = parse_task_ranges(task_ranges)
    with open_database(directory.database_path) as database:
        known_ids = sorted(database.tasks.get_ids())
    task_ids: set[int] = set()
    for id_range in ranges:
        matching_ids = known_ids[bisect_left(known_ids, id_range.start) : bisect_left(known_ids, id_range.stop)]
        if not matching_ids:
            description = f"from {id_range[0]} to {id_range[-1]}" if len(id_range) > 1 else str(id_range[0])
            raise BoxloopError(
                f"Project {directory.id} has no task {description}. Check the id. "
                "Tasks that were just imported are known once the running server has read them."
            )
        task_ids.update(matching_ids)
    return sorted(task_ids)


def _read_files(files: LabeledFiles, labels: list[Label], echo: Echo) -> Dataset:
    with show_progress_bars() as report_progress:
        dataset = files.read(SCORING_SPLITS, report_progress)
    for line in dataset.exclusions.format_lines():
        echo(line)
    label_names = [label.name for label in labels]
    class_indices = {index for example in dataset.examples for index in example.boxes.classes.tolist()}
    annotated_names = [dataset.labels[index].name for index in sorted(class_indices)]
    unknown_names = [name for name in annotated_names if name not in label_names]
    if unknown_names == annotated_names:
        raise BoxloopError(
            f"{files.path} has no box of the project's labels, {format_class_names(label_names)}. "
            "Classes are matched by name, so rename those of the file."
        )
    if unknown_names:
        echo(f"The project lacks the classes {format_class_names(unknown_names)}, whose boxes are ignored.")
    return dataset
