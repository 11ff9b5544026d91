"""Parses a project's label config into its image tags, its box classes and the way that each class is stored."""

from collections import Counter
from collections.abc import Iterable, Iterator
from contextlib import suppress
from dataclasses import dataclass, field, replace
from functools import cached_property, lru_cache
from itertools import islice
from typing import Any, NamedTuple
from xml.etree.ElementTree import Element

from defusedxml import DefusedXmlException, ElementTree

from boxloop.label_studio.task_data import VARIABLE, resolve_image_value
from boxloop_model.data.dataset import Label
from boxloop_model.data.shapes import Shape
from boxloop_model.errors import BoxloopError

MAX_CONFIG_CHARACTERS = 2_000_000
MAX_TAGS = 20_000
MAX_CONTROLS = 200
MAX_LABEL_DEPTH = 32
THRESHOLD_ATTRIBUTE = "model_score_threshold"
PATH_SEPARATOR = "/"
RECTANGLE = "rectangle"
SHAPE_BY_TOOL = {RECTANGLE: Shape.BOX, "polygon": Shape.POLYGON, "brush": Shape.MASK, "bitmask": Shape.MASK}
"""The drawing tools that get pre-annotations, by their tag in lower case."""
TOOL_TAGS = (*SHAPE_BY_TOOL, *(f"{tool}labels" for tool in SHAPE_BY_TOOL))


class ConfigError(BoxloopError):
    """The label config is invalid, exceeds a limit, or defines no box class."""


class ImageSource(NamedTuple):
    """One of a task's images. The database stores the fields by position."""

    image_tag: str
    item_index: int | None
    """The index in the tag's valueList, or None if the tag shows a single image."""
    url: str


class LabelAlias(NamedTuple):
    """A label that Label Studio stores under `alias` instead of `value`."""

    control: str
    alias: str
    value: str


@dataclass(frozen=True)
class LabelBinding:
    """One label on one image tag, and how Label Studio stores a region of it."""

    label: Label
    stored: str | None
    """The alias, else the value; for a nested label, its joined `path`. None for a bare tool."""
    image_tag: str
    control: str
    """The name of the control tag that holds the label."""
    control_type: str
    """The control's tag in lower case, which is also the type of its results."""
    tool_control: str | None
    """The name of the tool's tag, if the geometry and the label are stored as two results."""
    threshold: float | None
    path: tuple[str, ...] = field(default=(), repr=False)
    """The label's ancestors and the label itself, if the control stores labels as such lists."""
    tool: str = field(default=RECTANGLE, repr=False)
    """A key of SHAPE_BY_TOOL."""
    alternatives: tuple[LabelBinding, ...] = field(default=(), repr=False)
    """The bindings of the same label to other tools."""

    def select_for_shape(self, shape: Shape) -> LabelBinding:
        """Return the first of this binding and its alternatives whose tool draws `shape`, or else this one."""
        tool_shape = Shape.BOX if shape == Shape.ROTATED else shape
        return next((each for each in (self, *self.alternatives) if SHAPE_BY_TOOL[each.tool] == tool_shape), self)


@dataclass(frozen=True)
class LabelConfig:
    data_keys: tuple[tuple[str, str], ...]
    """The name and the data key or URL template of each image tag that takes boxes."""
    bindings: tuple[LabelBinding, ...]
    ignored_tags: tuple[str, ...] = field(default=(), repr=False)
    """The controls that get no pre-annotations, such as 'TextArea "note"'."""
    label_aliases: tuple[LabelAlias, ...] = field(default=(), repr=False)
    has_smart_point: bool = field(default=False, repr=False)
    """True if a point tool sends clicks that can name a class."""

    @cached_property
    def tools(self) -> frozenset[str]:
        """The drawing tools of all classes."""
        return frozenset(each.tool for binding in self.bindings for each in (binding, *binding.alternatives))

    @property
    def has_outline_tool(self) -> bool:
        return self.tools != {RECTANGLE}

    @cached_property
    def labels(self) -> list[Label]:
        """The box classes. Labels with the same name on different image tags are one class."""
        label_by_name = {binding.label.name: binding.label for binding in self.bindings}
        return list(label_by_name.values())

    @cached_property
    def class_indices(self) -> dict[tuple[str, str | None], int]:
        """The index in `labels` for each control and stored value. A nested label is also found without its path."""
        index_by_name = {label.name: index for index, label in enumerate(self.labels)}
        indices: dict[tuple[str, str | None], int] = {}
        for binding in reversed(self.bindings):  # of two labels with the same leaf, the first takes precedence
            if binding.path:
                indices[binding.control, binding.path[-1]] = index_by_name[binding.label.name]
        for binding in self.bindings:
            for each in (*binding.alternatives, binding):
                indices[each.control, each.stored] = index_by_name[binding.label.name]
        return indices

    @cached_property
    def class_indices_by_name(self) -> dict[str | None, int]:
        """The index in `labels` for each name under which another control's label can denote a box class."""
        by_stored_value: dict[str | None, int] = {
            stored: index for (_, stored), index in reversed(self.class_indices.items()) if stored
        }
        return by_stored_value | {label.name: index for index, label in enumerate(self.labels)}

    def get_label_value(self, control: str, stored: str | None) -> str | None:
        """Return the value of the label that `control` stores as `stored`."""
        for label in self.label_aliases:
            if label.control == control and label.alias == stored:
                return label.value
        return stored

    def get_sources(self, data: dict[str, Any]) -> list[ImageSource]:
        """Return the images in a task's `data`, in the order of the image tags."""
        sources = []
        for image_tag, key in self.data_keys:
            value = resolve_image_value(data, key)
            items = enumerate(value) if isinstance(value, list) else [(None, value)]
            sources += [ImageSource(image_tag, index, url) for index, url in items if isinstance(url, str) and url]
        return sources


