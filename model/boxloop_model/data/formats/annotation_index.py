"""The parsed annotations of a data set directory, and their conversion to a data set."""

from collections import Counter
from collections.abc import Iterable, Sequence
from dataclasses import dataclass, field
from pathlib import Path

from boxloop_model.data.boxes import Array, Boxes, Size
from boxloop_model.data.dataset import (
    Dataset,
    Label,
    check_dataset_size,
    check_unreadable_fraction,
    create_labeled_image,
)
from boxloop_model.data.exclusions import ExclusionReason, ExclusionReport
from boxloop_model.data.formats.names import SPLIT_BY_NAME, Split
from boxloop_model.data.image_lookup import ImageFinder, ImageMatch, ImageReference, get_coordinate_size
from boxloop_model.data.outlined_boxes import attach_outlines
from boxloop_model.data.outlines import Polygon
from boxloop_model.errors import BoxloopError, ImageError
from boxloop_model.utils.progress import ProgressCallback, Stage, ignore_progress, track_progress

NORMALIZED_SIZE = (1, 1)


@dataclass(eq=False)
class ImageAnnotation:
    """The annotation of one image, which has not been looked up yet."""

    name: str
    """Identifies the annotation in messages."""
    image_paths: Sequence[str]
    """The image's possible paths below the image directory, in order of precedence. They may lack the extension."""
    xyxy: Array
    """Shape (boxes, 4). In pixels, unless the index is normalized."""
    class_names: Sequence[str]
    """One per box."""
    vertices_normalized: Sequence[Array | None] = ()
    """One per box, or empty for a format without outlines. Each has the shape (vertices, 2)."""
    splits: set[Split] = field(default_factory=set)
    stated_size: Size | None = None
    excluded: Counter[ExclusionReason] = field(default_factory=Counter)
    has_file: bool = True
    """False for an image that belongs to a split but has no annotation file, and so has no objects."""
    is_predicted: bool = False
    """True if boxloop wrote it and marked it as model-labelled."""


@dataclass(frozen=True)
class AnnotationIndex:
    """All annotations of a data set, in all its splits."""

    root: Path
    format_name: str
    class_names: Sequence[str]
    annotations: Sequence[ImageAnnotation]
    is_normalized: bool
    """True if the coordinates are fractions of the image's size."""
    notices: Sequence[str] = ()

    def find_split(self, preferred_splits: Iterable[Split]) -> Split:
        """Return the first of `preferred_splits` that has images, else Split.ALL."""
        return next((split for split in preferred_splits if self.select(split)), Split.ALL)

    def select(self, split: Split) -> list[ImageAnnotation]:
        return [annotation for annotation in self.annotations if split == Split.ALL or split in annotation.splits]

    def read_dataset(
        self,
        split: Split,
        image_directory: Path | None = None,
        report_progress: ProgressCallback = ignore_progress,
        with_outlines: bool = False,
    ) -> Dataset:
        """Look up the images of `split` below `image_directory` or else the root, and decode each once."""
        if not (annotations := self.select(split)):
            available = ", ".join(other for other in Split if self.select(other))
            raise BoxloopError(f"{self.root} has no images in the split {split}. Give one of {available} as --split.")
        class_by_name = {name: index for index, name in enumerate(dict.fromkeys(self.class_names))}
        box_count = sum(len(annotation.xyxy) for annotation in annotations)
        check_dataset_size(self.root, len(annotations), len(class_by_name), box_count)
        exclusions = ExclusionReport(notices=self._list_notices(split, annotations))
        exclusions.add_predicted_notice(sum(annotation.is_predicted for annotation in annotations))
        matches = _find_images(annotations, image_directory or self.root)
        exclusions.image_errors += [str(match) for match in matches if isinstance(match, ImageError)]
        check_unreadable_fraction(self.root, exclusions.image_errors, len(annotations))
        examples = []
        steps = track_progress(annotations, Stage.READING_IMAGES, report_progress)
        for annotation, match in zip(steps, matches, strict=True):
            if isinstance(match, ImageError):
                continue
            try:
                size = get_coordinate_size(annotation.stated_size, match, self.format_name, is_from_label_studio=False)
                match.image.read()
            except (ImageError, OSError) as error:
                exclusions.image_errors.append(f"{annotation.name}: {error}")
                continue
            exclusions.counts += annotation.excluded
            classes = [class_by_name[name] for name in annotation.class_names]
            boxes = Boxes.from_classes(annotation.xyxy, classes, len(class_by_name))
            coordinate_size = NORMALIZED_SIZE if self.is_normalized else size
            if with_outlines and annotation.vertices_normalized:
                boxes = _attach_polygons(boxes, annotation, coordinate_size, exclusions)
            examples.append(create_labeled_image(match.path.name, match.image, boxes, coordinate_size, exclusions))
        check_unreadable_fraction(self.root, exclusions.image_errors, len(annotations))
        return Dataset([Label(name) for name in class_by_name], examples, exclusions)

    def _list_notices(self, split: Split, annotations: Sequence[ImageAnnotation]) -> list[str]:
        notices = list(self.notices)
        if len(annotations) < len(self.annotations):
            notices.append(f"Read the split {split}: {len(annotations)} of {len(self.annotations)} images.")
        if missing_count := sum(not annotation.has_file for annotation in annotations):
            notices.append(f"{missing_count} images have no label file, and count as images without objects.")
        return notices


def find_directory_splits(relative_path: Path) -> set[Split]:
    """Return the split that the outermost such directory of the file at `relative_path` is named after, if any."""
    names = [name.lower() for name in relative_path.parent.parts if name.lower() in SPLIT_BY_NAME]
    return {SPLIT_BY_NAME[name] for name in names[:1]}


def _attach_polygons(boxes: Boxes, annotation: ImageAnnotation, size: Size, exclusions: ExclusionReport) -> Boxes:
    """Return `boxes` with their outlines, without the objects whose outline is over a limit."""
    polygons_by_index = {}
    for index, vertices in enumerate(annotation.vertices_normalized):
        try:
            polygons_by_index[index] = None if vertices is None else Polygon(vertices)
        except ValueError:
            exclusions.counts[ExclusionReason.MALFORMED_OUTLINE] += 1
            exclusions.malformed_sources.append(annotation.name)
    return attach_outlines(boxes[list(polygons_by_index)], list(polygons_by_index.values()), size)


def _find_images(annotations: Sequence[ImageAnnotation], image_directory: Path) -> list[ImageMatch | ImageError]:
    """Return the first match of each annotation's paths, or else the error for its first path.

    A later path cannot take the image that another annotation has matched with an earlier one.
    """
    finder = ImageFinder(image_directory)
    results: dict[ImageAnnotation, ImageMatch | ImageError] = {}
    for attempt in range(max(len(annotation.image_paths) for annotation in annotations)):
        used_paths = {result.path for result in results.values() if isinstance(result, ImageMatch)}
        pending = [
            annotation
            for annotation in annotations
            if attempt < len(annotation.image_paths) and not isinstance(results.get(annotation), ImageMatch)
        ]
        references = [
            ImageReference(annotation.name, annotation.image_paths[attempt], annotation.stated_size, is_file_path=True)
            for annotation in pending
        ]
        for annotation, result in zip(pending, finder.find_all(references), strict=True):
            if attempt == 0 or (isinstance(result, ImageMatch) and result.path not in used_paths):
                results[annotation] = result
    return [results[annotation] for annotation in annotations]
