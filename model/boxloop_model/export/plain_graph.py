"""A compact model's layers as a graph of fixed shapes without post-processing, for converters to other runtimes."""

from pathlib import Path

import torch
from torch import Tensor, nn

from boxloop_model.detectors.compact.model import CompactModel
from boxloop_model.detectors.compact.network import CompactNetwork
from boxloop_model.export.detector_graph import EXPORT_DEVICE_CONFIG
from boxloop_model.export.onnx_conversion import convert_module, save_graph

PIXELS_INPUT = "pixels"
OUTPUT_NAMES = ["boxes", "scores"]


class PlainGraph(nn.Module):
    def __init__(self, model: CompactModel) -> None:
        super().__init__()
        self.class_mask = model.class_mask.cpu()
        self.network = CompactNetwork(model.metadata, EXPORT_DEVICE_CONFIG)
        self.network.model.load_state_dict(model.network.model.state_dict())

    def forward(self, pixels: Tensor) -> tuple[Tensor, Tensor]:
        """Return each cell's xyxy box in input pixels, shape (1, cells, 4), and scores, shape (1, cells, classes).

        `pixels` holds RGB values from 0 to 255, shape (1, 3, height, width).
        """
        cells = self.network.predict_cells(self.network.normalize(pixels)).cells
        class_scores = cells.quality_logits.sigmoid()[..., None] * cells.class_logits.softmax(-1)
        return cells.xyxy_px, class_scores * self.class_mask


def write_plain_onnx(model: CompactModel, path: Path) -> None:
    """Write the graph for one input of `model.network.backbone_input_size`. Raises ExportError if PyTorch fails."""
    width, height = model.network.backbone_input_size
    example_inputs = {PIXELS_INPUT: torch.zeros(1, 3, height, width)}
    save_graph(convert_module(PlainGraph(model), model.name, example_inputs, OUTPUT_NAMES), model.labels, path)