@lru_cache(maxsize=32)
def parse_config(xml: str) -> LabelConfig:
    """Parse a label config, or raise ConfigError with the reason why it cannot be used."""
    root = _parse_xml(xml)
    elements = _find_tags(root, "image", *TOOL_TAGS, "labels", "choices", "taxonomy")
    tag_count = sum(1 for _ in root.iter())
    if len(elements) > MAX_CONTROLS or tag_count > MAX_TAGS:
        raise ConfigError(
            f"The label config has over {MAX_CONTROLS} images and controls or {MAX_TAGS:,} tags. Shorten it."
        )
    repeated = _find_repeated_tags(root)
    elements = [element for element in elements if element not in repeated]
    data_keys = []
    bindings: list[LabelBinding] = []
    for image in _filter_by_tag(elements, "image"):
        image_tag = image.get("name", "")
        image_bindings = list(islice(_iterate_image_bindings(elements, image_tag), MAX_TAGS + 1))
        if image_bindings:
            data_keys.append((image_tag, _get_data_key(image)))
            bindings += image_bindings
        if len(bindings) > MAX_TAGS:
            raise ConfigError(f"The label config defines over {MAX_TAGS:,} labels on its images. Shorten it.")
    if not bindings:
        raise ConfigError(_explain_missing_boxes(root, elements, repeated))
    point_controls = _find_smart_points(root, bindings)
    return LabelConfig(
        data_keys=tuple(data_keys),
        bindings=_disambiguate_names(_merge_tools(bindings)),
        ignored_tags=_list_ignored_tags(root, bindings, [*point_controls, *_find_prompt_rectangles(elements)]),
        label_aliases=tuple(_iterate_label_aliases(root)),
        has_smart_point=bool(point_controls),
    )


def _parse_xml(xml: str) -> Element:
    if len(xml) > MAX_CONFIG_CHARACTERS:
        raise ConfigError(f"The label config is longer than {MAX_CONFIG_CHARACTERS:,} characters. Shorten it.")
    try:
        return ElementTree.fromstring(xml.lstrip("\ufeff \t\r\n"), forbid_dtd=True)
    except DefusedXmlException as error:
        raise ConfigError("The label config declares a document type. Remove the DOCTYPE.") from error
    except ElementTree.ParseError as error:
        raise ConfigError(f"The label config is not valid XML ({error}). Fix it in the project's settings.") from error


def _get_data_key(image: Element) -> str:
    """Return the data key of an Image tag without its "$", or its URL template unchanged."""
    value = _get_attribute(image, "valuelist") or image.get("value", "")
    return value[1:] if VARIABLE.fullmatch(value) else value


def _iterate_label_aliases(root: Element) -> Iterator[LabelAlias]:
    """Yield the aliases of all label controls, including those of other shapes than rectangles."""
    controls = [element for element in root.iter() if element.tag.lower().endswith("labels")]
    for control in controls[:MAX_CONTROLS]:
        for option in _find_tags(control, "label"):
            if alias := option.get("alias"):
                yield LabelAlias(control.get("name", ""), alias, option.get("value", ""))


def _find_repeated_tags(root: Element) -> set[Element]:
    """Return the tags inside a Repeater, whose names and number depend on each task's data."""
    repeated = set[Element]()
    for repeater in _find_tags(root, "repeater"):
        if repeater not in repeated:
            repeated.update(repeater.iter())
    return repeated


