"""`boxloop predict`: runs a saved model on image files, without Label Studio."""

import json
from collections.abc import Iterator, Sequence
from contextlib import suppress
from dataclasses import dataclass, field
from itertools import batched
from pathlib import Path
from typing import Any, NamedTuple

from boxloop.cli.echo import Echo
from boxloop.cli.prediction_output import PredictionOptions, PredictionWriter
from boxloop.cli.progress import show_progress_bars
from boxloop.cli.trainer_factory import create_cached_trainer
from boxloop.cli.unused_settings import check_prediction_settings
from boxloop.settings import Settings
from boxloop_model.data.boxes import Boxes
from boxloop_model.data.coco import LocatedImage, locate_images, read_coco, to_coco_results
from boxloop_model.data.coco_schema import CocoFile, Id
from boxloop_model.data.dataset import LabeledImage
from boxloop_model.data.exclusions import ExclusionReport
from boxloop_model.data.formats.names import DatasetFormat
from boxloop_model.data.formats.writer import OutputImage
from boxloop_model.data.images import LazyImage, list_image_files
from boxloop_model.data.postprocess import filter_detections
from boxloop_model.errors import BoxloopError, ImageError
from boxloop_model.interfaces import DetectionModel
from boxloop_model.utils.files import write_atomically
from boxloop_model.utils.progress import ProgressCallback, Stage, track_progress

DEFAULT_OPTIONS = PredictionOptions()


class SourceImage(NamedTuple):
    file_name: str
    """The path relative to the image directory."""
    path: Path
    image: LazyImage


class ImagePrediction(NamedTuple):
    image_index: int
    boxes: Boxes
    """All candidate boxes, before any threshold."""


def predict_on_files(
    settings: Settings,
    model_directory: Path,
    source: Path,
    image_directory: Path | None,
    output_path: Path,
    echo: Echo,
    options: PredictionOptions = DEFAULT_OPTIONS,
) -> int:
    """Write the predictions for the readable images, and return the number of unreadable ones.

    `source` is either a directory of images, or a COCO file whose images are in `image_directory`.
    """
    options.check(output_path, source)
    _check_source(source, image_directory)
    output_path.parent.mkdir(parents=True, exist_ok=True)
    writes_results = image_directory is not None and options.dataset_format == DatasetFormat.COCO
    for line in check_prediction_settings(
        settings, applies_threshold=not writes_results or bool(options.preview_directory)
    ):
        echo(line)
    model = create_cached_trainer(settings).load(model_directory)
    writer = PredictionWriter(options, model.labels, image_directory or source)
    thresholds = model.thresholds if settings.threshold is None else settings.threshold
    exclusions = ExclusionReport()
    with show_progress_bars() as report_progress:
        result_list = None
        if image_directory is None:
            images = _read_directory(source, exclusions, report_progress)
        else:
            coco = read_coco(source)
            located_images = locate_images(coco, image_directory, exclusions)
            images = [_to_source_image(located, image_directory) for located in located_images]
            if writes_results:
                result_list = _CocoResultList(located_images, _match_categories(model, coco, source, echo))
        outputs = []
        for index, candidates in _predict_images(model, [entry.image for entry in images], exclusions, report_progress):
            file_name, path, image = images[index]
            example = LabeledImage(image, filter_detections(candidates, thresholds).clip_to(image.size))
            outputs.append(OutputImage(file_name, example, path.read_bytes, is_predicted=True))
            if result_list:
                result_list.add(index, candidates)
        for line in exclusions.format_lines():
            echo(line)
        if result_list:
            write_atomically(output_path, json.dumps(result_list.results).encode())
            messages = []
            box_count = len(result_list.results)
        else:
            messages = writer.write(output_path, outputs, report_progress)
            box_count = sum(len(output.example.boxes) for output in outputs)
        messages += writer.write_previews(outputs, report_progress)
    for line in [*messages, f"Wrote {box_count} boxes to {output_path}."]:
        echo(line)
    return len(exclusions.image_errors)


@dataclass
class _CocoResultList:
    """Collects COCO results for all candidate boxes, as scoring requires."""

    located_images: Sequence[LocatedImage]
    category_ids: Sequence[Id | None]
    """One per class of the model."""
    results: list[dict[str, Any]] = field(default_factory=list)

    def add(self, image_index: int, candidates: Boxes) -> None:
        located = self.located_images[image_index]
        boxes = candidates.resize(located.image.size, located.coordinate_size)
        self.results += to_coco_results(boxes, located.entry.id, self.category_ids)


def _check_source(source: Path, image_directory: Path | None) -> None:
    if source.is_dir() and image_directory is not None:
        raise BoxloopError(f"--images applies only to a COCO file, but {source} is a directory. Remove --images.")
    if not source.is_dir() and image_directory is None:
        raise BoxloopError(f"Give the directory that holds the images of {source} as --images.")


def _match_categories(model: DetectionModel, coco: CocoFile, path: Path, echo: Echo) -> list[Id | None]:
    """Return the category id in `coco` of each of the model's classes, or None where it has none."""
    used_ids = {str(annotation.category_id) for annotation in coco.annotations}
    # Where a name is listed twice, the id that has annotations takes precedence.
    categories = sorted(coco.list_class_categories(), key=lambda category: str(category.id) in used_ids)
    id_by_name = {category.name: category.id for category in categories}
    if missing_names := [label.name for label in model.labels if label.name not in id_by_name]:
        name_list = ", ".join(missing_names)
        if len(missing_names) == len(model.labels):
            raise BoxloopError(f"{path} lists none of the model's labels. Add the categories {name_list}.")
        echo(f"{path} has no category named {name_list}; those boxes are left out.")
    return [id_by_name.get(label.name) for label in model.labels]


def _to_source_image(located: LocatedImage, image_directory: Path) -> SourceImage:
    is_below = located.path.is_relative_to(image_directory)
    file_name = located.path.relative_to(image_directory).as_posix() if is_below else located.path.name
    return SourceImage(file_name, located.path, located.image)


def _read_directory(
    directory: Path, exclusions: ExclusionReport, report_progress: ProgressCallback
) -> list[SourceImage]:
    paths = list_image_files(directory)
    if not paths:
        raise BoxloopError(f"{directory} holds no images. Give a directory of JPEG, PNG or similar files.")
    images = []
    for path in track_progress(paths, Stage.READING_IMAGES, report_progress):
        try:
            images.append(SourceImage(path.relative_to(directory).as_posix(), path, LazyImage.from_file(path)))
        except ImageError as error:
            exclusions.image_errors.append(str(error))
    return images


def _predict_images(
    model: DetectionModel, images: Sequence[LazyImage], exclusions: ExclusionReport, report_progress: ProgressCallback
) -> Iterator[ImagePrediction]:
    """Yield a prediction for each image that can be decoded, and add the others to `exclusions`."""
    indices = track_progress(range(len(images)), Stage.PREDICTING, report_progress)
    for batch_indices in batched(indices, model.batch_size, strict=False):
        with suppress(ImageError):  # `predict` raises it again for the one image that caused it
            model.prefetch([images[index] for index in batch_indices])
        for index in batch_indices:
            try:
                yield ImagePrediction(index, model.predict(images[index]))
            except ImageError as error:
                exclusions.image_errors.append(str(error))
