"""Converts between Label Studio's regions and boxes, with their outlines."""

from collections import Counter
from collections.abc import Sequence
from itertools import compress
from typing import Any, NamedTuple

import numpy as np

from boxloop.label_studio.label_config import PATH_SEPARATOR, RECTANGLE, ImageSource, LabelBinding, LabelConfig
from boxloop.label_studio.results.codecs import CODECS, Result
from boxloop.label_studio.results.extents import EXTENT_KEY, OUTLINE_KEYS, READ_ERRORS, compute_extent
from boxloop_model.data.boxes import Boxes, Size, compute_iou_matrix
from boxloop_model.data.dataset import Label
from boxloop_model.data.exclusions import ExclusionReason
from boxloop_model.data.outlined_boxes import attach_outlines, get_outline
from boxloop_model.data.outlines import Mask, Outline, Polygon
from boxloop_model.data.shapes import Shape

LabelKey = tuple[Any, str | None]
"""A control's name and the value that it stores for a label. The value is None for a bare tool."""
RECTANGLE_TYPES = ("rectangle", "rectanglelabels")
_TOOLS = ("rectangle", "polygon", "ellipse", "brush", "bitmask", "vector", "keypoint")
SHAPE_TYPES = (*_TOOLS, *(f"{tool}labels" for tool in _TOOLS), "magicwand")
REGION_TYPES = (*SHAPE_TYPES, "labels", "choices", "taxonomy")
"""The types of the results that hold a shape or its label."""
SAME_OBJECT_IOU = 0.5
"""From this IoU on, a rectangle and another shape of its class mark the same object."""
STORED_OUTLINE_KEY = "boxloop_outline"
"""Holds the decoded outline in a stored result, or None if it is malformed."""


class BoxReading(NamedTuple):
    boxes: Boxes
    excluded: Counter[ExclusionReason]

    @property
    def malformed_count(self) -> int:
        """The number of excluded regions that cannot be decoded or are over a limit."""
        return self.excluded[ExclusionReason.NO_EXTENT] + self.excluded[ExclusionReason.MALFORMED_OUTLINE]


class Region(NamedTuple):
    """The results that describe one shape on one image."""

    shape: Result
    """The result that holds the geometry."""
    results: list[Result]

    @property
    def image_tag(self) -> str:
        return str(self.shape.get("to_name"))

    @property
    def image_index(self) -> str:
        return str(self.shape.get("item_index") or 0)

    @property
    def is_rectangle(self) -> bool:
        return self.shape["type"] in RECTANGLE_TYPES or "height" in self.shape["value"]

    @property
    def is_point(self) -> bool:
        return self.tool == "keypoint"

    @property
    def tool(self) -> str:
        """The drawing tool's tag in lower case."""
        return RECTANGLE if self.is_rectangle else _get_tool(self.shape)

    def is_on(self, source: ImageSource) -> bool:
        return (self.image_tag, self.image_index) == (source.image_tag, str(source.item_index or 0))

    def get_label_keys(self, labels_only: bool = False) -> list[LabelKey]:
        """Return the region's labels. `labels_only` omits per-region choices, taxonomies and bare rectangles."""
        types = [name for name in REGION_TYPES if name.endswith("labels") or not labels_only]
        return [key for result in self.results if result.get("type") in types for key in get_label_keys(result)]


def filter_region_results(results: Sequence[object], with_outlines: bool = False) -> list[Result]:
    """Return the results that `read_boxes` can use, in the form to store.

    Masks and outlines are replaced by their extent and, if `with_outlines` is true, by their decoded form.
    """
    region_results = [result for result in results if isinstance(result, dict) and result.get("type") in REGION_TYPES]
    return [_reduce_outline(result, with_outlines) for result in region_results]


def group_regions(results: object) -> list[Region]:
    """Group an annotation's `result` list into regions, in order. Results that belong to no shape are omitted."""
    groups: dict[object, list[Result]] = {}
    for index, result in enumerate(results if isinstance(results, list | tuple) else []):
        if isinstance(result, dict) and isinstance(result.get("value"), dict):
            key = (str(result.get("to_name")), str(result.get("item_index") or 0), str(result.get("id")))
            # A shape and its label share an id. Imported shapes that include a label may share one by accident.
            is_labeled_shape = result.get("type") in SHAPE_TYPES and result["type"].endswith("labels")
            is_repeated = is_labeled_shape and any(other.get("type") == result["type"] for other in groups.get(key, []))
            is_separate = is_repeated or not result.get("id")
            groups.setdefault(index if is_separate else key, []).append(result)
    return [Region(shape, group) for group in groups.values() if (shape := _find_shape(group))]


