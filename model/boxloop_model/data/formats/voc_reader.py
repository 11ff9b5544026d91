"""Finds the XML files and images of a Pascal VOC data set, in the challenge's layout or with both side by side."""

from collections import defaultdict
from functools import cache
from pathlib import Path, PurePosixPath
from typing import NamedTuple

from boxloop_model.data.dataset import check_dataset_size
from boxloop_model.data.formats.annotation_index import AnnotationIndex, ImageAnnotation, find_directory_splits
from boxloop_model.data.formats.names import PREDICTED_DESCRIPTION, SPLIT_BY_NAME, Split
from boxloop_model.data.formats.text_files import MAX_CONFIG_BYTES, MAX_IMAGE_LIST_BYTES, read_lines
from boxloop_model.data.formats.voc_annotation import read_voc_annotation
from boxloop_model.data.image_lookup import normalize_name, split_path
from boxloop_model.errors import BoxloopError
from boxloop_model.utils.directories import list_files

ANNOTATION_DIRECTORY = "Annotations"
IMAGE_DIRECTORY = "JPEGImages"
SPLIT_DIRECTORY = "ImageSets/Main"
LABEL_MAP_FILE = "labelmap.txt"
LABEL_MAP_FIELD_COUNT = 4
"""A line of CVAT's label map holds a name, a color, parts and actions."""
BACKGROUND_CLASS = "background"


def read_voc_index(directory: Path) -> AnnotationIndex | None:
    """Read the XML files in and below `directory`. Return None if none of them is a VOC annotation."""
    paths = list_files(directory, [".xml"])
    check_dataset_size(directory, len(paths), class_count=0, box_count=0)
    root = directory.parent if _is_annotation_directory(directory.name) else directory
    read_split_lists = cache(_read_split_lists)
    annotations = []
    notices = []
    for path in paths:
        if (content := read_voc_annotation(path)) is None:
            notices.append(f"Left out {path}, whose root element is not <annotation>.")
            continue
        relative_path = path.relative_to(root)
        location = _locate(relative_path)
        listed_splits = read_split_lists(root / location.dataset_directory).get(normalize_name(location.image_id))
        annotations.append(
            ImageAnnotation(
                name=relative_path.as_posix(),
                image_paths=location.list_image_paths(content.file_name),
                xyxy=content.xyxy_px,
                class_names=content.class_names,
                splits=listed_splits or find_directory_splits(path.relative_to(directory)),
                stated_size=content.size,
                excluded=content.excluded,
                is_predicted=content.source == PREDICTED_DESCRIPTION,
            )
        )
    if not annotations:
        return None
    used_names = {name for annotation in annotations for name in annotation.class_names}
    listed_names = [name for name in _read_label_map(root) if name != BACKGROUND_CLASS or name in used_names]
    if not (class_names := list(dict.fromkeys([*listed_names, *sorted(used_names)]))):
        raise BoxloopError(f"{directory} has no labeled boxes. Add objects with a name and a bndbox.")
    return AnnotationIndex(root, "VOC", class_names, annotations, False, notices)


class _Location(NamedTuple):
    """The position of an XML file, relative to the root."""

    dataset_directory: PurePosixPath
    """The parent of the annotation directory, or the file's own directory if there is none."""
    image_id: str
    """The path below that, without the extension."""
    image_directories: tuple[str, ...]
    """The subdirectories of `dataset_directory` that may hold the image."""

    def list_image_paths(self, stated_file_name: str) -> list[str]:
        """The XML file's own name takes precedence, since the stated one is stale after files are renamed."""
        stated_paths = [PurePosixPath(self.image_id).parent / name for name in split_path(stated_file_name)[-1:]]
        return [
            str(self.dataset_directory / directory / path)
            for path in [PurePosixPath(self.image_id), *stated_paths]
            for directory in self.image_directories
        ]


def _locate(relative_path: Path) -> _Location:
    directories = relative_path.parent.parts
    for index, name in enumerate(directories):
        if _is_annotation_directory(name):
            image_id = "/".join([*directories[index + 1 :], relative_path.stem])
            return _Location(PurePosixPath(*directories[:index]), image_id, (IMAGE_DIRECTORY, "images", ""))
    return _Location(PurePosixPath(*directories), relative_path.stem, ("",))


def _is_annotation_directory(name: str) -> bool:
    return name.lower() == ANNOTATION_DIRECTORY.lower()


def _read_split_lists(dataset_directory: Path) -> dict[str, set[Split]]:
    """Return the splits by normalized image id. `trainval` is the training split only if there is no `train`."""
    paths = {path.stem.lower(): path for path in (dataset_directory / SPLIT_DIRECTORY).glob("*.txt")}
    split_by_name = SPLIT_BY_NAME if "train" in paths else SPLIT_BY_NAME | {"trainval": Split.TRAIN}
    splits_by_id = defaultdict(set)
    for name in paths.keys() & split_by_name.keys():
        for image_id in read_lines(paths[name], MAX_IMAGE_LIST_BYTES).values():
            splits_by_id[normalize_name(image_id)].add(split_by_name[name])
    return splits_by_id


def _read_label_map(root: Path) -> list[str]:
    path = root / LABEL_MAP_FILE
    lines = read_lines(path, MAX_CONFIG_BYTES).values() if path.is_file() else []
    return [line.rsplit(":", LABEL_MAP_FIELD_COUNT - 1)[0].strip() for line in lines if not line.startswith("#")]
