"""A task's boxes without its image: their normalized form and their fingerprint, for the audit and the review."""

from collections.abc import Sequence

from boxloop.label_studio.label_config import LabelConfig
from boxloop.label_studio.results.regions import read_boxes
from boxloop.storage.audit_report import AuditBox
from boxloop.storage.database.tasks import Task
from boxloop_model.data.boxes import Boxes, Size
from boxloop_model.data.dataset import Label
from boxloop_model.utils.hashing import compute_hash

NOMINAL_SIZE = (10_000, 10_000)  # for reading regions without their image


def to_audit_boxes(boxes: Boxes, size: Size, labels: Sequence[Label]) -> list[AuditBox]:
    """Convert `boxes`, which are in the pixels of an image of `size`."""
    rows = zip(boxes.classes, boxes.to_normalized_xyxy(size).round(4).tolist(), strict=True)
    return [AuditBox(label=labels[class_index].name, xyxy_normalized=xyxy) for class_index, xyxy in rows]


def compute_fingerprint(task: Task, config: LabelConfig) -> str:
    """Hash a task's image addresses, boxes and classes. Region ids and the order of regions have no effect."""
    regions = []
    for index, source in enumerate(task.sources):
        boxes = read_boxes(task.results or [], config, source, NOMINAL_SIZE).boxes
        for class_index, xyxy in zip(boxes.classes, boxes.xyxy_px.round().astype(int).tolist(), strict=True):
            regions.append((index, config.labels[class_index].name, xyxy))
    return compute_hash([source.url for source in task.sources], sorted(regions))
