"""Runs an ONNX detector as Ultralytics exports it, with ONNX Runtime alone.

The input has the shape (batch, channels, height, width), with values from 0 to 1. The first output has one of three
layouts. Segmentation and pose models append further values to each box, which are ignored.

| Layout | Shape | Values of one box |
|---|---|---|
| Raw | (batch, 4 + classes, boxes) | Center and size in input pixels, then each class's score. It needs NMS. |
| NMS-free, or with NMS built in | (batch, boxes, 6) | Corners in input pixels, score, class index. |
| RT-DETR | (batch, boxes, 6) | Center and size as fractions of the image, score, class index. |
"""

import ast
from pathlib import Path
from typing import Annotated, Any, Literal, NamedTuple

import numpy as np
import torch
from PIL import Image
from pydantic import BaseModel, BeforeValidator, Field, ValidationError
from torchvision.ops import batched_nms, box_convert

from boxloop_model.data.boxes import Array, Boxes, Size
from boxloop_model.data.dataset import MAX_CLASS_COUNT, Label
from boxloop_model.data.images import LazyImage
from boxloop_model.errors import WeightsError, format_validation_error
from boxloop_model.utils.error_causes import format_cause

CONFIDENCE_THRESHOLD = 0.25  # the default of Ultralytics' own predictions
MIN_SCORE = 0.01
NMS_IOU = 0.6
MAX_BOXES = 300
PADDING_VALUE = 114
MAX_INPUT_SIDE_PX = 4096
MAX_METADATA_LENGTH = 1_000_000
RT_DETR_HEAD = "RTDETRDecoder"
INPUT_DTYPES = {"tensor(float)": np.float32, "tensor(float16)": np.float16}
EXPORT_REMEDY = "Give a detection model from `yolo export model=best.pt format=onnx`."


def _parse_literal(text: str) -> Any:
    """Each metadata value is the `str` of a Python object."""
    if len(text) > MAX_METADATA_LENGTH:
        raise ValueError(f"has more than {MAX_METADATA_LENGTH:,} characters")
    try:
        return ast.literal_eval(text)
    except (SyntaxError, TypeError, MemoryError, RecursionError) as error:
        raise ValueError("is not a Python literal") from error


_ParsedLiteral = BeforeValidator(_parse_literal)
_InputSide = Annotated[int, Field(ge=1, le=MAX_INPUT_SIDE_PX)]


class _Metadata(BaseModel):
    names: Annotated[dict[int, str], Field(min_length=1, max_length=MAX_CLASS_COUNT), _ParsedLiteral]
    imgsz: Annotated[tuple[_InputSide, _InputSide], _ParsedLiteral]
    """Height and width."""
    task: Literal["detect", "segment", "pose"] = "detect"
    head: str = ""
    channels: Annotated[Literal[1, 3], _ParsedLiteral] = 3
    end2end: bool = False
    args: Annotated[dict[str, Any], _ParsedLiteral] = {}
    """The options of the export."""


class _Candidates(NamedTuple):
    xyxy_px: Array
    """In input pixels, shape (boxes, 4)."""
    scores: Array
    classes: Array


