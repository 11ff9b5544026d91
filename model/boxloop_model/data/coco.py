"""Converts between COCO files and data sets or detections."""

import math
from collections import Counter, defaultdict
from collections.abc import Iterable, Sequence
from pathlib import Path
from typing import Any, NamedTuple

import msgspec
import numpy as np

from boxloop_model.data.boxes import Array, Boxes, Size, create_rotation_matrix, scale_xyxy
from boxloop_model.data.coco_schema import (
    JSON_NULL,
    CocoAnnotation,
    CocoFile,
    CocoImage,
    Coordinate,
    CvatAttributes,
    Id,
)
from boxloop_model.data.coco_segmentation import read_segmentation
from boxloop_model.data.dataset import (
    Dataset,
    Label,
    check_dataset_size,
    check_unreadable_fraction,
    create_labeled_image,
)
from boxloop_model.data.exclusions import ExclusionReason, ExclusionReport
from boxloop_model.data.extents import Xyxy, compute_polygon_extent, compute_rotated_extent
from boxloop_model.data.image_lookup import ImageFinder, ImageReference, get_coordinate_size
from boxloop_model.data.images import LazyImage
from boxloop_model.data.outlined_boxes import OutlinedBoxes, attach_outlines, get_outline, rasterize_object
from boxloop_model.data.outlines import Mask, Outline, Polygon, get_corners
from boxloop_model.data.shapes import Shape
from boxloop_model.errors import BoxloopError, ImageError
from boxloop_model.utils.json_files import SchemaError, decode_value, read_json_file
from boxloop_model.utils.progress import ProgressCallback, Stage, ignore_progress, track_progress

MIN_RESULT_SCORE = 0.005
RESULT_SCORE_DECIMALS = 5
RESULT_COORDINATE_DECIMALS = 2


class LocatedImage(NamedTuple):
    entry: CocoImage
    path: Path
    image: LazyImage
    coordinate_size: Size
    """The size that the entry's boxes refer to. The image on disk may have been scaled since."""


class _CocoObject(NamedTuple):
    xyxy_px: Xyxy
    outline: Outline | None


def read_coco(path: Path) -> CocoFile:
    """Parse a COCO file, and check its size and its ids. No image is read."""
    try:
        coco = read_json_file(path, CocoFile)
    except SchemaError as error:
        raise BoxloopError(
            f"{path} cannot be read as a COCO file ({error}). "
            "The format is a JSON object with the lists images, categories and annotations."
        ) from error
    check_dataset_size(path, len(coco.images), len(coco.categories), box_count=0)
    image_ids = _collect_unique_ids(path, "image", (image.id for image in coco.images))
    category_ids = _collect_unique_ids(path, "category", (category.id for category in coco.categories))
    for index, annotation in enumerate(coco.annotations):
        if annotation.bbox and not annotation.bbox.has_valid_length:
            raise BoxloopError(f"{path}: annotations.{index}.bbox must have 4 values: x, y, width and height.")
        for kind, value, known_ids in (
            ("image", annotation.image_id, image_ids),
            ("category", annotation.category_id, category_ids),
        ):
            if str(value) not in known_ids:
                raise BoxloopError(
                    f"{path}: annotations.{index} names {kind} {value}, which the file does not list. "
                    f"Add the {kind} or remove the annotation."
                )
    return coco


def read_coco_dataset(
    path: Path, image_directory: Path, report_progress: ProgressCallback = ignore_progress, with_outlines: bool = False
) -> Dataset:
    """Read a COCO file and decode each image once, so that an unreadable one is excluded before training."""
    coco = read_coco(path)
    if not (categories := coco.list_class_categories()):
        raise BoxloopError(f"{path} lists no categories. Add the labels to learn.")
    class_names = list(dict.fromkeys(category.name for category in categories))
    check_dataset_size(path, len(coco.images), len(class_names), len(coco.annotations))
    class_by_name = {name: index for index, name in enumerate(class_names)}
    class_by_id = {str(category.id): class_by_name[category.name] for category in categories}
    annotations_by_image = defaultdict(list)
    for annotation in coco.annotations:
        annotations_by_image[str(annotation.image_id)].append(annotation)

    exclusions = ExclusionReport()
    exclusions.add_predicted_notice(sum(image.model_labelled for image in coco.images))
    located_images = locate_images(coco, image_directory, exclusions)
    check_unreadable_fraction(path, exclusions.image_errors, len(coco.images))
    is_from_label_studio = coco.is_from_label_studio
    examples = []
    for located in track_progress(located_images, Stage.READING_IMAGES, report_progress):
        try:
            located.image.read()
        except ImageError as error:
            exclusions.image_errors.append(f"image {located.entry.id}: {error}")
            continue
        objects = []
        classes = []
        for annotation in annotations_by_image[str(located.entry.id)]:
            reading = _read_object(annotation, located, is_from_label_studio, with_outlines)
            if isinstance(reading, ExclusionReason):
                exclusions.counts[reading] += 1
                if reading == ExclusionReason.MALFORMED_OUTLINE:
                    exclusions.malformed_sources.append(f"image {located.entry.id}")
            else:
                objects.append(reading)
                classes.append(class_by_id[str(annotation.category_id)])
        boxes = Boxes.from_classes([each.xyxy_px for each in objects], classes, len(class_names))
        boxes = attach_outlines(boxes, [each.outline for each in objects], located.coordinate_size)
        examples.append(
            create_labeled_image(located.path.name, located.image, boxes, located.coordinate_size, exclusions)
        )
    check_unreadable_fraction(path, exclusions.image_errors, len(coco.images))
    return Dataset([Label(name) for name in class_names], examples, exclusions)


