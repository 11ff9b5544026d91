"""Writes an ONNX graph that maps an image's pixels to the model's detections after thresholds and NMS."""

from pathlib import Path
from typing import TYPE_CHECKING, cast

import torch
from torch.export import Dim

from boxloop_model.data.boxes import Size
from boxloop_model.detectors.open_vocabulary.model import OpenVocabularyModel
from boxloop_model.detectors.quick.model import QuickModel
from boxloop_model.export.detector_graph import IMAGE_INPUT, SIZE_INPUT, DetectorGraph
from boxloop_model.export.full_graph import FullGraph
from boxloop_model.export.inference_graph import OUTPUT_NAMES, InferenceGraph
from boxloop_model.export.onnx_conversion import ExportError, convert_module, save_graph
from boxloop_model.export.open_vocabulary_graph import OpenVocabularyGraph
from boxloop_model.interfaces import DetectionModel

if TYPE_CHECKING:
    from boxloop_model.detectors.full.model import FullModel


def write_onnx(model: DetectionModel, image_size: Size, path: Path) -> None:
    """Write `model` to `path`. The graph accepts any image size.

    `image_size` is the most common size of the project's images, for which a quick model's tiles are laid out.
    Raises ExportError if PyTorch cannot export the model.
    """
    detector_graph = _create_detector_graph(model, image_size)
    inference_graph = InferenceGraph(detector_graph, torch.tensor(model.thresholds).float())
    example_inputs = {IMAGE_INPUT: torch.zeros(101, 203, 3, dtype=torch.uint8), SIZE_INPUT: torch.zeros(15, 20)}
    size_input_shape = None if detector_graph.fixed_input_size else {0: Dim.DYNAMIC, 1: Dim.DYNAMIC}
    dynamic_shapes = ({0: "height", 1: "width"}, size_input_shape)
    proto = convert_module(inference_graph, model.name, example_inputs, OUTPUT_NAMES, dynamic_shapes)
    del proto.graph.input[1]  # SIZE_INPUT
    for index, node in enumerate(detector_graph.create_size_nodes()):
        proto.graph.node.insert(index, node)
    save_graph(proto, model.labels, path)


def _create_detector_graph(model: DetectionModel, image_size: Size) -> DetectorGraph:
    if isinstance(model, OpenVocabularyModel):
        return OpenVocabularyGraph(model)
    if not isinstance(model, QuickModel):
        return FullGraph(cast("FullModel", model))  # a compact model is one too
    if model.needs_initial_model:
        raise ExportError(
            "this model takes boxes from its initial model, which its ONNX graph cannot include; "
            "a compact model that it has taught can be exported"
        )
    from boxloop_model.export.quick_graph import QuickGraph  # imports transformers, which takes seconds

    return QuickGraph(model, image_size)
