"""Writes a YOLO or Pascal VOC data set, with its images and a training and a validation split."""

import io
import re
from collections.abc import Callable, Sequence
from dataclasses import dataclass
from itertools import compress
from pathlib import Path
from typing import Any, NamedTuple

import yaml

from boxloop_model.data.class_shapes import select_shapes
from boxloop_model.data.dataset import Label, LabeledImage
from boxloop_model.data.file_names import assign_stems
from boxloop_model.data.formats import voc_reader, yolo_reader
from boxloop_model.data.formats.names import PREDICTED_DESCRIPTION, DatasetFormat, Split
from boxloop_model.data.formats.voc_annotation import format_voc_annotation
from boxloop_model.data.formats.yolo_config import CONFIG_FILE
from boxloop_model.data.formats.yolo_labels import format_yolo_labels, format_yolo_vertices
from boxloop_model.data.holdout import select_holdout
from boxloop_model.data.image_decoding import decode_image, read_image_format, read_orientation
from boxloop_model.data.images import get_image_suffix
from boxloop_model.data.near_duplicates import compute_signatures, find_near_duplicates
from boxloop_model.data.shapes import Shape
from boxloop_model.errors import BoxloopError
from boxloop_model.utils.files import write_atomically
from boxloop_model.utils.progress import ProgressCallback, Stage, ignore_progress, track_progress

ANNOTATED_DESCRIPTION = "Label Studio"
JPEG_QUALITY = 95
INVALID_XML_CHARACTERS = re.compile(r"[\x00-\x1f\ud800-\udfff\ufffe\uffff]")


@dataclass(frozen=True)
class OutputImage:
    file_name: str
    """The preferred relative path. Writers change it where it is unsafe or repeated."""
    example: LabeledImage
    read_content: Callable[[], bytes]
    """Returns the image's file."""
    is_predicted: bool = False
    """True if a model made the boxes."""

    def to_coco_fields(self) -> dict[str, Any]:
        """Return the image's entry in a COCO file, without its id."""
        width, height = self.example.image.size
        fields = {"file_name": self.file_name, "width": width, "height": height}
        return fields | {"model_labelled": True} if self.is_predicted else fields


class _DatasetSplits(NamedTuple):
    images_by_stem: dict[Split, dict[str, OutputImage]]
    messages: list[str]


def write_yolo_dataset(
    directory: Path,
    labels: Sequence[Label],
    images: Sequence[OutputImage],
    report_progress: ProgressCallback = ignore_progress,
) -> list[str]:
    """Write the layout of Ultralytics, and return messages for the user."""
    # Ultralytics finds a label file by replacing the last "images" in the image's path.
    splits = _split_images(images, report_progress, reserved_directory=yolo_reader.IMAGE_DIRECTORY)
    shapes = select_shapes(labels, (image.example for image in images))
    # Ultralytics does not accept boxes and vertices in one data set.
    format_labels = format_yolo_labels if set(shapes) <= {Shape.BOX} else format_yolo_vertices
    predicted_paths = []
    for split, images_by_stem in splits.images_by_stem.items():
        for stem in track_progress(list(images_by_stem), f"{Stage.WRITING_IMAGES} ({split})", report_progress):
            image = images_by_stem[stem]
            image_path = _write_image(image, directory, f"{yolo_reader.IMAGE_DIRECTORY}/{split}/{stem}")
            text = format_labels(image.example.boxes, image.example.image.size)
            label_path = directory / yolo_reader.LABEL_DIRECTORY / split / f"{stem}{yolo_reader.LABEL_SUFFIX}"
            write_atomically(label_path, text.encode(), durable=False)
            if image.is_predicted:
                predicted_paths.append(image_path)
    if predicted_paths:
        _write_lines(directory / yolo_reader.PREDICTED_LIST_FILE, predicted_paths)
    messages = splits.messages
    validation_split = Split.VALIDATION
    if not splits.images_by_stem[Split.VALIDATION]:
        validation_split = Split.TRAIN
        messages = [*messages, f"Ultralytics requires a validation split, so {CONFIG_FILE} names the training images."]
    # Without the key `path`, the splits are relative to the file, so that the directory can be moved.
    config = {
        "train": f"{yolo_reader.IMAGE_DIRECTORY}/{Split.TRAIN}",
        "val": f"{yolo_reader.IMAGE_DIRECTORY}/{validation_split}",
        "names": {index: label.name for index, label in enumerate(labels)},
    }
    write_atomically(directory / CONFIG_FILE, yaml.safe_dump(config, allow_unicode=True, sort_keys=False).encode())
    return messages


