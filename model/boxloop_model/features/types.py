"""The features that the frozen networks compute for one input.

An input is an image or a tile after resizing to the size that `tiling` gives. All coordinates are in its pixels.
"""

import io
from dataclasses import dataclass

import torch
from PIL import Image
from torch import Tensor

from boxloop_model.data.boxes import Size

# The names of the feature maps. The values are keys in saved models and in the cache, so they never change.
VIT_INTERMEDIATE = "middle"  # the encoder's hidden state after three quarters of its layers
VIT_LAST = "semantic"  # the encoder's output
RESNET_LAYER3 = "parts"  # from the proposer's backbone
RESNET_LAYER2 = "fine"  # from the proposer's backbone

CELL_PX = 16
"""The side of the square of input pixels that one encoder token covers."""
MAP_STRIDES_PX = {VIT_INTERMEDIATE: 16, VIT_LAST: 16, RESNET_LAYER3: 16, RESNET_LAYER2: 8}


@dataclass(frozen=True)
class FeatureMap:
    """A feature map in low-rank, quantized form. The full map is `(codes * steps) @ basis + mean`.

    In a batch, each tensor has one more leading axis.
    """

    codes: Tensor
    """The quantized coefficients of the principal components, shape (rows, columns, rank); int8 in the cache."""
    steps: Tensor
    """The quantization step of each component, shape (rank,)."""
    basis: Tensor
    """The principal components as orthonormal rows, strongest first, shape (rank, channels)."""
    mean: Tensor
    """The mean over all cells, shape (channels,)."""

    def cast(self, dtype: torch.dtype) -> FeatureMap:
        return FeatureMap(*(tensor.to(dtype) for tensor in vars(self).values()))


@dataclass(frozen=True)
class Proposals:
    """The proposer's output, with one row per object query. In a batch, each tensor has one more leading axis."""

    xyxy_px: Tensor
    """Shape (proposals, 4)."""
    class_probabilities: Tensor
    """Shape (proposals, pretrained classes). The "no object" class is left out, so a row's sum is its objectness."""
    queries: Tensor
    """The decoder's output embeddings, shape (proposals, channels)."""

    def move_to_cpu(self) -> Proposals:
        return Proposals(self.xyxy_px.cpu(), self.class_probabilities.cpu(), self.queries.cpu())

    def select_image(self, index: int) -> Proposals:
        """Return the proposals of one image of a batch."""
        return Proposals(self.xyxy_px[index], self.class_probabilities[index], self.queries[index])


@dataclass(frozen=True)
class ImageFeatures:
    size: Size
    """The width and height of the input."""
    maps: dict[str, FeatureMap]
    """One map for each key of `MAP_STRIDES_PX`."""
    proposals: Proposals | None
    """None if the caller did not request them."""
    jpeg: bytes
    """The input's pixels."""

    def decode_pixels(self) -> Image.Image:
        return Image.open(io.BytesIO(self.jpeg), formats=["JPEG"])


@dataclass(frozen=True)
class FeatureBatch:
    """The features of equally sized inputs, on one device."""

    maps: dict[str, FeatureMap]
    proposals: Proposals | None
    pixels: Tensor
    """RGB values from 0 to 255, shape (inputs, 3, height, width)."""

    @property
    def size(self) -> Size:
        return self.pixels.shape[3], self.pixels.shape[2]
