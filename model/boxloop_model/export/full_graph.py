"""A full model as an exportable graph."""

from typing import TYPE_CHECKING

from torch import Tensor

from boxloop_model.data.box_batch import BoxBatch
from boxloop_model.export.detector_graph import EXPORT_DEVICE_CONFIG, DetectorGraph

if TYPE_CHECKING:
    from boxloop_model.detectors.full.model import FullModel


class FullGraph(DetectorGraph):
    """A float32 copy of the model's network, whose forward pass is already exportable."""

    def __init__(self, model: FullModel) -> None:
        super().__init__(interpolation_mode="bilinear", fixed_input_size=model.metadata.size)
        self.class_mask = model.class_mask.cpu()
        self.network = type(model.network)(model.metadata, EXPORT_DEVICE_CONFIG)
        self.network.model.load_state_dict(model.network.model.state_dict())

    def forward(self, pixels: Tensor, original_pixels: Tensor) -> BoxBatch:
        return self.network(pixels, self.class_mask).boxes
