"""Classes, labeled images and data sets, with the limits that all readers of annotation files share."""

from collections.abc import Sequence
from dataclasses import dataclass, field
from functools import cached_property
from pathlib import Path
from typing import Annotated

from pydantic import Field, with_config

from boxloop_model.data.boxes import Boxes, Size
from boxloop_model.data.exclusions import ExclusionReason, ExclusionReport
from boxloop_model.data.images import LazyImage, compute_content_hash
from boxloop_model.data.outlined_boxes import list_outlines
from boxloop_model.data.shapes import Shape
from boxloop_model.errors import BoxloopError, ImageError
from boxloop_model.utils.stored_keys import ALIAS_CONFIG, store_as

MAX_IMAGE_COUNT = 1_000_000
MAX_CLASS_COUNT = 20_000
MAX_SCORE_COUNT = 250_000_000
"""The limit for boxes times classes. `Boxes` holds a float32 for each pair."""
MAX_UNREADABLE_FRACTION = 0.1
REPORTED_ERROR_COUNT = 5


@with_config(ALIAS_CONFIG)
@dataclass(frozen=True)
class Label:
    """One object class."""

    name: str
    pretrained_classes: Annotated[tuple[str, ...], store_as("means")] = ()
    """The names of the pretrained model's classes that map to this label, if they differ from `name`."""
    shape: Annotated[Shape, Field(exclude_if=lambda shape: shape == Shape.BOX)] = Shape.BOX
    """The shape to predict. The annotations of a box class can select another."""


@dataclass(frozen=True, eq=False)
class LabeledImage:
    """An image with its ground truth. Without boxes, it is a negative example."""

    image: LazyImage
    boxes: Boxes
    unannotated_classes: frozenset[int] = frozenset()
    """Indices of the classes that did not exist when the image was annotated. It is no negative for them.

    A class that has a box in the image is annotated, and is removed from this set.
    """
    name: str = ""
    """The image's file name or task, for reports."""

    def __post_init__(self) -> None:
        if self.unannotated_classes:
            classes = frozenset(map(int, self.unannotated_classes)).difference(self.boxes.classes.tolist())
            object.__setattr__(self, "unannotated_classes", classes)

    @cached_property
    def fingerprint(self) -> str:
        """A hash of the pixels, the boxes, their outlines and the unannotated classes."""
        rows = sorted(zip(self.boxes.xyxy_px.round(1).tolist(), self.boxes.classes.tolist(), strict=True))
        suffix = f" {sorted(self.unannotated_classes)}" if self.unannotated_classes else ""
        suffix += "".join(sorted(outline.format_fingerprint() for outline in list_outlines(self.boxes) if outline))
        return compute_content_hash(f"{self.image.key} {rows}{suffix}".encode())


@dataclass(frozen=True)
class Dataset:
    labels: list[Label]
    examples: list[LabeledImage]
    exclusions: ExclusionReport = field(default_factory=ExclusionReport)


def create_labeled_image(
    name: str, image: LazyImage, boxes: Boxes, coordinate_size: Size, exclusions: ExclusionReport
) -> LabeledImage:
    """Scale `boxes` from `coordinate_size` to the image and clip them. Those without an area count as exclusions."""
    clipped = boxes.resize(coordinate_size, image.size).clip_to(image.size)
    if len(clipped) < len(boxes):
        exclusions.counts[ExclusionReason.NO_AREA] += len(boxes) - len(clipped)
    return LabeledImage(image, clipped, name=name)


def check_dataset_size(path: Path, image_count: int, class_count: int, box_count: int) -> None:
    for subject, count, limit in (
        ("images", image_count, MAX_IMAGE_COUNT),
        ("classes", class_count, MAX_CLASS_COUNT),
        ("boxes times classes", box_count * class_count, MAX_SCORE_COUNT),
    ):
        if count > limit:
            raise BoxloopError(f"{path} has {count:,} {subject}, and the limit is {limit:,}. Split the file.")


def check_unreadable_fraction(path: Path, image_errors: Sequence[str | ImageError], image_count: int) -> None:
    """Raise if over a tenth of the images are unreadable. One error is tolerated if another image remains."""
    error_count = len(image_errors)
    tolerated_count = max(MAX_UNREADABLE_FRACTION * image_count, 1 if image_count > 1 else 0)
    if error_count > tolerated_count:
        lines = [f"  {error}" for error in image_errors[:REPORTED_ERROR_COUNT]]
        if error_count > REPORTED_ERROR_COUNT:
            lines.append(f"  and {error_count - REPORTED_ERROR_COUNT} more")
        raise BoxloopError(
            f"{error_count} of the {image_count} images of {path} cannot be used, and the limit is "
            f"{MAX_UNREADABLE_FRACTION:.0%}. Check the image directory, or remove them from the file.\n"
            + "\n".join(lines)
        )
