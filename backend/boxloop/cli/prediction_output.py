"""Writes the detections of `boxloop predict` in the requested format, and as preview images."""

import json
from collections.abc import Sequence
from dataclasses import dataclass
from pathlib import Path

from defusedxml.ElementTree import fromstring

from boxloop.cli.labeled_files import read_label_config
from boxloop.label_studio.label_config import parse_config
from boxloop.label_studio.task_writer import (
    IMAGE_TAG,
    LOCAL_FILES_PREFIX,
    TaskWriter,
    format_label_config,
    to_image_url,
)
from boxloop_model.data.coco import to_coco_file
from boxloop_model.data.dataset import Label
from boxloop_model.data.drawing import render_detections
from boxloop_model.data.file_names import assign_stems
from boxloop_model.data.formats.names import PREDICTED_DESCRIPTION, DatasetFormat
from boxloop_model.data.formats.writer import DIRECTORY_WRITERS, OutputImage
from boxloop_model.errors import BoxloopError
from boxloop_model.utils.directories import check_empty_directory
from boxloop_model.utils.files import write_atomically
from boxloop_model.utils.progress import ProgressCallback, Stage, track_progress


@dataclass(frozen=True)
class PredictionOptions:
    dataset_format: DatasetFormat = DatasetFormat.COCO
    preview_directory: Path | None = None
    image_url_prefix: str | None = None
    label_config_file: Path | None = None

    def check(self, output_path: Path, source: Path) -> None:
        """Raise for options that do not apply, and for output that would replace the input or mix with other files."""
        if self.dataset_format != DatasetFormat.LABEL_STUDIO and (self.image_url_prefix or self.label_config_file):
            raise BoxloopError("--image-url and --label-config apply only to --format label-studio. Remove them.")
        if self.dataset_format in DIRECTORY_WRITERS:
            check_empty_directory(output_path)
        elif output_path.is_dir() or (output_path.exists() and output_path.samefile(source)):
            raise BoxloopError(f"{output_path} is a directory or the input. Give a new file as --out.")
        if self.preview_directory:
            check_empty_directory(self.preview_directory, "--preview")
            if self.preview_directory.resolve() == output_path.resolve():
                raise BoxloopError(f"--out and --preview are both {output_path}. Give each its own path.")


class PredictionWriter:
    """Its constructor checks the label config, so that an error comes before the predictions are computed."""

    def __init__(self, options: PredictionOptions, labels: Sequence[Label], image_directory: Path) -> None:
        self._options = options
        self._labels = labels
        self._url_prefix = options.image_url_prefix or to_image_url(LOCAL_FILES_PREFIX, image_directory.resolve().name)
        self._task_writer = self._create_task_writer() if options.dataset_format == DatasetFormat.LABEL_STUDIO else None

    def write(self, output_path: Path, images: Sequence[OutputImage], report_progress: ProgressCallback) -> list[str]:
        """Return messages for the user."""
        if write_directory := DIRECTORY_WRITERS.get(self._options.dataset_format):
            return write_directory(output_path, self._labels, images, report_progress)
        if self._task_writer:
            return self._write_tasks(self._task_writer, output_path, images)
        entries = [(image.to_coco_fields(), image.example.boxes) for image in images]
        write_atomically(output_path, json.dumps(to_coco_file(PREDICTED_DESCRIPTION, self._labels, entries)).encode())
        return []

    def write_previews(self, images: Sequence[OutputImage], report_progress: ProgressCallback) -> list[str]:
        """Return messages for the user."""
        if (directory := self._options.preview_directory) is None:
            return []
        stems = assign_stems(image.file_name for image in images)
        for image, stem in zip(track_progress(images, Stage.WRITING_IMAGES, report_progress), stems, strict=True):
            content = render_detections(image.example.image, image.example.boxes, self._labels)
            write_atomically(directory / f"{stem}.jpg", content, durable=False)
        return [f"Wrote {len(images)} preview images to {directory}."]

    def _create_task_writer(self) -> TaskWriter:
        path = self._options.label_config_file
        config = read_label_config(path) if path else parse_config(format_label_config(self._labels))
        task_writer = TaskWriter(config, self._labels)
        if len(task_writer.missing_names) == len(self._labels):
            raise BoxloopError(f"{path} has none of the model's labels. Add {', '.join(task_writer.missing_names)}.")
        return task_writer

    def _write_tasks(self, task_writer: TaskWriter, output_file: Path, images: Sequence[OutputImage]) -> list[str]:
        tasks = [
            task_writer.create_task(to_image_url(self._url_prefix, image.file_name), image.example, is_predicted=True)
            for image in images
        ]
        write_atomically(output_file, json.dumps(tasks).encode())
        messages = task_writer.list_warnings()
        if not self._options.image_url_prefix:
            messages.append(f"The image URLs start with {self._url_prefix}; --image-url changes that.")
        if not self._options.label_config_file:
            controls = fromstring(format_label_config(self._labels)).iterfind("*[@toName]")
            control_tags = ", ".join(f'{control.tag} "{control.get("name")}"' for control in controls)
            messages.append(
                f'The tasks need the tags Image "{IMAGE_TAG}" and {control_tags}; --label-config selects others.'
            )
        return messages
