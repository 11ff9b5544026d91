"""Finds the label files and images of a YOLO data set, as Ultralytics, Roboflow, CVAT and Label Studio lay them out."""

import os
import unicodedata
from collections import defaultdict
from collections.abc import Iterator
from pathlib import Path

import numpy as np

from boxloop_model.data.dataset import check_dataset_size
from boxloop_model.data.formats.annotation_index import AnnotationIndex, ImageAnnotation, find_directory_splits
from boxloop_model.data.formats.names import SPLIT_BY_NAME, Split
from boxloop_model.data.formats.text_files import MAX_IMAGE_LIST_BYTES, read_lines
from boxloop_model.data.formats.yolo_config import CLASS_LIST_FILE, YoloConfig
from boxloop_model.data.formats.yolo_labels import YoloLabels, read_yolo_labels
from boxloop_model.data.image_lookup import MAX_PATH_CHARACTERS, split_path
from boxloop_model.data.images import IMAGE_SUFFIXES, list_image_files
from boxloop_model.errors import BoxloopError
from boxloop_model.utils.directories import list_files

IMAGE_DIRECTORY = "images"
LABEL_DIRECTORY = "labels"
LABEL_SUFFIX = ".txt"
PREDICTED_LIST_FILE = "model-labelled.txt"
OTHER_TEXT_STEMS = (*SPLIT_BY_NAME, "default", "readme", "license", Path(PREDICTED_LIST_FILE).stem)


def read_yolo_index(root: Path, config: YoloConfig, label_directory: Path | None = None) -> AnnotationIndex:
    """Read the splits that `config` names or, if `label_directory` is given, the label files in and below that."""
    return _YoloReader(root, config).read_index(label_directory)