def locate_images(coco: CocoFile, image_directory: Path, exclusions: ExclusionReport) -> list[LocatedImage]:
    """Return the images that are found and have the stated aspect ratio. Add the others to `exclusions`."""
    references = [
        ImageReference(f"image {image.id}", image.file_name, image.stated_size, is_file_path=True)
        for image in coco.images
    ]
    is_from_label_studio = coco.is_from_label_studio
    located_images = []
    for image, match in zip(coco.images, ImageFinder(image_directory).find_all(references), strict=True):
        if isinstance(match, ImageError):
            exclusions.image_errors.append(str(match))
            continue
        try:
            size = get_coordinate_size(image.stated_size, match, "COCO", is_from_label_studio)
        except (ImageError, OSError) as error:
            exclusions.image_errors.append(f"image {image.id}: {error}")
        else:
            located_images.append(LocatedImage(image, match.path, match.image, size))
    return located_images


def to_result_xywh(boxes: Boxes) -> Array:
    """Return x, y, width and height in pixels, rounded as in a result file, shape (boxes, 4)."""
    return np.hstack([boxes.xyxy_px[:, :2], boxes.wh_px]).astype(float).round(RESULT_COORDINATE_DECIMALS)


def to_result_scores(boxes: Boxes) -> Array:
    """Return the class scores, rounded as in a result file, shape (boxes, classes)."""
    return boxes.class_scores.astype(float).round(RESULT_SCORE_DECIMALS)


def to_coco_results(boxes: Boxes, image_id: Id, category_ids: Sequence[Id | None]) -> list[dict[str, Any]]:
    """Return a COCO result for each box and each class for which it scores at least MIN_RESULT_SCORE.

    `category_ids` has one id per class. Classes with the id None are omitted. Outlines become compressed RLE.
    """
    xywh_px = to_result_xywh(boxes).tolist()
    scores = to_result_scores(boxes)
    return [
        {
            "image_id": image_id,
            "category_id": category_ids[class_index],
            "bbox": xywh_px[box_index],
            "score": scores.item(box_index, class_index),
            **_format_segmentation(boxes, box_index),
        }
        for box_index, class_index in np.argwhere(scores >= MIN_RESULT_SCORE).tolist()
        if category_ids[class_index] is not None
    ]


def to_coco_file(
    description: str, labels: Sequence[Label], images: Sequence[tuple[dict[str, Any], Boxes]]
) -> dict[str, Any]:
    """Return the JSON data of a COCO file in which each box has its top class. All ids count from 1.

    `images` holds for each image the fields of its COCO entry, without the id, and its boxes.
    """
    category_ids = range(1, len(labels) + 1)
    image_entries = []
    results = []
    for image_id, (fields, boxes) in enumerate(images, 1):
        image_entries.append({"id": image_id, **fields})
        boxes = boxes.scale_scores(np.arange(len(labels)) == boxes.classes[:, None])
        for index in range(len(boxes)):
            results += _to_annotations(boxes[[index]], image_id, category_ids)
    annotations = [{"id": annotation_id, **result, "iscrowd": 0} for annotation_id, result in enumerate(results, 1)]
    return {
        "info": {"description": description},
        "images": image_entries,
        "categories": [{"id": category_id, "name": label.name} for category_id, label in enumerate(labels, 1)],
        "annotations": annotations,
    }


