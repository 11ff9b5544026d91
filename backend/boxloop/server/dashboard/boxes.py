"""The boxes that the page draws on thumbnails. The JSON key `xyxy_share` holds coordinates normalized to 0..1."""

from collections.abc import Iterator

import numpy as np

from boxloop.label_studio.client import Json
from boxloop.label_studio.results.regions import get_bindings, read_boxes
from boxloop.server.dashboard.projects import read_label_config
from boxloop.services.container import Services
from boxloop.services.preannotation import resolve_thresholds
from boxloop.storage.database import TaskDatabase, open_database
from boxloop.storage.database.tasks import Task
from boxloop.storage.project_directory import ProjectDirectory
from boxloop_model.data.boxes import Boxes, Size
from boxloop_model.data.contours import to_polygon
from boxloop_model.data.images import LazyImage
from boxloop_model.data.outlined_boxes import get_outline
from boxloop_model.data.postprocess import filter_detections

MIN_PREVIEW_SCORE = 0.05  # the minimum of the page's threshold slider
MAX_PREVIEW_OUTLINES = 20  # each takes a pass of the segmenter's decoder
MAX_BOXES_PER_CLASS = 6
MAX_SEARCHED_TASKS = 2000


def compute_preview(services: Services, project_id: int, task: Task, images: list[LazyImage]) -> list[Json]:
    """Predict the boxes of a task's first image down to MIN_PREVIEW_SCORE, so that the slider needs no further call.

    Each box has the threshold that was learned for its class (`learned`), and the one that the label config sets, if
    any (`fixed`). This function runs in the prediction process, so it must not download.
    """
    project_directory = services.data.get_project(project_id)
    version_number = project_directory.versions.get_current_number()
    if not version_number:
        return []
    model = services.models.load_version(project_directory.versions, version_number)
    bindings = get_bindings(model.labels, read_label_config(project_directory), task.sources[0])
    class_thresholds = resolve_thresholds(model, bindings, None)
    is_class_enabled = np.isfinite(class_thresholds)
    preview_thresholds = np.where(is_class_enabled, np.minimum(class_thresholds, MIN_PREVIEW_SCORE), np.inf)
    image = images[0]
    boxes = filter_detections(model.predict(image), preview_thresholds)
    xyxy_normalized = boxes.to_normalized_xyxy(image.size).tolist()
    preview = []
    for index, (class_index, score) in enumerate(zip(boxes.classes, boxes.confidences.tolist(), strict=True)):
        if binding := bindings[class_index]:
            preview.append(
                {
                    "xyxy_share": xyxy_normalized[index],
                    "label": binding.label.name,
                    "score": score,
                    "learned": class_thresholds[class_index],
                    "fixed": binding.threshold,
                    **(_format_outline(boxes, index, image.size) if index < MAX_PREVIEW_OUTLINES else {}),
                }
            )
    return preview


def iterate_labeled_boxes(project_directory: ProjectDirectory) -> Iterator[Json]:
    """Yield annotated boxes that a user can select as similarity queries.

    Each recent image contributes its largest box of each class, until a class has MAX_BOXES_PER_CLASS boxes.
    """
    config = read_label_config(project_directory)
    box_counts = np.zeros(len(config.labels), int)
    with open_database(project_directory.database_path) as database:
        for task in _iterate_recent_labeled_tasks(database):
            descriptions = task.image_descriptions or []
            for image_index, (source, (_, size)) in enumerate(zip(task.sources, descriptions, strict=False)):
                boxes, _ = read_boxes(task.results or [], config, source, size)
                for class_index in np.unique(boxes.classes):
                    if box_counts[class_index] >= MAX_BOXES_PER_CLASS:
                        continue
                    box_counts[class_index] += 1
                    class_boxes = boxes[boxes.classes == class_index]
                    largest_index = class_boxes.areas_px.argmax()
                    yield {
                        "task_id": task.id,
                        "item": image_index,
                        "label": config.labels[class_index].name,
                        "xyxy_share": class_boxes.to_normalized_xyxy(size)[largest_index].tolist(),
                    }
            if box_counts.min() >= MAX_BOXES_PER_CLASS:
                return


def _format_outline(boxes: Boxes, index: int, size: Size) -> Json:
    outline = get_outline(boxes, index)
    return {"outline": to_polygon(outline, size).points_normalized.round(4).tolist()} if outline else {}


def _iterate_recent_labeled_tasks(database: TaskDatabase) -> Iterator[Task]:
    for task_id in reversed(database.tasks.list_labeled_ids()[-MAX_SEARCHED_TASKS:]):
        if task := database.tasks.find(task_id):  # a concurrent sync may have deleted it
            yield task
