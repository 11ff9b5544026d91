"""What the exporter needs from a detector."""

import onnx
import torch
from torch import Tensor, nn
from torch.nn import functional

from boxloop_model.data.box_batch import BoxBatch
from boxloop_model.data.boxes import Size
from boxloop_model.runtime.device import DeviceConfig

EXPORT_DEVICE_CONFIG = DeviceConfig(torch.device("cpu"), torch.float32)
IMAGE_INPUT = "image"
SIZE_INPUT = "blocks"
"""A tensor whose shape, in blocks of `INPUT_MULTIPLE_PX`, is the input size of a detector without a fixed one.

PyTorch exports sizes that it reads from an input's shape, but not computed ones. So this is an input while PyTorch
exports, and the exporter then replaces it with the nodes from `DetectorGraph.create_size_nodes`.
"""


class DetectorGraph(nn.Module):
    """A detector's forward pass on one image, in operations that export to ONNX."""

    def __init__(self, interpolation_mode: str, fixed_input_size: Size | None) -> None:
        """Both arguments say how an image is resized. `fixed_input_size` is None if the size depends on the image."""
        super().__init__()
        self.interpolation_mode = interpolation_mode
        self.fixed_input_size = fixed_input_size

    def forward(self, pixels: Tensor, original_pixels: Tensor) -> BoxBatch:
        """Return the candidates in descending order of confidence, in the pixels of the input.

        `pixels` holds RGB values from 0 to 255, shape (1, 3, height, width). `original_pixels` is the same before
        resizing, for a network with an input size of its own.
        """
        raise NotImplementedError

    def resize_pixels(self, pixels: Tensor, size: Size) -> Tensor:
        """Resize RGB values of shape (1, 3, height, width) to `size`, as Pillow does."""
        width, height = size
        resized = functional.interpolate(pixels, (height, width), mode=self.interpolation_mode, antialias=True)
        return resized.clamp(0, 255).round()

    def create_size_nodes(self) -> list[onnx.NodeProto]:
        """Return the nodes that compute `SIZE_INPUT` from `IMAGE_INPUT`. A fixed input size needs none."""
        return []