def read_boxes(results: Sequence[Result], config: LabelConfig, source: ImageSource, size: Size) -> BoxReading:
    """Read the boxes on one of a task's images, and count the excluded regions.

    Another shape with the label of a box class is read as its extent, unless a rectangle marks the same object.
    Other shapes with other labels are neither read nor counted, nor are points, which clicks can leave behind. Rotated
    boxes keep their outline, and so do polygons and masks if the config has a tool for them.
    """
    extents_px = []
    classes = []
    rectangle_flags = []
    outlines = []
    excluded = Counter[ExclusionReason]()
    for region in group_regions(results):
        if not region.is_on(source) or region.is_point:
            continue
        if (class_index := find_class_index(region, config)) is None:
            if region.tool in config.tools | {RECTANGLE}:
                excluded[_get_label_exclusion(region, config)] += 1
        elif (extent := compute_extent(region.shape, size)) is None:
            excluded[ExclusionReason.NO_EXTENT] += 1
        else:
            try:
                outlines.append(_read_outline(region, size) if region.is_rectangle or config.has_outline_tool else None)
            except READ_ERRORS:
                excluded[ExclusionReason.MALFORMED_OUTLINE] += 1
                continue
            extents_px.append(np.clip(extent, 0, 100) * np.tile(size, 2) / 100)
            classes.append(class_index)
            rectangle_flags.append(region.is_rectangle)
    boxes = Boxes.from_classes(extents_px, classes, len(config.labels))
    is_rectangle = np.array(rectangle_flags, bool)
    is_kept = (boxes.wh_px > 0).all(axis=1)
    excluded[ExclusionReason.NO_AREA] = int((~is_kept).sum())
    other_shapes = boxes[~is_rectangle]
    rectangles = boxes[is_rectangle]
    is_same_class = other_shapes.class_scores @ rectangles.class_scores.T  # the scores are one-hot
    overlaps = compute_iou_matrix(other_shapes, rectangles) * is_same_class
    is_kept[~is_rectangle] &= overlaps.max(axis=1, initial=0) < SAME_OBJECT_IOU
    kept_boxes = attach_outlines(boxes[is_kept], list(compress(outlines, is_kept)), size)
    return BoxReading(kept_boxes, +excluded)  # the unary plus drops zero counts


def find_class_index(region: Region, config: LabelConfig) -> int | None:
    """Return the index in `config.labels` of the region's class, or None if it has no label of a box class."""
    keys = [(str(control), stored) for control, stored in region.get_label_keys()]
    class_indices = [config.class_indices[key] for key in keys if key in config.class_indices]
    if not class_indices and not region.is_rectangle:
        label_keys = region.get_label_keys(labels_only=True)
        names = [config.get_label_value(str(control), stored) for control, stored in label_keys]
        class_indices = [config.class_indices_by_name[name] for name in names if name in config.class_indices_by_name]
    return class_indices[0] if class_indices else None


def write_regions(
    boxes: Boxes, bindings: Sequence[LabelBinding | None], source: ImageSource, size: Size, id_prefix: str
) -> list[Result]:
    """Return `boxes` as the results of a prediction on the image `source`, whose width and height are `size`.

    `bindings` has an entry per class. Boxes of a class whose entry is None are omitted.
    """
    boxes = boxes.clip_to(size)
    results = []
    for index, (class_index, confidence) in enumerate(zip(boxes.classes, boxes.confidences, strict=True)):
        binding = bindings[class_index]
        if binding is None:
            continue
        outline = get_outline(boxes, index)
        binding = binding.select_for_shape(outline.shape if outline else Shape.BOX)
        geometry = CODECS[binding.tool].write(boxes.xyxy_px[index], outline, size)
        fields: Result = {
            "id": f"{id_prefix}-{index}",
            "to_name": source.image_tag,
            "original_width": size[0],
            "original_height": size[1],
            "image_rotation": 0,
            "score": round(float(confidence), 3),
        }
        if source.item_index is not None:
            fields["item_index"] = source.item_index
        if binding.tool_control:
            results.append(fields | {"from_name": binding.tool_control, "type": binding.tool, "value": geometry})
        stored = list(binding.path) or binding.stored
        value = geometry if stored is None else {**geometry, binding.control_type: [stored]}
        results.append(fields | {"from_name": binding.control, "type": binding.control_type, "value": value})
    return results


