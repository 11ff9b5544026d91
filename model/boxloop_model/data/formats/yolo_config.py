"""The file that names a YOLO data set's classes and splits: data.yaml, Darknet's obj.data, or a list of classes."""

import math
from dataclasses import dataclass, field
from pathlib import Path
from typing import Annotated, Any

import msgspec
import yaml

from boxloop_model.data.dataset import MAX_CLASS_COUNT
from boxloop_model.data.formats.names import SPLIT_BY_NAME, Split
from boxloop_model.data.formats.text_files import MAX_CONFIG_BYTES, read_lines, read_text
from boxloop_model.data.image_lookup import split_path
from boxloop_model.errors import BoxloopError

CONFIG_FILE = "data.yaml"
CLASS_LIST_FILE = "classes.txt"
YAML_SUFFIXES = (".yaml", ".yml")
CONFIG_SUFFIXES = (*YAML_SUFFIXES, ".data")
STANDARD_CONFIG_FILES = (CONFIG_FILE, "dataset.yaml", "obj.data")
CONFIG_PATTERNS = ("*.yaml", "*.yml", "*.data")
CLASS_LIST_PATTERNS = (CLASS_LIST_FILE, "*.names", "*.labels")
YAML_NULL_TEXTS = ("", "null", "~")
ClassName = Annotated[str, msgspec.Meta(min_length=1)]


class YamlFields(msgspec.Struct):
    """The fields of data.yaml, without the splits."""

    names: list[ClassName] | dict[int, ClassName] = []
    nc: Annotated[int, msgspec.Meta(ge=0, le=MAX_CLASS_COUNT)] | None = None
    path: str = ""
    kpt_shape: list[int] = []


@dataclass(frozen=True)
class YoloConfig:
    path: Path
    name_by_index: dict[int, str]
    locations: dict[Split, list[str]] = field(default_factory=dict)
    """The directories or list files of each split's images, as the file spells them."""
    base_path: str = ""
    """The directory that `locations` are relative to, as the file spells it."""
    keypoint_value_count: int = 0


def find_config_file(directory: Path, patterns: tuple[str, ...]) -> Path | None:
    """Return the file in `directory` that matches the earliest of `patterns`. Several such files are an error."""
    for pattern in patterns:
        paths = sorted(path for path in directory.glob(pattern, case_sensitive=False) if not path.name.startswith("."))
        if len(paths) > 1:
            raise BoxloopError(f"{paths[0]} and {paths[1]} could both name the classes. Give one, or remove the other.")
        if paths:
            return paths[0]
    return None


def read_yolo_config(path: Path) -> YoloConfig:
    if path.suffix.lower() in YAML_SUFFIXES:
        return _read_yaml(path)
    if path.suffix.lower() in CONFIG_SUFFIXES:
        return _read_darknet_data(path)
    return YoloConfig(path, _read_class_list(path))


def _read_yaml(path: Path) -> YoloConfig:
    try:
        # BaseLoader builds no objects, and keeps names such as `no` and `007` as text.
        document = yaml.load(read_text(path, MAX_CONFIG_BYTES), yaml.BaseLoader)
        values = msgspec.convert(document, dict[str, Any])
        values = {key.lower(): value for key, value in values.items() if value not in YAML_NULL_TEXTS}
        fields = msgspec.convert(values, YamlFields, strict=False, str_keys=True)
        locations = {
            split: msgspec.convert([values[key]] if isinstance(values[key], str) else values[key], list[str])
            for key, split in SPLIT_BY_NAME.items()
            if key in values
        }
    except (yaml.YAMLError, msgspec.ValidationError, RecursionError) as error:
        raise BoxloopError(
            f"{path} cannot be read as a YOLO data set ({' '.join(str(error).split())}). "
            "The format is YAML with the keys names, train and val."
        ) from error
    names = fields.names or [f"class_{index}" for index in range(fields.nc or 0)]
    if not names:
        raise BoxloopError(f"{path} lists no classes. Add them as names.")
    if fields.nc not in (None, len(names)):
        raise BoxloopError(f"{path} has {len(names)} names, but nc is {fields.nc}. Correct one of them.")
    name_by_index = dict(sorted(names.items()) if isinstance(names, dict) else enumerate(names))
    keypoint_value_count = math.prod(fields.kpt_shape[:2]) if fields.kpt_shape else 0
    return YoloConfig(path, name_by_index, locations, fields.path, keypoint_value_count)


def _read_darknet_data(path: Path) -> YoloConfig:
    assignments = [line.partition("=") for line in read_lines(path, MAX_CONFIG_BYTES).values()]
    values = {key.strip().lower(): value.strip() for key, _, value in assignments}
    class_list = path.parent.joinpath(*split_path(values.get("names", ""))[-1:])
    if not class_list.is_file():
        raise BoxloopError(f"{path} names no class list in its directory. Add the file and a line `names = obj.names`.")
    locations = {split: [values[key]] for key, split in SPLIT_BY_NAME.items() if values.get(key)}
    return YoloConfig(path, _read_class_list(class_list), locations)


def _read_class_list(path: Path) -> dict[int, str]:
    name_by_line = read_lines(path, MAX_CONFIG_BYTES)
    if not name_by_line:
        raise BoxloopError(f"{path} lists no classes. Write one name per line.")
    for index, line_number in enumerate(name_by_line):
        if line_number != index + 1:
            raise BoxloopError(
                f"{path}: line {index + 1} is blank, so the index of the next class is ambiguous. "
                "Remove the line, or write a name in it."
            )
    return dict(enumerate(name_by_line.values()))