class _YoloReader:
    """Works on absolute paths. An image is identified by its stem path: its path without the extension."""

    def __init__(self, root: Path, config: YoloConfig) -> None:
        self._config = config
        self._root = _to_absolute(root)
        self._image_paths: dict[str, Path] = {}
        """By key. A stem path stands for an image that is missing or ambiguous."""
        self._label_paths: dict[str, Path] = {}
        self._splits = defaultdict[str, set[Split]](set)
        self._notices: list[str] = []
        predicted_list = self._root / PREDICTED_LIST_FILE
        lines = read_lines(predicted_list, MAX_IMAGE_LIST_BYTES).values() if predicted_list.is_file() else []
        self._predicted_keys = {_compute_key(self._root / line.rpartition(".")[0]) for line in lines}

    def read_index(self, label_directory: Path | None) -> AnnotationIndex:
        if label_directory is None and self._config.locations:
            self._add_splits()
        else:
            self._add_label_directory(_to_absolute(label_directory or self._root))
        if label_directory:
            self._notices.append(f"The class names are those of {self._config.path}.")
        source = label_directory or self._config.path
        if not self._label_paths:
            raise BoxloopError(
                f"{source} leads to no label files. The labels of {IMAGE_DIRECTORY}/NAME.jpg belong in "
                f"{LABEL_DIRECTORY}/NAME.txt. {' '.join(self._notices)}".rstrip()
            )
        class_names = list(self._config.name_by_index.values())
        check_dataset_size(source, len(self._image_paths), len(class_names), box_count=0)
        annotations = [self._read_annotation(key) for key in sorted(self._image_paths)]
        return AnnotationIndex(self._root, "YOLO", class_names, annotations, True, self._notices)

    def _add_splits(self) -> None:
        base_directory = self._root / self._config.base_path.replace("\\", "/")
        for split, locations in self._config.locations.items():
            for location in locations:
                path = self._resolve(location, base_directory)
                if path is None:
                    self._add_missing_location(split, location)
                    continue
                keys = self._add_image_list(path) if path.is_file() else self._add_image_directory(path)
                for key in keys:
                    self._splits[key].add(split)

    def _add_missing_location(self, split: Split, location: str) -> None:
        """Roboflow names all three splits even if some are empty, so only a missing training split is an error."""
        message = f"{self._config.path} names {location!r} for the split {split}, which does not exist."
        if split == Split.TRAIN:
            raise BoxloopError(f"{message} Correct the path.")
        self._notices.append(message)

    def _add_image_directory(self, directory: Path) -> Iterator[str]:
        """Add the images, and the label files without an image, which may be in another image directory."""
        yield from map(self._add_image, list_image_files(directory))
        label_directory = _to_label_directory(directory)
        used_paths = set(self._label_paths.values())
        for path in self._list_label_files(label_directory if label_directory.is_dir() else directory):
            if path not in used_paths:
                yield self._add_label_file(path)

    def _add_image_list(self, list_file: Path) -> Iterator[str]:
        is_image = list_file.suffix.lower() in IMAGE_SUFFIXES
        lines = {1: list_file.name} if is_image else read_lines(list_file, MAX_IMAGE_LIST_BYTES)
        check_dataset_size(list_file, len(lines), class_count=0, box_count=0)
        directories: dict[str, Path | None] = {}
        for number, line in lines.items():
            parent, _, name = line.replace("\\", "/").rpartition("/")
            if Path(name).suffix.lower() not in IMAGE_SUFFIXES:
                raise BoxloopError(f"{list_file}, line {number} is not the path of an image. Correct or remove it.")
            if parent not in directories:
                directories[parent] = self._resolve(parent, list_file.parent)
            yield self._add_image((directories[parent] or self._root / parent) / name)

    def _add_image(self, path: Path) -> str:
        stem_path = path.with_suffix("")
        key = _compute_key(stem_path)
        self._image_paths[key] = path if self._image_paths.get(key, path) == path else stem_path
        for directory in (path.parent, _to_label_directory(path.parent)):
            label_path = directory / f"{path.stem}{LABEL_SUFFIX}"
            if os.path.isfile(label_path):  # noqa: PTH113 - never raises, whatever the name
                self._label_paths[key] = label_path
        return key

    def _add_label_directory(self, directory: Path) -> None:
        """Add the images that have a label file. Nothing says that the others were annotated."""
        paths = self._list_label_files(directory)
        separate_paths = [path for path in paths if LABEL_DIRECTORY in path.relative_to(self._root).parent.parts]
        for path in separate_paths or paths:
            self._splits[self._add_label_file(path)] = find_directory_splits(path.relative_to(directory))

    def _add_label_file(self, path: Path) -> str:
        parent = _replace_last_part(self._to_relative(path.parent), LABEL_DIRECTORY, IMAGE_DIRECTORY)
        stem_path = self._root / parent / path.stem
        key = _compute_key(stem_path)
        self._image_paths.setdefault(key, stem_path)
        self._label_paths[key] = path
        return key

    def _list_label_files(self, directory: Path) -> list[Path]:
        """Return the text files, without those in which tools list classes or images, or describe the data set."""
        return [
            path
            for path in list_files(directory, [LABEL_SUFFIX])
            if path.name.lower() != CLASS_LIST_FILE
            and not (path.parent == self._root and path.stem.lower().partition(".")[0] in OTHER_TEXT_STEMS)
        ]

    def _resolve(self, location: str, base_directory: Path) -> Path | None:
        """Return the path that has images or labels: `location` itself, else its longest suffix below the root.

        That covers Roboflow's "../", CVAT's "data/", and absolute paths from another machine.
        """
        if len(location) > MAX_PATH_CHARACTERS:
            return None
        parts = split_path(location)
        candidates = [base_directory / location.replace("\\", "/")]
        for start in range(len(parts)):
            if start == 0 or parts[start - 1].lower() not in SPLIT_BY_NAME:  # or it could be another split's
                candidates.append(self._root.joinpath(*parts[start:]))
        for path in map(_to_absolute, candidates):
            if any(map(os.path.exists, (path, _to_label_directory(path)))):
                return path
        return None

    def _read_annotation(self, key: str) -> ImageAnnotation:
        label_path = self._label_paths.get(key)
        if label_path:
            labels = read_yolo_labels(label_path, self._config.name_by_index, self._config.keypoint_value_count)
        else:
            labels = YoloLabels(np.zeros((0, 4)), [], [])
        image_path = self._to_relative(self._image_paths[key])
        image_paths = [image_path.as_posix(), image_path.as_posix().removeprefix(f"{IMAGE_DIRECTORY}/")]
        return ImageAnnotation(
            name=self._to_relative(label_path or image_path).as_posix(),
            image_paths=list(dict.fromkeys(image_paths)),
            xyxy=labels.xyxy_normalized,
            class_names=labels.class_names,
            vertices_normalized=labels.vertices_normalized,
            splits=self._splits[key],
            has_file=label_path is not None,
            is_predicted=key in self._predicted_keys,
        )

    def _to_relative(self, path: Path) -> Path:
        return path.relative_to(self._root) if path.is_relative_to(self._root) else path


def _to_label_directory(image_directory: Path) -> Path:
    return _replace_last_part(image_directory, IMAGE_DIRECTORY, LABEL_DIRECTORY)


def _replace_last_part(path: Path, old_name: str, new_name: str) -> Path:
    parts = list(path.parts)
    if old_name in parts:
        parts[-1 - parts[::-1].index(old_name)] = new_name
    return Path(*parts)


def _to_absolute(path: Path) -> Path:
    return Path(os.path.abspath(path))  # noqa: PTH100 - a linked image directory keeps the labels beside the link


def _compute_key(stem_path: Path) -> str:
    """Return a key that is equal for the names that macOS may have composed differently."""
    return unicodedata.normalize("NFC", str(stem_path))
