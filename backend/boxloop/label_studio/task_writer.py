"""Writes boxes as the JSON tasks that Label Studio imports, with a task per image."""

import re
from collections.abc import Sequence
from typing import Any
from urllib.parse import quote
from xml.etree.ElementTree import Element, SubElement, indent, tostring

from boxloop.label_studio.label_config import ImageSource, LabelConfig
from boxloop.label_studio.results.regions import get_bindings, write_regions
from boxloop_model.data.dataset import Label, LabeledImage
from boxloop_model.data.shapes import Shape
from boxloop_model.errors import BoxloopError

IMAGE_TAG = "image"
CONTROL_TAG = "label"
LOCAL_FILES_PREFIX = "/data/local-files/?d="
MODEL_VERSION = "model-labelled"
OUTLINE_TAGS = {Shape.POLYGON: "PolygonLabels", Shape.MASK: "BrushLabels"}


def format_label_config(labels: Sequence[Label]) -> str:
    """Return a label config with the tag names of Label Studio's templates, and a control for each shape."""
    root = Element("View")
    SubElement(root, "Image", name=IMAGE_TAG, value=f"${IMAGE_TAG}")
    controls: dict[str, Element] = {}
    for label in labels:
        tag = OUTLINE_TAGS.get(label.shape, "RectangleLabels")
        if tag not in controls:
            name = f"{CONTROL_TAG}{len(controls) + 1}" if controls else CONTROL_TAG
            controls[tag] = SubElement(root, tag, name=name, toName=IMAGE_TAG)
        SubElement(controls[tag], "Label", value=label.name)
    indent(root)
    return tostring(root, encoding="unicode") + "\n"


def to_image_url(prefix: str, file_name: str) -> str:
    separator = "" if prefix.endswith(("/", "=")) else "/"
    return prefix + separator + quote(file_name, errors="surrogateescape")


class TaskWriter:
    """Creates tasks for a project with `config`, from boxes whose classes are `labels`."""

    def __init__(self, config: LabelConfig, labels: Sequence[Label]) -> None:
        (image_tag, self._data_key), *other_keys = config.data_keys
        if other_keys or not re.fullmatch(r"\w+", self._data_key):
            raise BoxloopError(
                "Tasks can be written only for a label config with one Image tag whose value is a key, such as $image. "
                "Change the label config, or remove --label-config."
            )
        self._source = ImageSource(image_tag, item_index=None, url="")
        self._bindings = get_bindings(labels, config, self._source)
        pairs = zip(labels, self._bindings, strict=True)
        self.missing_names = [label.name for label, binding in pairs if binding is None]
        """The classes that `config` lacks. Their boxes are omitted."""

    def list_warnings(self) -> list[str]:
        return [f"The label config has no label {name!r}; those boxes are left out." for name in self.missing_names]

    def create_task(self, url: str, example: LabeledImage, is_predicted: bool) -> dict[str, Any]:
        """Return a task in which the boxes are a prediction if `is_predicted`, and otherwise an annotation."""
        results = write_regions(example.boxes, self._bindings, self._source, example.image.size, "box")
        task = {"data": {self._data_key: url}}
        if is_predicted:
            score = round(float(example.boxes.confidences.mean()), 3) if len(example.boxes) else 0.0
            return task | {"predictions": [{"model_version": MODEL_VERSION, "score": score, "result": results}]}
        for result in results:
            del result["score"]
        return task | {"annotations": [{"result": results}]}
