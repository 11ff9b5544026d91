"""Selects the annotation of a task that is trained on."""

from collections.abc import Hashable, Sequence
from datetime import UTC, datetime
from itertools import combinations
from typing import Any, NamedTuple

import numpy as np

from boxloop.label_studio.results.extents import compute_extent
from boxloop.label_studio.results.regions import Region, group_regions
from boxloop_model.data.boxes import Boxes, compute_iou_matrix

Annotation = dict[str, Any]
MIN_MATCH_IOU = 0.3
"""Two annotators' boxes of one label mark the same object from this IoU on."""
MIN_AGREEMENT_F1 = 0.5
"""Two annotations disagree grossly below this F1 score of their matched boxes."""


class AnnotationSelection(NamedTuple):
    annotation: Annotation | None
    """None if the task has no submitted annotation."""
    is_conflict: bool = False
    """True if annotators disagree so much that `annotation` must not be trained on or exported."""


class _Agreement(NamedTuple):
    f1: float
    iou_weighted_f1: float


def select_annotation(annotations: Sequence[Annotation]) -> AnnotationSelection:
    """Select the ground truth, else the annotation that agrees best with those of the other users.

    Skips are ignored, and only each user's newest annotation counts. Ties go to more boxes, then to the newest.
    The task is a conflict unless a strict majority of the users, its author included, agrees with the selection.
    """
    submitted = [annotation for annotation in annotations if not annotation.get("was_cancelled")]
    submitted.sort(key=_get_recency)
    if ground_truths := [annotation for annotation in submitted if annotation.get("ground_truth")]:
        return AnnotationSelection(ground_truths[-1])
    newest_indices = {_get_user_key(annotation, index): index for index, annotation in enumerate(submitted)}
    candidates = [submitted[index] for index in sorted(newest_indices.values())]
    if len(candidates) < 2:
        return AnnotationSelection(candidates[0] if candidates else None)
    return _select_by_agreement(candidates)


def _select_by_agreement(candidates: Sequence[Annotation]) -> AnnotationSelection:
    """Select among `candidates`, which are one annotation per user, oldest first."""
    candidate_count = len(candidates)
    boxes = _read_comparable_boxes(candidates)
    f1 = np.eye(candidate_count)
    iou_weighted_f1 = np.eye(candidate_count)
    for first, second in combinations(range(candidate_count), 2):
        agreement = _compute_agreement(boxes[first], boxes[second])
        f1[first, second] = f1[second, first] = agreement.f1
        iou_weighted_f1[first, second] = iou_weighted_f1[second, first] = agreement.iou_weighted_f1
    has_majority = (f1 >= MIN_AGREEMENT_F1).sum(axis=1) > candidate_count / 2
    total_agreements = iou_weighted_f1.sum(axis=1).round(6)  # rounding errors must not break ties
    best_index = max(
        range(candidate_count),
        key=lambda index: (bool(has_majority[index]), total_agreements[index], len(boxes[index]), index),
    )
    return AnnotationSelection(candidates[best_index], is_conflict=not has_majority[best_index])


def parse_timestamp(text: object) -> datetime:
    """Parse an ISO 8601 time, in UTC unless it names a zone. A missing or invalid one sorts before all others."""
    try:
        timestamp = datetime.fromisoformat(str(text))
    except ValueError:
        timestamp = datetime.min
    return timestamp if timestamp.tzinfo else timestamp.replace(tzinfo=UTC)


def _get_recency(annotation: Annotation) -> tuple[datetime, int]:
    annotation_id = annotation.get("id")
    timestamp = parse_timestamp(annotation.get("updated_at") or annotation.get("created_at"))
    return timestamp, annotation_id if isinstance(annotation_id, int) else 0


def _get_user_key(annotation: Annotation, index: int) -> Hashable:
    """Identify the author. An annotation without one gets a unique key, so that it never replaces another."""
    user = annotation.get("completed_by")
    if isinstance(user, dict):
        user = user.get("id") or user.get("email")
    return index if user is None else str(user)


def _read_comparable_boxes(annotations: Sequence[Annotation]) -> list[Boxes]:
    """Return each annotation's boxes in percent, with one class for each combination of image and label.

    If there are rectangles, other shapes count only where a rectangle has the same label.
    """
    regions = [group_regions(annotation.get("result")) for annotation in annotations]
    box_classes = {_get_class_key(region) for group in regions for region in group if region.is_rectangle}
    class_keys = box_classes or {_get_class_key(region) for group in regions for region in group}
    class_indices = {key: index for index, key in enumerate(class_keys)}
    all_boxes = []
    for group in regions:
        extents = []
        classes = []
        for region in group:
            key = _get_class_key(region)
            if key in class_indices and (extent := compute_extent(region.shape)):
                extents.append(np.clip(extent, 0, 100))
                classes.append(class_indices[key])
        all_boxes.append(Boxes.from_classes(extents, classes, max(len(class_indices), 1)).clip_to((100, 100)))
    return all_boxes


def _get_class_key(region: Region) -> Hashable:
    """Per-region choices are attributes of a region that has a label, and the class of one that has none."""
    label_keys = region.get_label_keys(labels_only=True) or region.get_label_keys()
    return region.image_tag, region.image_index, next((stored for _, stored in label_keys if stored), None)


def _compute_agreement(first: Boxes, second: Boxes) -> _Agreement:
    box_count = len(first) + len(second)
    if not box_count:
        return _Agreement(1.0, 1.0)
    matched_ious = match_boxes(first, second)
    return _Agreement(2 * len(matched_ious) / box_count, 2 * sum(matched_ious) / box_count)


def match_boxes(first: Boxes, second: Boxes) -> list[float]:
    """Return the IoUs of a one-to-one matching of boxes with the same class, taken in descending order of IoU."""
    ious = compute_iou_matrix(first, second) * (first.classes[:, None] == second.classes)
    matched_rows = set()
    matched_columns = set()
    matched_ious = []
    pairs = np.argwhere(ious >= MIN_MATCH_IOU).tolist()
    for row, column in sorted(pairs, key=lambda pair: -ious[*pair]):
        if row not in matched_rows and column not in matched_columns:
            matched_rows.add(row)
            matched_columns.add(column)
            matched_ious.append(float(ious[row, column]))
    return matched_ious
