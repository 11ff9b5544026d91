"""Reconstructs a label config from the annotations in a Label Studio JSON export, which contains none."""

import re
from collections import defaultdict
from collections.abc import Collection, Iterator, Sequence
from pathlib import Path
from typing import Any, NamedTuple
from xml.etree.ElementTree import Element, SubElement, tostring

from boxloop.label_studio.addresses import is_data_uri, parse_image_address
from boxloop.label_studio.label_config import MAX_TAGS, PATH_SEPARATOR, ConfigError, LabelConfig, parse_config
from boxloop.label_studio.results.codecs import CODECS
from boxloop.label_studio.results.regions import Region, Result, get_label_keys, group_regions
from boxloop.label_studio.task_data import UNNAMED_DATA_KEY
from boxloop_model.data.images import IMAGE_SUFFIXES
from boxloop_model.errors import BoxloopError

TAG_BY_RESULT_TYPE = {
    **{tool: tool.title() for tool in CODECS},
    **{f"{tool}labels": f"{tool.title()}Labels" for tool in CODECS},
    "labels": "Labels",
    "choices": "Choices",
    "taxonomy": "Taxonomy",
}
CHOICE_TYPES = ("choices", "taxonomy")
MAX_DATA_DEPTH = 4
MAX_KEY_CHARACTERS = 255
MAX_INSPECTED_ITEM_COUNT = 100
REMEDY = "Give the project's label config as --label-config."


class Control(NamedTuple):
    image_tag: str
    name: str
    result_type: str


class DataField(NamedTuple):
    """A location in task data that holds an address."""

    key: str
    """A dotted path, in which `[]` stands for any index of a list."""
    has_image_suffix: bool


class ConfigInference:
    """Collects the controls, labels and data fields of the tasks in the export at `path`."""

    def __init__(self, path: Path, tools: Collection[str]) -> None:
        """Only the regions of `tools` define classes; `read_boxes` matches other shapes to them by label."""
        self._tools = tools
        self._path = path
        self._labels = defaultdict[Control, set[str]](set)
        self._nested_controls = set[Control]()
        self._fields = set[DataField]()
        self._indexed_image_tags = set[str]()

    def add_task(self, data: dict[str, Any], results: Sequence[Result]) -> None:
        self._fields.update(_iterate_data_fields(data, "", 0))
        for region in group_regions(results):
            if region.tool in self._tools:
                self._add_region(region)
        if len(self._fields) + len(self._labels) + sum(map(len, self._labels.values())) > MAX_TAGS:
            raise BoxloopError(f"{self._path} has over {MAX_TAGS:,} labels, controls and data fields. Split the file.")

    def build_config(self) -> LabelConfig:
        if not any(labels or control.result_type in CODECS for control, labels in self._labels.items()):
            raise BoxloopError(
                f"{self._path} has no labeled boxes. Export a project with rectangle annotations, "
                "or give --shape for polygons and masks."
            )
        root = Element("View")
        for image_tag in sorted({control.image_tag for control in self._labels}):
            SubElement(root, "Image", name=image_tag, value=f"${self._select_data_key(image_tag)}")
            for control in self._select_controls(image_tag):
                tag = TAG_BY_RESULT_TYPE[control.result_type]
                element = SubElement(root, tag, name=control.name, toName=image_tag, perRegion="true")
                for stored in sorted(self._labels[control]):
                    # Nested labels are flattened, so that an ancestor without boxes does not become a class.
                    name = stored.rpartition(PATH_SEPARATOR)[2] if control in self._nested_controls else stored
                    option_tag = "Choice" if control.result_type in CHOICE_TYPES else "Label"
                    SubElement(element, option_tag, value=name or stored, alias=stored)
        try:
            return parse_config(tostring(root, encoding="unicode"))
        except ConfigError as error:
            raise BoxloopError(f"The annotations in {self._path} imply an unusable label config: {error}") from error

    def _add_region(self, region: Region) -> None:
        if region.shape.get("item_index") is not None:
            self._indexed_image_tags.add(region.image_tag)
        if region.shape["type"] == "labels":  # imported without the result of its Rectangle tag
            self._labels.setdefault(Control(region.image_tag, "rectangle", "rectangle"), set())
        for result in region.results:
            result_type = str(result.get("type"))
            is_attribute = region.shape["type"] == f"{region.tool}labels" and result_type != region.shape["type"]
            if result_type not in TAG_BY_RESULT_TYPE or is_attribute:
                continue
            control = Control(region.image_tag, str(result.get("from_name")), result_type)
            self._labels[control].update(stored for _, stored in get_label_keys(result) if stored)
            values = result["value"].get(result_type)
            if isinstance(values, list) and any(isinstance(value, list) for value in values):
                self._nested_controls.add(control)

    def _select_controls(self, image_tag: str) -> list[Control]:
        """Return the controls of `image_tag`, without those that only set an attribute of a region."""
        controls = sorted(control for control in self._labels if control.image_tag == image_tag)
        choice_controls = [control for control in controls if control.result_type in CHOICE_TYPES]
        if any(control.result_type == "labels" for control in controls):
            return [control for control in controls if control not in choice_controls]
        if len(choice_controls) > 1:
            names = " and ".join(repr(control.name) for control in choice_controls)
            raise BoxloopError(f"{self._path} does not tell which of the controls {names} names the class. {REMEDY}")
        if not choice_controls and any(self._labels[control] for control in controls):
            # A bare tool's region beside labeled ones is a region without a label, not a class.
            return [control for control in controls if control.result_type not in CODECS]
        return controls

    def _select_data_key(self, image_tag: str) -> str:
        """Return the data key of `image_tag`: the field of that name, else the one with an image, else the only URL."""
        keys = {field.key for field in self._fields if field.key.removesuffix("[]") == image_tag}
        keys = keys or {field.key for field in self._fields if field.has_image_suffix}
        keys = keys or {field.key for field in self._fields}
        keys = keys - {UNNAMED_DATA_KEY} or keys
        is_numbered = re.search(r"(\d|}})$", image_tag) and image_tag not in self._indexed_image_tags
        if is_numbered and keys and all("[]" in key and key != f"{image_tag}[]" for key in keys):
            raise BoxloopError(
                f"{self._path} has the image tag {image_tag!r} and a list of images in {min(keys)}, as a Repeater tag "
                'produces. Repeater is not supported. Use one Image tag with valueList="$images" instead.'
            )
        keys = {key.removesuffix("[]") for key in keys}
        if len(keys) != 1 or "[]" in min(keys):
            found = f"the candidates are {', '.join(sorted(keys))}" if keys else "none holds an image address"
            raise BoxloopError(
                f"{self._path} does not tell which data field holds the images of {image_tag!r}: {found}. {REMEDY}"
            )
        return keys.pop()


def _iterate_data_fields(value: Any, key: str, depth: int) -> Iterator[DataField]:
    if len(key) > MAX_KEY_CHARACTERS:
        return
    if isinstance(value, str):
        if is_data_uri(value) or parse_image_address(value).path.suffix.lower() in IMAGE_SUFFIXES:
            yield DataField(key, True)
        elif re.match(r"\s*(/|[\w+-]+://)", value):
            yield DataField(key, False)
    elif depth < MAX_DATA_DEPTH and isinstance(value, dict):
        for name, item in value.items():
            yield from _iterate_data_fields(item, f"{key}.{name}" if key else name, depth + 1)
    elif depth < MAX_DATA_DEPTH and isinstance(value, list):
        for item in value[:MAX_INSPECTED_ITEM_COUNT]:
            yield from _iterate_data_fields(item, f"{key}[]", depth + 1)
