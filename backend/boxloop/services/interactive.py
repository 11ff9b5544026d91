"""Suggestions for the editor's interactive mode.

The editor's behavior determines the reply:

- The context holds every region with the shape and label of the one just drawn, pre-annotations included.
- Accepting all suggestions deletes the regions that were drawn with a smart tool.
- An accepted suggestion with the id of an existing region replaces that region, and is then not deleted.

So the drawn regions are returned unchanged with their original ids, and no other existing region is returned.
A rough rectangle or a single point gives its id to the region that it prompts, which then replaces it. But a rectangle
that replaces a point loses its height, and accepting one suggestion leaves the other points in the context.
"""

import secrets
from collections.abc import Callable, Sequence
from typing import TYPE_CHECKING, NamedTuple

import numpy as np

from boxloop.label_studio.client import Json
from boxloop.label_studio.label_config import ImageSource, LabelConfig
from boxloop.label_studio.results.extents import compute_extent
from boxloop.label_studio.results.regions import (
    Region,
    Result,
    find_class_index,
    get_bindings,
    group_regions,
    read_boxes,
    write_regions,
)
from boxloop_model.data.boxes import Array, Boxes, Size, compute_iou_matrix, scale_xyxy
from boxloop_model.data.images import LazyImage
from boxloop_model.data.shapes import Shape

if TYPE_CHECKING:
    from boxloop_model.detectors.segmentation.clicks import ClickSegmenter
    from boxloop_model.detectors.segmentation.outliner import Outliner
    from boxloop_model.features.types import ImageFeatures

NO_SUGGESTIONS: Json = {"result": None}
"""The reply that leaves the editor's regions unchanged. An empty list would delete those drawn with a smart tool."""
DUPLICATE_IOU = 0.3
STORED_KEY = "boxloop_stored"
"""Marks a result that comes from the stored task, not from the editor's context."""
CLICK_ID_PREFIX = "click-"
"""With the id of the last point, the id of a region that does not replace that point."""
MAX_CLICK_POINTS = 64
MAX_ROUGH_RECTANGLES = 16


class Segmentation(NamedTuple):
    """What turns prompts into regions. A rectangle of a box class does not use it."""

    outliner: Outliner
    create_segmenter: Callable[[ImageSource, LazyImage], ClickSegmenter]


def extend_context(
    context: Sequence[Result], drafts: Sequence[Json], annotations: Sequence[Json], predictions: Sequence[Json]
) -> list[Result]:
    """Append the task's other displayed regions to `context`, which holds only those of one shape and label.

    They come from the draft, annotation or prediction that shares the most region ids with `context`. Ties go to
    drafts, then annotations, then the highest id.
    """
    if not context:
        return []
    context_ids = {str(result.get("id")) for result in context}
    best_sort_key = (0, 0, 0)
    best_regions: list[Region] = []
    for priority, records in enumerate((predictions, annotations, drafts), start=1):
        for record in records:
            regions = group_regions(record.get("result"))
            if record.get("was_cancelled") or (records is predictions and not regions):
                continue
            shared_count = sum(str(region.shape.get("id")) in context_ids for region in regions)
            record_id = record["id"] if isinstance(record.get("id"), int) else 0
            sort_key = (shared_count, priority, record_id)
            if sort_key > best_sort_key:
                best_sort_key = sort_key
                best_regions = regions
    other_regions = [region for region in best_regions if str(region.shape.get("id")) not in context_ids]
    return [*context, *(result | {STORED_KEY: True} for result in _list_results(other_regions))]


def find_clicks(context: Sequence[Result], config: LabelConfig) -> list[Region]:
    """Return the smart points on the image that was clicked last, unless their label is not a class.

    Those whose region the stored draft has as accepted are omitted.
    """
    regions = group_regions([result for result in context if not result.get(STORED_KEY)])
    points = [
        each for each in regions if each.is_point and "is_positive" in each.shape and _may_name_class(each, config)
    ]
    stored_ids = {str(result.get("id")) for result in context if result.get(STORED_KEY)}
    accepted_counts = [count for count, point in enumerate(points, 1) if _format_click_id(point) in stored_ids]
    points = points[max(accepted_counts, default=0) :]
    last_image = (points[-1].image_tag, points[-1].image_index) if points else None
    return [point for point in points if (point.image_tag, point.image_index) == last_image]