def get_bindings(labels: Sequence[Label], config: LabelConfig, source: ImageSource) -> list[LabelBinding | None]:
    """Return the binding of each of `labels` on the image `source`, or None where the config has none.

    Labels are matched by name, since the config may have changed after a model was trained on them.
    """
    by_name = {binding.label.name: binding for binding in config.bindings if binding.image_tag == source.image_tag}
    return [by_name.get(label.name) for label in labels]


def get_label_keys(result: Result) -> list[LabelKey]:
    """Return the labels that `result` holds. A path is joined by PATH_SEPARATOR, and the deepest comes first."""
    if result.get("type") == "rectangle":
        return [(result.get("from_name"), None)]
    stored = result["value"].get(str(result.get("type"))) or []
    items = stored if isinstance(stored, list) else [stored]
    paths = [item if isinstance(item, list) else [item] for item in items]
    deepest_first = sorted(filter(None, paths), key=len, reverse=True)
    return [(result.get("from_name"), PATH_SEPARATOR.join(map(str, path))) for path in deepest_first]


def _find_shape(results: list[Result]) -> Result | None:
    """Return the result that holds the geometry.

    Without a tool's result, that can be an imported `labels` result, which the editor displays too.
    """
    geometry_keys = {"height", "radiusX", EXTENT_KEY, *OUTLINE_KEYS}
    shapes = [result for result in results if result.get("type") in SHAPE_TYPES]
    shapes += [result for result in results if result.get("type") == "labels" and geometry_keys & set(result["value"])]
    return shapes[0] if shapes else None


def _get_label_exclusion(region: Region, config: LabelConfig) -> ExclusionReason:
    controls = [binding.control for binding in config.bindings]
    keys = region.get_label_keys(labels_only=True) or [key for key in region.get_label_keys() if key[0] in controls]
    return ExclusionReason.UNKNOWN_LABEL if any(stored for _, stored in keys) else ExclusionReason.NO_LABEL


def _get_tool(result: Result) -> str:
    return str(result.get("type")).removesuffix("labels")


def _read_outline(region: Region, size: Size) -> Outline | None:
    """Raise one of READ_ERRORS if the outline is malformed."""
    value = region.shape["value"]
    if STORED_OUTLINE_KEY in value:
        stored = value[STORED_OUTLINE_KEY]
        return Mask(tuple(stored["size"]), stored["counts"]) if "counts" in stored else Polygon(np.array(stored))
    if EXTENT_KEY in value or region.tool not in CODECS:
        return None
    return CODECS[region.tool].read(region.shape, size)


def _reduce_outline(result: Result, with_outlines: bool) -> Result:
    """Return `result` with its mask or outline in the form to store."""
    value = result.get("value")
    if not isinstance(value, dict):
        return result
    if STORED_OUTLINE_KEY in value:  # a stored outline is trusted, so it must not come from an annotation
        value = {key: item for key, item in value.items() if key != STORED_OUTLINE_KEY}
        result = result | {"value": value}
    if not any(key in value for key in OUTLINE_KEYS):
        return result
    if "rle" in value and not (result.get("original_width") and result.get("original_height")):
        return result  # decoding needs the image's width, which only `read_boxes` has
    reduced = {key: item for key, item in value.items() if key not in OUTLINE_KEYS}
    reduced[EXTENT_KEY] = compute_extent(result)
    if with_outlines and _get_tool(result) in CODECS:
        reduced[STORED_OUTLINE_KEY] = _format_stored_outline(result)
    return result | {"value": reduced}


def _format_stored_outline(result: Result) -> object:
    try:
        outline = CODECS[_get_tool(result)].read(result, None)
    except READ_ERRORS:
        return None
    if isinstance(outline, Mask):
        return {"size": outline.size, "counts": outline.counts}
    return outline and outline.points_normalized.round(6).tolist()