class UltralyticsDetector:
    """Raises WeightsError if the file at `path` is no such model."""

    def __init__(self, path: Path) -> None:
        try:
            import onnxruntime
        except ImportError as error:
            raise WeightsError(
                f"{path} needs ONNX Runtime, which has no build for Python 3.15. Install boxloop with Python 3.14."
            ) from error
        self._path = path
        options = onnxruntime.SessionOptions()
        options.intra_op_num_threads = torch.get_num_threads()
        options.log_severity_level = 4  # failures are raised, so they need no log line
        try:
            self._session = onnxruntime.InferenceSession(path, options, providers=["CPUExecutionProvider"])
        except Exception as error:  # ONNX Runtime's exceptions have no common base
            raise WeightsError(f"{path} is no readable ONNX file ({format_cause(error)}). {EXPORT_REMEDY}") from error
        try:
            self._metadata = _Metadata.model_validate(self._session.get_modelmeta().custom_metadata_map)
        except ValidationError as error:
            raise WeightsError(
                f"{path} lacks the metadata of an Ultralytics detector ({format_validation_error(error)}). "
                f"{EXPORT_REMEDY} For a boxloop export, give its directory."
            ) from error
        names = self._metadata.names
        if sorted(names) != list(range(len(names))):
            raise WeightsError(f"The class indices in {path} do not run from 0 to {len(names) - 1}. {EXPORT_REMEDY}")
        self.labels = [Label(names[index]) for index in range(len(names))]
        self.thresholds = np.full(len(names), CONFIDENCE_THRESHOLD)
        self._input_size: Size = self._metadata.imgsz[::-1]
        self._is_rt_detr = self._metadata.head == RT_DETR_HEAD

    def predict(self, image: LazyImage) -> Boxes:
        """Return the candidates in the image's pixels, by descending confidence."""
        content_size = self._input_size
        if not self._is_rt_detr:  # the others keep the aspect ratio, and center the image on padding
            scale = min(np.divide(self._input_size, image.size))
            content_size = (max(1, round(image.size[0] * scale)), max(1, round(image.size[1] * scale)))
        left_px, top_px = (np.subtract(self._input_size, content_size) // 2).tolist()
        canvas = Image.new("RGB", self._input_size, (PADDING_VALUE,) * 3)
        canvas.paste(image.get_pixels().resize(content_size, Image.Resampling.BILINEAR), (left_px, top_px))
        try:
            boxes = self._decode_output(self._run_graph(canvas))
        except Exception as error:
            raise WeightsError(
                f"{self._path} does not have the input or output of an Ultralytics detector ({format_cause(error)}). "
                f"{EXPORT_REMEDY}"
            ) from error
        boxes = boxes.with_coordinates(boxes.xyxy_px - [left_px, top_px] * 2)
        return boxes.resize(content_size, image.size).clip_to(image.size)

    def _run_graph(self, canvas: Image.Image) -> Array:
        """Return the first output without its batch axis."""
        graph_input = self._session.get_inputs()[0]
        pixels = np.atleast_3d(np.asarray(canvas.convert("L") if self._metadata.channels == 1 else canvas))
        batch_size = graph_input.shape[0] if isinstance(graph_input.shape[0], int) else 1
        batch = np.repeat(pixels.transpose(2, 0, 1)[None] / 255, batch_size, axis=0)
        outputs = self._session.run(None, {graph_input.name: batch.astype(INPUT_DTYPES[graph_input.type])})
        return np.asarray(outputs[0][0], np.float32)

    def _decode_output(self, output: Array) -> Boxes:
        xyxy_px, scores, classes = self._read_candidates(output)
        is_valid = (scores > MIN_SCORE) & np.isfinite(xyxy_px).all(axis=1)
        if is_valid.any() and (scores[is_valid].max() > 1 or classes[is_valid].max() >= len(self.labels)):
            raise ValueError(f"the output of shape {output.shape} has scores above 1 or unknown classes")
        xyxy_px, scores, classes = (each[is_valid] for each in (xyxy_px, scores, classes))
        kept = batched_nms(*map(torch.from_numpy, (xyxy_px, scores, classes)), NMS_IOU)[:MAX_BOXES].numpy()
        return Boxes.from_classes(xyxy_px[kept], classes[kept], len(self.labels)).scale_scores(scores[kept, None])

    def _read_candidates(self, output: Array) -> _Candidates:
        metadata = self._metadata
        if self._is_rt_detr:
            xyxy_px = _convert_centers(output[:, :4]) * np.tile(self._input_size, 2).astype(np.float32)
            if output.shape[1] != 6 or (output[:, 5] % 1).any():
                raise ValueError("it has a score per class, as early releases exported RT-DETR; export it again")
            return _Candidates(xyxy_px, output[:, 4], output[:, 5].astype(np.int64))
        if metadata.end2end or metadata.args.get("nms") or output.shape[1] == 6:
            return _Candidates(output[:, :4], output[:, 4], output[:, 5].astype(np.int64))
        row_count = 4 + len(self.labels)
        if len(output) < row_count or (metadata.task == "detect" and len(output) != row_count):
            raise ValueError(f"the output has the shape {output.shape}, expected {row_count} rows")
        class_scores = output[4:row_count]
        return _Candidates(_convert_centers(output[:4].T), class_scores.max(axis=0), class_scores.argmax(axis=0))


def _convert_centers(cxcywh: Array) -> Array:
    """Convert centers and sizes, shape (boxes, 4), to corners."""
    return box_convert(torch.from_numpy(cxcywh), "cxcywh", "xyxy").numpy()