def suggest_regions(
    context: Sequence[Result],
    config: LabelConfig,
    sources: Sequence[ImageSource],
    images: Sequence[LazyImage],
    get_features: Callable[[LazyImage], ImageFeatures],
    segmentation: Segmentation,
) -> list[Result] | None:
    """Return the suggestions for the points or the last rectangle in `context`, or None to change nothing."""
    from boxloop_model.analysis.similarity import find_similar_boxes

    regions = group_regions([result for result in context if not result.get(STORED_KEY)])
    clicks = find_clicks(context, config)
    drawn = clicks or [region for region in regions if region.is_rectangle and _is_drawn(region)]
    pairs = [pair for pair in zip(sources, images, strict=True) if drawn and drawn[-1].is_on(pair[0])]
    if not pairs:
        return None
    source, image = pairs[0]
    if clicks:
        return _answer_clicks(clicks, config, source, segmentation.create_segmenter(source, image))

    query_boxes = read_boxes(drawn[-1].results, config, source, image.size).boxes
    shape = segmentation.outliner.shapes[query_boxes.classes[0]] if len(query_boxes) else None
    is_unlabeled_prompt = shape is None and config.has_outline_tool and _may_name_class(drawn[-1], config)
    if shape is None and not is_unlabeled_prompt:
        return None
    # Among rotated boxes, the earlier rectangles may be finished regions.
    rough = {Shape.BOX: [], Shape.ROTATED: drawn[-1:]}.get(shape or Shape.MASK, drawn[-MAX_ROUGH_RECTANGLES:])
    suggestions = []
    for region in drawn:
        extent_pct = compute_extent(region.shape, image.size)
        if region in rough and region.is_on(source) and extent_pct:
            xyxy_px = scale_xyxy(np.clip(extent_pct, 0, 100) / 100, image.size)
            query_boxes = segmentation.create_segmenter(source, image).tighten(
                xyxy_px, find_class_index(region, config)
            )
            suggestions += _write_replacement(query_boxes, region, config, source, image.size)
        else:
            suggestions += [result | {"score": 1.0} for result in region.results]
    if not len(query_boxes):
        return None

    # A stored rectangle of the query's class that the context lacks has been deleted in the editor.
    displayed = regions + [
        region
        for region in group_regions([result for result in context if result.get(STORED_KEY)])
        if not (region.is_rectangle and find_class_index(region, config) == query_boxes.classes[0])
    ]
    similar_boxes = find_similar_boxes(get_features(image), image.size, query_boxes)
    new_boxes = _drop_duplicates(similar_boxes, displayed + group_regions(suggestions), config, source, image.size)
    new_boxes = segmentation.outliner.add_outlines(image, new_boxes)
    bindings = get_bindings(config.labels, config, source)
    return suggestions + write_regions(new_boxes, bindings, source, image.size, f"like{secrets.token_hex(3)}")


def _answer_clicks(
    clicks: Sequence[Region], config: LabelConfig, source: ImageSource, segmenter: ClickSegmenter
) -> list[Result] | None:
    size = segmenter.image.size
    points_pct = _read_points(clicks)
    is_positive = np.array([bool(click.shape["is_positive"]) for click in clicks])
    if points_pct is None or not is_positive.any():
        return None
    boxes = segmenter.segment(points_pct / 100 * size, is_positive, find_class_index(clicks[-1], config))
    results = _write_replacement(boxes, clicks[-1], config, source, size)
    if len(clicks) > 1 or any("height" in result["value"] for result in results):
        results = [result | {"id": _format_click_id(clicks[-1])} for result in results]
    return results or None


def _format_click_id(point: Region) -> str:
    return f"{CLICK_ID_PREFIX}{point.shape.get('id')}"


def _read_points(clicks: Sequence[Region]) -> Array | None:
    """Return x and y in percent, shape (points, 2), or None if there are too many or one is not on the image."""
    values = [click.shape["value"].get(key) for click in clicks for key in "xy"]
    is_valid = all(isinstance(value, int | float) and 0 <= value <= 100 for value in values)
    return np.array(values, float).reshape(-1, 2) if is_valid and len(clicks) <= MAX_CLICK_POINTS else None


def _write_replacement(
    box: Boxes, prompt: Region, config: LabelConfig, source: ImageSource, size: Size
) -> list[Result]:
    results = write_regions(box, get_bindings(config.labels, config, source), source, size, "prompt")
    return [result | {"id": prompt.shape.get("id") or result["id"]} for result in results]


def _may_name_class(region: Region, config: LabelConfig) -> bool:
    """Return whether `region` has the label of a class, or none."""
    has_label = any(stored for _, stored in region.get_label_keys(labels_only=True))
    return not has_label or find_class_index(region, config) is not None


def _is_drawn(region: Region) -> bool:
    """Return whether `region` may come from a smart tool.

    Pre-annotations and accepted suggestions have an origin or a score.
    """
    return region.shape.get("origin", "manual") == "manual" and region.shape.get("score") is None


def _drop_duplicates(
    boxes: Boxes, regions: Sequence[Region], config: LabelConfig, source: ImageSource, size: Size
) -> Boxes:
    existing = read_boxes(_list_results(regions), config, source, size).boxes
    return boxes[compute_iou_matrix(boxes, existing).max(axis=1, initial=0) < DUPLICATE_IOU]


def _list_results(regions: Sequence[Region]) -> list[Result]:
    return [result for region in regions for result in region.results]
