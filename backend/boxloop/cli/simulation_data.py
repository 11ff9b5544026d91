"""The pool and the test set of `boxloop simulate`."""

from dataclasses import replace
from itertools import compress
from pathlib import Path
from typing import NamedTuple

from boxloop.cli.labeled_files import LabeledFiles
from boxloop_model.data.class_alignment import merge_labels, reindex_dataset
from boxloop_model.data.class_shapes import apply_shape
from boxloop_model.data.dataset import Dataset
from boxloop_model.data.formats.names import SCORING_SPLITS, Split
from boxloop_model.data.formats.reader import UnknownFormatError, is_directory_format, read_annotation_index
from boxloop_model.data.holdout import select_holdout
from boxloop_model.data.shapes import Shape
from boxloop_model.errors import BoxloopError
from boxloop_model.utils.progress import ProgressCallback

POOL_FILE = "pool.json"
TEST_FILE = "test.json"
IMAGE_DIRECTORY = "images"


class SimulationData(NamedTuple):
    pool: Dataset
    """The images that the strategies select from."""
    test: Dataset
    """The images on which each model is scored. It has the pool's classes."""
    messages: list[str]
    """What was read, and what was excluded."""


def read_simulation_data(
    source: Path, report_progress: ProgressCallback, image_directory: Path | None = None, shape: Shape = Shape.BOX
) -> SimulationData:
    """Read the two sets that `source` has, or split it if it has only one."""
    if not is_directory_format(source):
        data = _split_dataset(
            LabeledFiles(source, image_directory, shape=shape).read((), report_progress), report_progress
        )
    elif (source / POOL_FILE).exists():
        data = _read_coco_files(source, image_directory or source / IMAGE_DIRECTORY, shape, report_progress)
    else:
        data = _read_directory(source, image_directory, shape != Shape.BOX, report_progress)
        data = data._replace(pool=apply_shape(data.pool, shape), test=apply_shape(data.test, shape))
    for name, dataset in (("pool", data.pool), ("test set", data.test)):
        if not any(len(example.boxes) for example in dataset.examples):
            raise BoxloopError(
                f"The {name} of {source} has no boxes. Add annotated images that differ from the others."
            )
    return data


def _read_coco_files(
    directory: Path, image_directory: Path, shape: Shape, report_progress: ProgressCallback
) -> SimulationData:
    if missing_names := [path.name for path in (directory / TEST_FILE, image_directory) if not path.exists()]:
        raise BoxloopError(
            f"{directory} lacks {' and '.join(missing_names)}. Give a directory with the COCO files {POOL_FILE} "
            f"(to select from) and {TEST_FILE} (to score on), and their images in {IMAGE_DIRECTORY}/."
        )
    pool = LabeledFiles(directory / POOL_FILE, image_directory, shape=shape).read((), report_progress)
    test = LabeledFiles(directory / TEST_FILE, image_directory, shape=shape).read((), report_progress)
    labels = merge_labels(pool.labels, test.labels)
    messages = _format_exclusions(POOL_FILE, pool) + _format_exclusions(TEST_FILE, test)
    return SimulationData(reindex_dataset(pool, labels), reindex_dataset(test, labels), messages)


def _read_directory(
    source: Path, image_directory: Path | None, with_outlines: bool, report_progress: ProgressCallback
) -> SimulationData:
    try:
        index = read_annotation_index(source)
    except UnknownFormatError as error:
        raise BoxloopError(f"{source} lacks {POOL_FILE} and {TEST_FILE}. {error}") from error
    pool_annotations = set(index.select(Split.TRAIN))
    test_split = index.find_split(SCORING_SPLITS)
    if not pool_annotations or not pool_annotations.isdisjoint(index.select(test_split)):
        return _split_dataset(
            index.read_dataset(Split.ALL, image_directory, report_progress, with_outlines), report_progress
        )
    pool = index.read_dataset(Split.TRAIN, image_directory, report_progress, with_outlines)
    test = index.read_dataset(test_split, image_directory, report_progress, with_outlines)
    return SimulationData(pool, test, _format_exclusions("Pool", pool) + _format_exclusions("Test set", test))


def _split_dataset(dataset: Dataset, report_progress: ProgressCallback) -> SimulationData:
    holdout = select_holdout(dataset.examples, report_progress)
    pool = replace(dataset, examples=list(compress(dataset.examples, ~holdout.is_held_out)))
    test = replace(dataset, examples=list(compress(dataset.examples, holdout.is_held_out)))
    summary = f"Split into a pool of {len(pool.examples)} images and a test set of {len(test.examples)}."
    return SimulationData(pool, test, [*dataset.exclusions.format_lines(), summary, *holdout.list_warnings()])


def _format_exclusions(name: str, dataset: Dataset) -> list[str]:
    return [f"{name}: {line}" for line in dataset.exclusions.format_lines()]
