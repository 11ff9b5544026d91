"""The annotations' part of `boxloop export`: a project's images and boxes in the requested format."""

import json
from collections.abc import Sequence
from dataclasses import dataclass, replace
from functools import partial
from pathlib import Path
from typing import NamedTuple

from boxloop.cli.export_files import COCO_FILE, IMAGE_DIRECTORY, LABEL_CONFIG_FILE, TASKS_FILE, assign_file_names
from boxloop.label_studio.addresses import is_data_uri
from boxloop.label_studio.label_config import parse_config
from boxloop.label_studio.task_writer import LOCAL_FILES_PREFIX, TaskWriter, format_label_config, to_image_url
from boxloop.pipeline.snapshot import Snapshot
from boxloop_model.data.coco import to_coco_file
from boxloop_model.data.dataset import LabeledImage
from boxloop_model.data.exclusions import ExclusionReport
from boxloop_model.data.formats.names import DatasetFormat
from boxloop_model.data.formats.writer import DIRECTORY_WRITERS, OutputImage
from boxloop_model.data.images import get_image_suffix
from boxloop_model.errors import ImageError
from boxloop_model.utils.files import write_atomically
from boxloop_model.utils.progress import Stage, track_progress


class TaskBoxes(NamedTuple):
    task_id: int
    examples: Sequence[LabeledImage]
    """One per image of the task."""
    is_predicted: bool


class WrittenAnnotations(NamedTuple):
    labeled_task_count: int
    predicted_task_count: int
    messages: list[str]


class _TaskImage(NamedTuple):
    task_id: int
    url: str
    output: OutputImage


@dataclass(frozen=True)
class AnnotationWriter:
    snapshot: Snapshot
    directory: Path
    dataset_format: DatasetFormat
    include_images: bool
    """YOLO and VOC include them in any case."""

    def write(self, tasks: Sequence[TaskBoxes]) -> WrittenAnnotations:
        context = self.snapshot.context
        exclusions = ExclusionReport()
        images = self._list_images(tasks, exclusions)
        messages = exclusions.format_lines()
        if write_directory := DIRECTORY_WRITERS.get(self.dataset_format):
            outputs = [image.output for image in images]
            messages += write_directory(self.directory, context.config.labels, outputs, context.report_progress)
        elif self.dataset_format == DatasetFormat.LABEL_STUDIO:
            messages += self._write_tasks(images)
        else:
            self._write_coco(images)
        predicted_ids = {image.task_id for image in images if image.output.is_predicted}
        labeled_ids = {image.task_id for image in images} - predicted_ids
        return WrittenAnnotations(len(labeled_ids), len(predicted_ids), messages)

    def _list_images(self, tasks: Sequence[TaskBoxes], exclusions: ExclusionReport) -> list[_TaskImage]:
        """Return the images, each named after its task, and copy them if the format's own writer does not."""
        context = self.snapshot.context
        has_own_images = self.dataset_format in DIRECTORY_WRITERS
        images = []
        for task_boxes in track_progress(tasks, Stage.WRITING_ANNOTATIONS, context.report_progress):
            task = context.database.tasks.get(task_boxes.task_id)
            for index, (source, example) in enumerate(zip(task.sources, task_boxes.examples, strict=True)):
                file_name = f"{task.id}-{index}"
                read_content = partial(self.snapshot.images.get_content, task, source, example.image.key)
                if self.include_images or has_own_images or is_data_uri(source.url):
                    try:
                        content = read_content()
                        file_name += get_image_suffix(content)
                    except ImageError as error:
                        exclusions.image_errors.append(f"task {task.id}: {error}")
                        continue
                    if self.include_images and not has_own_images:
                        write_atomically(self.directory / IMAGE_DIRECTORY / file_name, content, durable=False)
                output = OutputImage(file_name, example, read_content, task_boxes.is_predicted)
                images.append(_TaskImage(task.id, source.url, output))
        return images

    def _write_coco(self, images: Sequence[_TaskImage]) -> None:
        """Without the images, a `file_name` is derived from the image's URL."""
        file_names = [image.output.file_name for image in images]
        if not self.include_images:
            urls = ["" if is_data_uri(image.url) else image.url for image in images]
            file_names = assign_file_names(urls, fallback_names=file_names)
        entries = []
        for image, file_name in zip(images, file_names, strict=True):
            fields = replace(image.output, file_name=file_name).to_coco_fields() | {"task_id": image.task_id}
            entries.append((fields, image.output.example.boxes))
        context = self.snapshot.context
        description = f"The annotations of Label Studio project {context.directory.id}"
        coco = to_coco_file(description, context.config.labels, entries)
        predicted_ids = {
            entry["id"] for entry, image in zip(coco["images"], images, strict=True) if image.output.is_predicted
        }
        for annotation in coco["annotations"]:
            if annotation["image_id"] not in predicted_ids:
                del annotation["score"]
        write_atomically(self.directory / COCO_FILE, json.dumps(coco).encode())

    def _write_tasks(self, images: Sequence[_TaskImage]) -> list[str]:
        labels = self.snapshot.context.config.labels
        label_config = format_label_config(labels)
        task_writer = TaskWriter(parse_config(label_config), labels)
        tasks = []
        for _, url, output in images:
            local_url = to_image_url(LOCAL_FILES_PREFIX + IMAGE_DIRECTORY, output.file_name)
            tasks.append(
                task_writer.create_task(local_url if self.include_images else url, output.example, output.is_predicted)
            )
        write_atomically(self.directory / TASKS_FILE, json.dumps(tasks).encode())
        write_atomically(self.directory / LABEL_CONFIG_FILE, label_config.encode())
        return task_writer.list_warnings()
