"""Decides whether a path is a YOLO or a Pascal VOC data set, and reads it."""

import os
from pathlib import Path

from boxloop_model.data.formats.annotation_index import AnnotationIndex
from boxloop_model.data.formats.voc_reader import read_voc_index
from boxloop_model.data.formats.yolo_config import (
    CLASS_LIST_PATTERNS,
    CONFIG_PATTERNS,
    CONFIG_SUFFIXES,
    STANDARD_CONFIG_FILES,
    find_config_file,
    read_yolo_config,
)
from boxloop_model.data.formats.yolo_reader import LABEL_DIRECTORY, read_yolo_index
from boxloop_model.errors import BoxloopError

MAX_PARENT_LEVELS = 2
"""The directory of one split, such as labels/val, is this far below the file that names the classes."""


class UnknownFormatError(BoxloopError):
    """A directory holds neither format."""


def is_directory_format(path: Path) -> bool:
    """Return whether `read_annotation_index` applies to `path`: a directory, or the config file of a YOLO data set."""
    return path.is_dir() or path.suffix.lower() in CONFIG_SUFFIXES


def read_annotation_index(path: Path) -> AnnotationIndex:
    """Parse all annotations at `path`. No image is read."""
    if not path.is_dir():
        return read_yolo_index(path.parent, read_yolo_config(path))
    config_file = find_config_file(path, STANDARD_CONFIG_FILES)
    if config_file is None and (voc_index := read_voc_index(path)):
        return voc_index
    config_file = (
        config_file
        or find_config_file(path, CONFIG_PATTERNS + CLASS_LIST_PATTERNS)
        or find_config_file(path / LABEL_DIRECTORY, CLASS_LIST_PATTERNS)
    )
    if config_file:
        return read_yolo_index(path, read_yolo_config(config_file))
    for parent in Path(os.path.abspath(path)).parents[:MAX_PARENT_LEVELS]:  # noqa: PTH100 - links stay unresolved
        if config_file := find_config_file(parent, STANDARD_CONFIG_FILES + CLASS_LIST_PATTERNS):
            return read_yolo_index(parent, read_yolo_config(config_file), label_directory=path)
    raise UnknownFormatError(
        f"{path} is neither a YOLO data set, which needs data.yaml or classes.txt, nor a Pascal VOC one, which has XML "
        "files. For COCO or a Label Studio export, give the JSON file."
    )
