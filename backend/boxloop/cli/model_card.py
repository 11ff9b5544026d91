"""The Markdown model card of an exported model."""

from collections import Counter
from collections.abc import Iterator, Sequence
from dataclasses import dataclass

from boxloop.cli.export_files import CARD_TITLE, COCO_FILE, LABELS_FILE, ONNX_FILE, PLAIN_ONNX_FILE
from boxloop.storage.version_records import Score, Version
from boxloop_model.data.boxes import Size
from boxloop_model.data.dataset import LabeledImage
from boxloop_model.interfaces import DetectionModel

BASIS_DESCRIPTIONS = {
    "controls": "randomly sampled validation images that it was never trained on",
    "test": "images of the project's test set, which it was never trained on",
    "recent": "recent images, predicted before they were trained on; these are not a random sample",
}
BOXLOOP_USAGE = """To predict with boxloop installed:

```python
import boxloop_model
model = boxloop_model.load(".")
print(model.predict("image.jpg"))
```"""
OUTLINE_NOTICE = (
    "The ONNX files predict only the detector's boxes. Outlining or tightening them needs boxloop and the pretrained "
    "segmenter that regions.json names."
)
ONNX_USAGE = f"""`{ONNX_FILE}` needs only ONNX Runtime. It takes an EXIF-transposed RGB image of any size. \
Boxes are left, top, right and bottom in the image's pixels, and classes are indices into `{LABELS_FILE}`.

```python
import numpy, onnxruntime
from PIL import Image, ImageOps
image = numpy.asarray(ImageOps.exif_transpose(Image.open("image.jpg")).convert("RGB"))
boxes, scores, classes = onnxruntime.InferenceSession("{ONNX_FILE}").run(None, {{"image": image}})
```"""


@dataclass(frozen=True)
class Provenance:
    """What is known about a model's training and accuracy."""

    title: str
    """It follows `CARD_TITLE`."""
    training_summary: str
    """A sentence."""
    score: Score | None
    teacher_score: Score | None = None
    """The score of the model that taught it, on the same images."""
    training_examples: Sequence[LabeledImage] | None = None

    @classmethod
    def from_version(cls, version: Version, training_examples: Sequence[LabeledImage] | None = None) -> Provenance:
        summary = (
            f"Trained by boxloop on {version.created_at:%Y-%m-%d}, on {len(version.task_ids)} tasks with "
            f"{version.box_count} boxes."
        )
        return cls(f"version {version.number}", summary, version.score, training_examples=training_examples)


@dataclass(frozen=True)
class OnnxReport:
    """The measurements of `ONNX_FILE`."""

    byte_count: int
    image_size: Size
    latency_ms: float | None
    """For an image of `image_size`. None if ONNX Runtime is not installed."""
    processor_name: str


@dataclass(frozen=True)
class PlainGraphReport:
    input_size: Size
    tile_count: int
    """The number of tiles into which the model splits an image, or 0."""


@dataclass(frozen=True)
class ModelCard:
    model: DetectionModel
    provenance: Provenance
    has_annotations: bool
    onnx: OnnxReport | None
    plain_graph: PlainGraphReport | None
    has_outlines: bool = False

    def format_markdown(self) -> str:
        provenance = self.provenance
        sections = [
            f"{CARD_TITLE} {_escape_markdown(provenance.title)}",
            f"Detector: {_escape_markdown(self.model.name)}. {provenance.training_summary} It builds on pretrained "
            "weights, which model.json names and whose licenses apply.",
            _describe_score(provenance),
            "\n".join(_iterate_class_table_lines(self.model, provenance)),
            f"`{COCO_FILE}` has the annotations as COCO. {BOXLOOP_USAGE}" if self.has_annotations else BOXLOOP_USAGE,
        ]
        if self.has_outlines:
            sections.append(OUTLINE_NOTICE)
        if self.onnx:
            sections += [ONNX_USAGE, _describe_speed(self.onnx)]
        if self.plain_graph:
            sections.append(_describe_plain_graph(self.plain_graph))
        return "\n\n".join(sections) + "\n"


def _describe_score(provenance: Provenance) -> str:
    score = provenance.score
    if score is None:
        return "It has no score: there were no validation images, or too few, to evaluate it on."
    text = (
        f"COCO AP {score.ap} ± {score.error}, AP50 {score.ap50}, on {score.images} {BASIS_DESCRIPTIONS[score.basis]}."
    )
    if teacher_score := provenance.teacher_score:
        text += f" Its teacher has {teacher_score.ap} ± {teacher_score.error} on the same images."
    return text


def _describe_speed(onnx: OnnxReport) -> str:
    size_text = f"The file has {onnx.byte_count / 10**6:.1f} MB"
    if onnx.latency_ms is None:
        return f"{size_text}. Its latency was not measured: install onnxruntime, and export again."
    width, height = onnx.image_size
    return (
        f"{size_text}. An image of {width}×{height} pixels took {onnx.latency_ms:.0f} ms in ONNX Runtime on one thread "
        f"of {_escape_markdown(onnx.processor_name)}, with resizing and post-processing but without decoding."
    )


def _describe_plain_graph(graph: PlainGraphReport) -> str:
    width, height = graph.input_size
    text = f"""`{PLAIN_ONNX_FILE}` has fixed shapes and no post-processing, for converters to other runtimes. \
It returns a box in input pixels and a score per class for every cell. Apply the thresholds above, and then NMS.

```python
import numpy, onnxruntime
from PIL import Image, ImageOps
image = ImageOps.exif_transpose(Image.open("image.jpg")).convert("RGB")
pixels = numpy.asarray(image.resize(({width}, {height}), Image.Resampling.BILINEAR), "float32").transpose(2, 0, 1)[None]
boxes, scores = onnxruntime.InferenceSession("{PLAIN_ONNX_FILE}").run(None, {{"pixels": pixels}})
```"""
    if graph.tile_count:
        text += (
            f"\n\nThis graph processes one input. To find small objects, `{ONNX_FILE}` runs it on the whole image and "
            f"on {graph.tile_count} overlapping tiles; do the same."
        )
    return text


def _iterate_class_table_lines(model: DetectionModel, provenance: Provenance) -> Iterator[str]:
    box_counts = Counter[int]()
    for example in provenance.training_examples or ():
        box_counts.update(example.boxes.classes.tolist())
    class_scores = provenance.score.by_class if provenance.score else {}
    yield "| Class | Label | Training boxes | Threshold | AP |"
    yield "|---|---|---|---|---|"
    for index, label in enumerate(model.labels):
        ap_text = ""
        if label.name in class_scores:
            ap, standard_error = class_scores[label.name]
            ap_text = f"{ap} ± {standard_error}"
        name = _escape_markdown(label.name)
        box_count_text = "" if provenance.training_examples is None else box_counts[index]
        yield f"| {index} | {name} | {box_count_text} | {model.thresholds[index]:.2f} | {ap_text} |"


def _escape_markdown(text: str) -> str:
    """Replace each character that could be markup by its HTML character reference."""
    return "".join(
        character if character.isalnum() or character in " -/" else f"&#{ord(character)};" for character in text
    )