def _to_annotations(box: Boxes, image_id: Id, category_ids: Sequence[Id]) -> list[dict[str, Any]]:
    """Return the annotation of one box, unless its score is too low. A polygon keeps its vertices."""
    outline = get_outline(box, 0)
    results = to_coco_results(box, image_id, category_ids)
    for result in results:
        if outline and isinstance(box, OutlinedBoxes):
            result["area"] = outline.to_mask(box.image_size).area_px
            if isinstance(outline, Polygon):
                points_px = outline.to_pixels(box.image_size).round(RESULT_COORDINATE_DECIMALS)
                result["segmentation"] = [points_px.ravel().tolist()]
        else:
            _, _, width, height = result["bbox"]
            result["area"] = round(width * height, RESULT_COORDINATE_DECIMALS)
            result.pop("segmentation", None)
    return results


def _format_segmentation(boxes: Boxes, index: int) -> dict[str, Any]:
    if not isinstance(boxes, OutlinedBoxes):
        return {}
    return {"segmentation": rasterize_object(boxes, index, boxes.image_size).to_rle()}


def _read_object(
    annotation: CocoAnnotation, located: LocatedImage, is_from_label_studio: bool, with_outlines: bool
) -> _CocoObject | ExclusionReason:
    if annotation.iscrowd:
        return ExclusionReason.CROWD
    try:
        outline = _read_outline(annotation, located) if with_outlines else None
    except ValueError, msgspec.DecodeError:
        return ExclusionReason.MALFORMED_OUTLINE
    if xyxy := _compute_xyxy(annotation):
        xyxy = _rescale_polygon_extent(xyxy, annotation, located) if is_from_label_studio else xyxy
        return _CocoObject(xyxy, outline)
    if isinstance(outline, Mask):
        xyxy = tuple(scale_xyxy(outline.extent_px, np.divide(located.coordinate_size, outline.size)))
        return _CocoObject(xyxy, outline)
    return ExclusionReason.NO_EXTENT


def _read_outline(annotation: CocoAnnotation, located: LocatedImage) -> Outline | None:
    """Return the `segmentation`, else the box that CVAT's attribute rotates, else None."""
    size = located.entry.stated_size or located.coordinate_size
    outline = read_segmentation(annotation.segmentation, size)
    if outline or not annotation.bbox or not (degrees := _read_rotation(annotation)):
        return outline
    x, y, width, height = (value or 0.0 for value in msgspec.structs.astuple(annotation.bbox)[:4])
    rotation = create_rotation_matrix(x + width / 2, y + height / 2, degrees)
    corners_px = get_corners([x, y, x + width, y + height]) @ rotation[:, :2].T + rotation[:, 2]
    return Polygon.from_pixels(corners_px, size, Shape.ROTATED)


def _compute_xyxy(annotation: CocoAnnotation) -> Xyxy | None:
    """Return the axis-aligned extent of `bbox`, or of the polygons if there is no `bbox` or it is all zeros."""
    values = msgspec.structs.astuple(annotation.bbox)[:4] if annotation.bbox else ()
    if not any(values):
        return _read_polygon_extent(annotation)
    x, y, width, height = values
    return compute_rotated_extent((x, y, x + width, y + height), _read_rotation(annotation))


def _rescale_polygon_extent(xyxy: Xyxy, annotation: CocoAnnotation, located: LocatedImage) -> Xyxy:
    """Convert the extent of a polygon from Label Studio to `coordinate_size`. Return that of a rectangle unchanged.

    Label Studio scales polygons by the stated size, and rectangles by the displayed size.
    """
    stated_size = located.entry.stated_size
    if stated_size and _read_polygon_extent(annotation):
        return tuple(scale_xyxy(xyxy, np.divide(located.coordinate_size, stated_size)))
    return xyxy


def _read_rotation(annotation: CocoAnnotation) -> float:
    """Return CVAT's rotation in degrees: 0 if there is none, and NaN if it is not a number."""
    if annotation.attributes is JSON_NULL:
        return 0.0
    try:
        rotation = decode_value(annotation.attributes, CvatAttributes).rotation
        return 0.0 if rotation is None else float(rotation)
    except SchemaError:  # other tools store other structures under this key
        return 0.0
    except ValueError:
        return math.nan


def _read_polygon_extent(annotation: CocoAnnotation) -> Xyxy | None:
    try:
        polygons = decode_value(annotation.segmentation, list[list[Coordinate]])
    except SchemaError:
        return None
    if not any(polygons) or any(len(polygon) % 2 for polygon in polygons):
        return None
    return compute_polygon_extent([value for polygon in polygons for value in polygon])


def _collect_unique_ids(path: Path, kind: str, ids: Iterable[Id]) -> set[str]:
    counts = Counter(map(str, ids))
    if repeated := [value for value, count in counts.items() if count > 1]:
        raise BoxloopError(f"{path} uses the {kind} id {repeated[0]} twice. Give each {kind} its own id.")
    return set(counts)
