"""Reads Label Studio's JSON export as a data set."""

from collections.abc import Iterator, Sequence
from contextlib import suppress
from pathlib import Path
from typing import Any, NamedTuple

import msgspec

from boxloop.label_studio.addresses import decode_data_uri, is_data_uri, parse_image_address
from boxloop.label_studio.annotations import Annotation, select_annotation
from boxloop.label_studio.config_inference import ConfigInference
from boxloop.label_studio.label_config import RECTANGLE, ImageSource, LabelConfig
from boxloop.label_studio.results.codecs import CODECS
from boxloop.label_studio.results.regions import Result, filter_region_results, read_boxes
from boxloop_model.data.boxes import Size
from boxloop_model.data.coco import Id
from boxloop_model.data.dataset import Dataset, LabeledImage, check_dataset_size, check_unreadable_fraction
from boxloop_model.data.exclusions import ExclusionReport
from boxloop_model.data.image_lookup import ImageFinder, ImageMatch, ImageReference, MatchKind, has_same_aspect
from boxloop_model.data.images import LazyImage
from boxloop_model.errors import BoxloopError, ImageError
from boxloop_model.utils.json_files import SchemaError, decode_value, read_json_file
from boxloop_model.utils.progress import ProgressCallback, Stage, ignore_progress, track_progress

MAX_TASK_RESULT_COUNT = 10_000
"""Comparing a task's regions with each other takes memory that is quadratic in their number."""


class ExportedAnnotation(msgspec.Struct):
    """The fields of an annotation that are validated, with their defaults."""

    id: int = 0
    result: list[Result] | None = None
    was_cancelled: bool | None = False
    ground_truth: bool | None = False
    updated_at: str | None = None


class ExportedTask(msgspec.Struct, gc=False):
    data: msgspec.Raw
    id: Id | None = None
    annotations: msgspec.Raw = msgspec.Raw(b"[]")


class LabeledTask(msgspec.Struct, gc=False):
    """A task and the results of its selected annotation. Both stay JSON, which takes a fraction of the memory."""

    id: Id
    data_json: msgspec.Raw
    results_json: bytes

    def decode_data(self) -> dict[str, Any]:
        return decode_value(self.data_json, dict[str, Any])

    def decode_results(self) -> list[Result]:
        return msgspec.json.decode(self.results_json, type=list[Result])


class TaskImage(NamedTuple):
    task: LabeledTask
    source: ImageSource
    reference: ImageReference


def is_export(path: Path) -> bool:
    """Return whether the JSON file at `path` is a list, as an export is. A COCO file is an object."""
    with path.open("rb") as file:
        return file.read(4096).decode("utf-8-sig", "replace").lstrip().startswith("[")


def read_export(
    path: Path,
    image_directory: Path,
    report_progress: ProgressCallback = ignore_progress,
    config: LabelConfig | None = None,
    with_outlines: bool = False,
) -> Dataset:
    """Read the labeled tasks, and decode each image once. Without `config`, it is inferred from the annotations.

    Polygons and masks keep their outlines and define classes only if `with_outlines` is true.
    """
    exclusions = ExclusionReport()
    try:
        tasks = list(_read_labeled_tasks(path, exclusions, with_outlines))
        config = config or _infer_config(path, tasks, exclusions, with_outlines)
        images = _list_images(path, tasks, config, exclusions)
    except SchemaError as error:
        raise BoxloopError(
            f"{path} cannot be read as a Label Studio export ({error}). Export as JSON, not JSON-MIN, or as COCO."
        ) from error
    image_count = len(images) + len(exclusions.image_errors)
    file_references = [image.reference for image in images if not is_data_uri(image.source.url)]
    matches = iter(ImageFinder(image_directory).find_all(file_references))
    examples = []
    for task, source, reference in track_progress(images, Stage.READING_IMAGES, report_progress):
        match = None if is_data_uri(source.url) else next(matches)
        if isinstance(match, ImageError):
            exclusions.image_errors.append(str(match))
            continue
        try:
            if match is None:
                image = LazyImage.from_bytes(decode_data_uri(source.url))
            else:
                image = _get_matched_image(match, reference)
            image.read()
        except ImageError as error:
            exclusions.image_errors.append(f"{reference.name}: {error}")
            continue
        reading = read_boxes(task.decode_results(), config, source, image.size)
        examples.append(LabeledImage(image, reading.boxes, name=match.path.name if match else reference.name))
        exclusions.counts += reading.excluded
        if with_outlines and reading.malformed_count:
            exclusions.malformed_sources.append(f"task {task.id}")
    check_unreadable_fraction(path, exclusions.image_errors, image_count)
    return Dataset(config.labels, examples, exclusions)