def write_voc_dataset(
    directory: Path,
    labels: Sequence[Label],
    images: Sequence[OutputImage],
    report_progress: ProgressCallback = ignore_progress,
) -> list[str]:
    """Write the layout of the VOC challenge with CVAT's label map, and return messages for the user."""
    if invalid_names := [label.name for label in labels if INVALID_XML_CHARACTERS.search(label.name)]:
        raise BoxloopError(f"XML cannot hold the class name {invalid_names[0]!r}. Rename it, or use another --format.")
    splits = _split_images(images, report_progress)
    for split, images_by_stem in splits.images_by_stem.items():
        for stem in track_progress(list(images_by_stem), f"{Stage.WRITING_IMAGES} ({split})", report_progress):
            image = images_by_stem[stem]
            file_name = _write_image(image, directory / voc_reader.IMAGE_DIRECTORY, stem)
            source = PREDICTED_DESCRIPTION if image.is_predicted else ANNOTATED_DESCRIPTION
            content = format_voc_annotation(file_name, image.example.image.size, image.example.boxes, labels, source)
            write_atomically(directory / voc_reader.ANNOTATION_DIRECTORY / f"{stem}.xml", content, durable=False)
        if images_by_stem:
            _write_lines(directory / voc_reader.SPLIT_DIRECTORY / f"{split}.txt", list(images_by_stem))
    _write_lines(directory / voc_reader.LABEL_MAP_FILE, [f"{label.name}:::" for label in labels])
    return splits.messages


DIRECTORY_WRITERS = {DatasetFormat.YOLO: write_yolo_dataset, DatasetFormat.VOC: write_voc_dataset}


def _split_images(
    images: Sequence[OutputImage], report_progress: ProgressCallback, reserved_directory: str = ""
) -> _DatasetSplits:
    """Beside annotated images, predicted ones only train, and those that resemble a validation image are excluded."""
    if not images:
        raise BoxloopError("There are no images to write. Annotate some, or correct those that cannot be read.")
    by_stem = dict(zip(assign_stems([image.file_name for image in images], reserved_directory), images, strict=True))
    candidates = {stem: image for stem, image in by_stem.items() if not image.is_predicted} or by_stem
    additions = {stem: image for stem, image in by_stem.items() if stem not in candidates}
    holdout = select_holdout([image.example for image in candidates.values()], report_progress)
    signatures = compute_signatures([image.example.image for image in additions.values()], report_progress)
    is_excluded = find_near_duplicates(signatures, holdout.signatures[holdout.is_held_out], holdout.min_similarity)
    validation = dict(compress(candidates.items(), holdout.is_held_out))
    train = dict(compress(candidates.items(), ~holdout.is_held_out)) | dict(compress(additions.items(), ~is_excluded))
    messages = [f"Split into {len(train)} training and {len(validation)} validation images.", *holdout.list_warnings()]
    if is_excluded.any():
        messages.append(f"Left out {is_excluded.sum()} model-labelled near-duplicates of validation images.")
    return _DatasetSplits({Split.TRAIN: train, Split.VALIDATION: validation}, messages)


def _write_image(image: OutputImage, directory: Path, stem: str) -> str:
    """Write a file that every tool decodes to the pixels that the boxes refer to, and return its relative path."""
    content = image.read_content()
    image_format = read_image_format(content)
    if image_format not in ("JPEG", "PNG") or read_orientation(content) != 1:
        buffer = io.BytesIO()
        decode_image(content).save(buffer, "JPEG" if image_format == "JPEG" else "PNG", quality=JPEG_QUALITY)
        content = buffer.getvalue()
    file_name = stem + get_image_suffix(content)
    write_atomically(directory / file_name, content, durable=False)
    return file_name


def _write_lines(path: Path, lines: Sequence[str]) -> None:
    write_atomically(path, "".join(f"{line}\n" for line in lines).encode())