def _explain_missing_boxes(root: Element, controls: list[Element], repeated: set[Element]) -> str:
    if any(element.tag.lower() in TOOL_TAGS for element in repeated):
        return (
            "The label config draws its boxes inside a Repeater tag, which is not supported. "
            'Use one Image tag with valueList="$images" instead, and give each task a list of image URLs.'
        )
    if any(control.tag.lower() in TOOL_TAGS for control in controls):
        for control in controls:
            if label_source := _get_dynamic_label_source(control):
                return (
                    f"{_describe_tag(control)} takes its labels from {label_source}, which is not supported: "
                    "the model needs one fixed set of classes. List them in the label config as Label or Choice tags."
                )
    found_tags = ", ".join(sorted({element.tag for element in root.iter() if element.get("name")})) or "no controls"
    return (
        f"The label config has {found_tags}, but no boxes to draw. "
        "Add a RectangleLabels tag with at least one Label, whose toName is the name of an Image tag. "
        "PolygonLabels, BrushLabels and BitmaskLabels work too."
    )


def _find_smart_points(root: Element, bindings: list[LabelBinding]) -> list[Element]:
    """Return the point tools that are smart, as they are by default, and have no labels or one of a class."""
    class_names = {binding.label.name for binding in bindings}
    controls = _find_tags(root, "keypoint", "keypointlabels")[:MAX_CONTROLS]
    return [
        control
        for control in controls
        if _is_true(control, "smartonly") or (_get_attribute(control, "smart") or "true").lower() == "true"
        if control.tag.lower() == "keypoint"
        or any(label.get("value") in class_names for label in _find_tags(control, "label"))
    ]


def _find_prompt_rectangles(controls: list[Element]) -> list[Element]:
    """Return the rectangle tools that are marked as smart beside another tool. They prompt for that tool's regions."""
    tools = _filter_by_tag(controls, *TOOL_TAGS)
    rectangles = [tool for tool in tools if _get_tool(tool) == RECTANGLE]
    if len(rectangles) == len(tools):
        return []
    return [tool for tool in rectangles if _is_true(tool, "smart") or _is_true(tool, "smartonly")]


def _get_tool(control: Element) -> str:
    return control.tag.lower().removesuffix("labels")


def _list_ignored_tags(root: Element, bindings: list[LabelBinding], prompt_tools: list[Element]) -> tuple[str, ...]:
    used_names = {name for binding in bindings for name in (binding.control, binding.tool_control)}
    used_names |= {tool.get("name", "") for tool in prompt_tools}
    descriptions = []
    for control in (element for element in root.iter() if _get_attribute(element, "toname")):
        if control.get("name", "") not in used_names:
            descriptions.append(_describe_tag(control))
        elif label_source := _get_dynamic_label_source(control):
            descriptions.append(f"the labels that {_describe_tag(control)} takes from {label_source}")
    return tuple(descriptions)


def _describe_tag(element: Element) -> str:
    return f'{element.tag} "{element.get("name", "")}"'


def _get_dynamic_label_source(control: Element) -> str | None:
    """Describe where `control` loads labels that the config does not list, or return None."""
    if _get_attribute(control, "apiurl"):
        return "a remote file (apiUrl)"
    if control.tag.lower() != "image":
        for element in [control, *_find_tags(control, "label", "choice")]:
            if _is_dynamic_value(element):
                return f'task data (value="{element.get("value")}")'
    return None


def _is_dynamic_value(element: Element) -> bool:
    return bool(VARIABLE.fullmatch(element.get("value", ""))) and not element.get("alias")


def _iterate_image_bindings(elements: list[Element], image_tag: str) -> Iterator[LabelBinding]:
    """Yield the labels of the controls among `elements` that refer to `image_tag`, with the preferred tool first.

    That is the rectangle, unless it is a prompt, and then the order of the config. The first bare tag of each tool
    takes its labels from the Labels tags, else from the first per-region Choices or Taxonomy. Without either, it is a
    single class.
    """
    controls = [element for element in elements if image_tag in (_get_attribute(element, "toname") or "").split(",")]
    choice_controls = _filter_by_tag(controls, "choices", "taxonomy")
    per_region_controls = [control for control in choice_controls if _is_true(control, "perregion")]
    label_controls = _filter_by_tag(controls, "labels") or per_region_controls[:1]
    prompts = _find_prompt_rectangles(controls)
    tool_controls = _filter_by_tag(controls, *TOOL_TAGS)
    tool_controls.sort(key=lambda control: (control in prompts, _get_tool(control) != RECTANGLE))
    for tool in dict.fromkeys(map(_get_tool, tool_controls)):
        for control in _filter_by_tag(controls, f"{tool}labels"):
            yield from _iterate_control_bindings(control, image_tag, tool, tool_control=None)
        for bare_tool in _filter_by_tag(controls, tool)[:1]:
            tool_name = bare_tool.get("name", "")
            if bare_tool in prompts and not _filter_by_tag(controls, "labels"):
                continue
            for control in label_controls:
                yield from _iterate_control_bindings(control, image_tag, tool, tool_name)
            if not label_controls:
                yield LabelBinding(
                    label=Label(tool_name, shape=SHAPE_BY_TOOL[tool]),
                    stored=None,
                    image_tag=image_tag,
                    control=tool_name,
                    control_type=tool,
                    tool_control=None,
                    threshold=_parse_threshold(bare_tool),
                    tool=tool,
                )