def _read_labeled_tasks(path: Path, exclusions: ExclusionReport, with_outlines: bool) -> Iterator[LabeledTask]:
    for index, task in enumerate(read_json_file(path, list[ExportedTask])):
        task_id = f"at index {index}" if task.id is None else task.id
        try:
            annotations = [_validate_annotation(fields) for fields in decode_value(task.annotations, list[Annotation])]
        except (SchemaError, msgspec.ValidationError) as error:
            raise SchemaError(f"the annotations of task {task_id}: {error}") from error
        result_count = sum(max(len(annotation["result"] or []), 1) for annotation in annotations)
        if result_count > MAX_TASK_RESULT_COUNT:
            raise BoxloopError(
                f"{path}: task {task_id} has {result_count:,} results, and the limit is {MAX_TASK_RESULT_COUNT:,}. "
                "Split its image, or remove the task."
            )
        selection = select_annotation(annotations)
        if selection.is_conflict:
            exclusions.conflict_task_ids.append(task_id)
        elif selection.annotation:
            results = filter_region_results(selection.annotation["result"] or [], with_outlines)
            yield LabeledTask(task_id, task.data, msgspec.json.encode(results))


def _validate_annotation(fields: Annotation) -> Annotation:
    """Return `fields` with those of ExportedAnnotation validated. The others, such as `completed_by`, are kept."""
    validated = msgspec.convert(fields, ExportedAnnotation, strict=False)
    return fields | msgspec.structs.asdict(validated)


def _infer_config(
    path: Path, tasks: Sequence[LabeledTask], exclusions: ExclusionReport, with_outlines: bool
) -> LabelConfig:
    if not tasks and exclusions.conflict_task_ids:
        raise BoxloopError(f"{path} has no task to train on. {' '.join(exclusions.format_lines())}")
    check_dataset_size(path, len(tasks), 0, 0)
    inference = ConfigInference(path, CODECS if with_outlines else [RECTANGLE])
    for task in tasks:
        inference.add_task(task.decode_data(), task.decode_results())
    return inference.build_config()


def _list_images(
    path: Path, tasks: Sequence[LabeledTask], config: LabelConfig, exclusions: ExclusionReport
) -> list[TaskImage]:
    images: list[TaskImage] = []
    result_count = 0
    for task in tasks:
        sources = config.get_sources(task.decode_data())
        results = task.decode_results()
        result_count += len(results)
        image_count = len(images) + len(exclusions.image_errors) + len(sources)
        check_dataset_size(path, image_count, len(config.labels), result_count)
        if not sources:
            keys = ", ".join(key for _, key in config.data_keys)
            exclusions.image_errors.append(f"task {task.id}: its data has no image address in {keys}")
        for index, source in enumerate(sources):
            address = parse_image_address(source.url)
            name = f"task {task.id}" if len(sources) == 1 else f"task {task.id}, image {index}"
            reference = ImageReference(name, f"{address.host}/{address.path}", _get_annotated_size(results, source))
            images.append(TaskImage(task, source, reference))
    return images


def _get_annotated_size(results: Sequence[Result], source: ImageSource) -> Size | None:
    """Return the size of the image on which the regions of `source` were drawn, if a result states it."""
    for result in results:
        if result.get("to_name") == source.image_tag and (result.get("item_index") or 0) == (source.item_index or 0):
            with suppress(KeyError, TypeError, ValueError, OverflowError):
                width = round(float(result["original_width"]))
                height = round(float(result["original_height"]))
                if min(width, height) > 1:  # 0 and 1 are placeholders for an unknown size
                    return width, height
    return None


def _get_matched_image(match: ImageMatch, reference: ImageReference) -> LazyImage:
    """Return the match's image. One that was found by an inexact name must have the annotated aspect ratio."""
    actual = match.image.size
    expected = reference.size
    if match.rank.kind != MatchKind.EXACT and expected and not has_same_aspect(expected, actual):
        raise ImageError(
            f"{match.path} is {actual[0]}×{actual[1]}, but the task was annotated on an image of "
            f"{expected[0]}×{expected[1]}; check --images"
        )
    return match.image