def _iterate_control_bindings(
    control: Element, image_tag: str, tool: str, tool_control: str | None
) -> Iterator[LabelBinding]:
    """Yield the labels of `control` that an annotator can give to a region of `tool`."""
    control_type = control.tag.lower()
    stores_paths = control_type == "taxonomy" or (control_type == "choices" and _is_true(control, "allownested"))
    # A parent among nested Choices only selects all its children. One in a Taxonomy can be selected itself.
    has_parent_classes = control_type == "taxonomy" and not _is_true(control, "leafsonly")
    pending: list[tuple[Element, tuple[str, ...]]] = [(child, ()) for child in reversed(control)]
    while pending:
        option, path = pending.pop()
        if option.tag.lower() not in ("label", "choice"):
            pending += [(child, path) for child in reversed(option)]
            continue
        value = option.get("value")
        if not value or _is_dynamic_value(option):
            continue
        path = (*path, option.get("alias") or value)
        if len(path) > MAX_LABEL_DEPTH:
            raise ConfigError(f"{_describe_tag(control)} nests labels over {MAX_LABEL_DEPTH} levels deep. Flatten it.")
        children = [child for child in option if stores_paths and child.tag.lower() == "choice"]
        pending += [(child, path) for child in reversed(children)]
        if has_parent_classes or not children:
            yield LabelBinding(
                label=Label(value, _parse_pretrained_classes(option), SHAPE_BY_TOOL[tool]),
                stored=PATH_SEPARATOR.join(path),
                image_tag=image_tag,
                control=control.get("name", ""),
                control_type=control_type,
                tool_control=tool_control,
                threshold=_parse_threshold(option if option.get(THRESHOLD_ATTRIBUTE) else control),
                path=path if stores_paths else (),
                tool=tool,
            )


def _merge_tools(bindings: list[LabelBinding]) -> list[LabelBinding]:
    """Make a label that several tools have on one image a single class, with the later tools as alternatives."""
    merged: list[LabelBinding] = []
    first_indices: dict[tuple[str, str, tuple[str, ...]], int] = {}
    for binding in bindings:
        index = first_indices.setdefault((binding.image_tag, binding.label.name, binding.path), len(merged))
        if index == len(merged) or merged[index].tool == binding.tool:
            merged.append(binding)
        else:
            merged[index] = replace(merged[index], alternatives=(*merged[index].alternatives, binding))
    return merged


def _disambiguate_names(bindings: list[LabelBinding]) -> tuple[LabelBinding, ...]:
    """Rename labels that have the same name on one image to CONTROL/STORED, so that they are separate classes."""
    name_counts = Counter((binding.image_tag, binding.label.name) for binding in bindings)
    unique_bindings = []
    for binding in bindings:
        label = binding.label
        if name_counts[binding.image_tag, label.name] > 1:
            label = replace(label, name=f"{binding.control}/{binding.stored}")
        unique_bindings.append(replace(binding, label=label))
    return tuple(unique_bindings)


def _parse_pretrained_classes(option: Element) -> tuple[str, ...]:
    names = [name.strip() for name in option.get("predicted_values", "").split(",")]
    return tuple(name for name in names if name)


def _parse_threshold(element: Element) -> float | None:
    text = element.get(THRESHOLD_ATTRIBUTE)
    if not text:
        return None
    with suppress(ValueError):
        threshold = float(text)
        if 0 <= threshold <= 1:
            return threshold
    raise ConfigError(f'The label config has {THRESHOLD_ATTRIBUTE}="{text}". Give a number from 0 to 1, such as 0.4.')


def _find_tags(parent: Element, *tags: str) -> list[Element]:
    """Return those of `parent` and its descendants that have one of the lower-case `tags`."""
    return _filter_by_tag(parent.iter(), *tags)


def _filter_by_tag(elements: Iterable[Element], *tags: str) -> list[Element]:
    return [element for element in elements if element.tag.lower() in tags]


def _get_attribute(element: Element, name: str) -> str | None:
    """Return the attribute with the lower-case `name`. The editor ignores the case of tags and attributes."""
    return next((value for key, value in element.items() if key.lower() == name), None)


def _is_true(element: Element, attribute: str) -> bool:
    return (_get_attribute(element, attribute) or "").lower() == "true"
