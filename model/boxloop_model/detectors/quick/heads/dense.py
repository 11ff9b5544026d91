"""The dense head: a small U-Net over the feature maps that predicts a box, its quality and its class at every cell."""

from collections.abc import Sequence
from dataclasses import dataclass
from typing import NamedTuple

import torch
from torch import Tensor, nn
from torch.nn import functional

from boxloop_model.detectors.quick.heads.layers import create_conv_block
from boxloop_model.features.types import RESNET_LAYER2, VIT_LAST, FeatureMap, ImageFeatures

LEVEL_STRIDES_PX = (8, 16, 32)
FINE_CHANNELS = 48  # at stride 8
COARSE_CHANNELS = 96  # at strides 16 and above
CHANNEL_DROPOUT = 0.1

AFFINITY_RANK = 48  # the number of leading components that the affinities use
NEIGHBOR_DISTANCES = (1, 2, 4)  # in cells
NEIGHBOR_OFFSETS_YX = [
    (dy * distance, dx * distance)
    for distance in NEIGHBOR_DISTANCES
    for dy in (-1, 0, 1)
    for dx in (-1, 0, 1)
    if dy or dx
]


@dataclass(frozen=True)
class DenseOutput:
    """The predictions of every cell. The cell axis runs over all levels, the finest first."""

    xyxy_px: Tensor
    """Shape (images, cells, 4)."""
    quality_logits: Tensor
    """The class-agnostic estimate of each box's IoU with an object, shape (images, cells)."""
    class_logits: Tensor
    """Shape (images, cells, classes)."""
    centers_px: Tensor
    """The xy center of each cell, shape (cells, 2)."""


class _CellGrid(NamedTuple):
    centers_px: Tensor
    """Shape (cells, 2)."""
    strides_px: Tensor
    """Shape (cells, 1)."""


class Projection(nn.Module):
    """Standardizes and projects a batch of factorized maps, without expanding them to all channels.

    The names of its layer and buffers are keys in saved models.
    """

    centre: Tensor
    """The mean of each input channel."""
    scale: Tensor
    """The regularized inverse standard deviation of each input channel."""

    def __init__(self, input_channels: int, output_channels: int) -> None:
        super().__init__()
        self.linear = nn.Linear(input_channels, output_channels, bias=False)
        self.register_buffer("centre", torch.zeros(input_channels))
        self.register_buffer("scale", torch.ones(input_channels))

    def calibrate(self, feature_maps: Sequence[FeatureMap]) -> None:
        """Set the standardization from the maps of a sample of images."""
        image_means = torch.stack([feature_map.mean for feature_map in feature_maps])
        image_variances = torch.stack(
            [
                (feature_map.codes * feature_map.steps).square().mean((0, 1)) @ feature_map.basis.square()
                for feature_map in feature_maps
            ]
        )
        variance = image_variances.mean(0) + image_means.var(0, correction=0)
        self.centre.copy_(image_means.mean(0))
        self.scale.copy_((variance + 0.1 * variance.mean() + 1e-8).rsqrt())

    def forward(self, batch: FeatureMap) -> Tensor:
        """Return a tensor of shape (images, output channels, rows, columns)."""
        # The projection is linear, so it is applied to the basis and the mean instead of to every cell.
        basis_and_mean = torch.cat([batch.basis, (batch.mean - self.centre)[:, None]], dim=1)
        scales = functional.dropout(self.scale.expand(len(basis_and_mean), 1, -1), CHANNEL_DROPOUT, self.training)
        projected = self.linear(basis_and_mean * scales)
        projected_mean = projected[:, -1:]
        projected_basis = projected[:, :-1] * batch.steps[..., None]
        cells = torch.baddbmm(projected_mean, batch.codes.flatten(1, 2), projected_basis)
        return cells.unflatten(1, batch.codes.shape[1:3]).permute(0, 3, 1, 2)


class DenseTrunk(nn.Module):
    """The U-Net and the output layers. A subclass projects a backbone's features to its inputs.

    The names of its layers are keys in saved models. A number in a name is the stride of the layer's output.
    """

    def __init__(self, class_count: int) -> None:
        super().__init__()
        self.enter8 = nn.Sequential(nn.BatchNorm2d(FINE_CHANNELS), nn.SiLU())
        self.enter16 = nn.Sequential(nn.BatchNorm2d(COARSE_CHANNELS), nn.SiLU())
        # The bottom-up path, and its residual blocks.
        self.down16 = create_conv_block(FINE_CHANNELS, COARSE_CHANNELS, stride=2)
        self.down32 = create_conv_block(COARSE_CHANNELS, COARSE_CHANNELS, stride=2)
        self.down64 = create_conv_block(COARSE_CHANNELS, COARSE_CHANNELS, stride=2)
        self.mix16 = create_conv_block(COARSE_CHANNELS, COARSE_CHANNELS)
        self.mix32 = create_conv_block(COARSE_CHANNELS, COARSE_CHANNELS)
        # The top-down path.
        self.up32 = create_conv_block(COARSE_CHANNELS, COARSE_CHANNELS)
        self.up16 = create_conv_block(COARSE_CHANNELS, COARSE_CHANNELS)
        self.narrow = nn.Conv2d(COARSE_CHANNELS, FINE_CHANNELS, kernel_size=1)
        self.up8 = nn.Sequential(
            create_conv_block(FINE_CHANNELS, FINE_CHANNELS),
            create_conv_block(FINE_CHANNELS, FINE_CHANNELS),
        )
        self.outputs = nn.ModuleList(
            _create_output_layer(channel_count, class_count)
            for channel_count in (FINE_CHANNELS, COARSE_CHANNELS, COARSE_CHANNELS)
        )

    def predict_cells(self, input8: Tensor, input16: Tensor) -> DenseOutput:
        """Run on maps of shape (images, channels, rows, columns), with `FINE_CHANNELS` and `COARSE_CHANNELS`."""
        levels = self._compute_levels(input8, input16)
        level_outputs = [
            layer(level).flatten(2).transpose(1, 2) for layer, level in zip(self.outputs, levels, strict=True)
        ]
        outputs = torch.cat(level_outputs, dim=1).float()
        centers_px, strides_px = _create_cell_grid(levels)
        # A distance can be negative, because the cell nearest to a tiny object can lie outside it.
        ltrb_distances_px = (functional.softplus(outputs[..., :4].contiguous()) * 1.5 - 0.5) * strides_px
        xyxy_px = torch.cat([centers_px - ltrb_distances_px[..., :2], centers_px + ltrb_distances_px[..., 2:]], dim=-1)
        return DenseOutput(xyxy_px, outputs[..., 4], outputs[..., 5:], centers_px)

    def _compute_levels(self, input8: Tensor, input16: Tensor) -> list[Tensor]:
        """Return the U-Net's features at `LEVEL_STRIDES_PX`, each of shape (images, channels, rows, columns)."""
        x8 = self.enter8(input8)
        x16 = self.enter16(input16) + self.down16(x8)
        x16 = x16 + self.mix16(x16)
        x32 = self.down32(x16)
        x32 = x32 + self.mix32(x32)
        x32 = self.up32(_add_upsampled(x32, self.down64(x32)))
        x16 = self.up16(_add_upsampled(x16, x32))
        x8 = self.up8(_add_upsampled(x8, self.narrow(x16)))
        return [x8, x16, x32]


class DenseHead(DenseTrunk):
    """The trunk on the quick detector's factorized maps. The names of its layers are keys in saved models."""

    def __init__(self, channels_by_map: dict[str, int], class_count: int) -> None:
        projections = {
            name: Projection(channel_count, FINE_CHANNELS if name == RESNET_LAYER2 else COARSE_CHANNELS)
            for name, channel_count in channels_by_map.items()
        }
        affinity = nn.Conv2d(len(NEIGHBOR_OFFSETS_YX), COARSE_CHANNELS, kernel_size=1)
        super().__init__(class_count)
        self.projections = nn.ModuleDict(projections)
        self.affinity = affinity

    def calibrate(self, image_features: Sequence[ImageFeatures]) -> None:
        """Set the input standardization from a sample of images."""
        for name, projection in self.projections.items():
            assert isinstance(projection, Projection)
            projection.calibrate([features.maps[name] for features in image_features])

    def forward(self, maps: dict[str, FeatureMap]) -> DenseOutput:
        """Run on one batch for each map name, in the dtype of the computation."""
        projected = {name: projection(maps[name]) for name, projection in self.projections.items()}
        input8 = projected.pop(RESNET_LAYER2)
        affinities = self.affinity(_compute_affinities(maps[VIT_LAST]))
        return self.predict_cells(input8, sum(projected.values(), start=affinities))


def _compute_affinities(batch: FeatureMap) -> Tensor:
    """Return each cell's rescaled cosine similarity to its neighbors, shape (images, neighbors, rows, columns).

    The similarities outline an object of any class, so the head needs few labels to use them.
    """
    coefficients = batch.codes[..., :AFFINITY_RANK] * batch.steps[:, None, None, :AFFINITY_RANK]
    directions = functional.normalize(coefficients, dim=-1)
    _, row_count, column_count, _ = directions.shape
    margin = max(NEIGHBOR_DISTANCES)
    padded = functional.pad(directions, (0, 0, margin, margin, margin, margin))
    similarities = []
    for dy, dx in NEIGHBOR_OFFSETS_YX:
        neighbors = padded[:, margin + dy :, margin + dx :][:, :row_count, :column_count]
        similarities.append((directions * neighbors).sum(-1))
    return torch.stack(similarities, dim=-1).permute(0, 3, 1, 2) * 4 - 2


def _create_output_layer(input_channels: int, class_count: int) -> nn.Module:
    """Return a layer with four side distances, a quality logit and the class logits as its output channels."""
    layer = nn.Conv2d(input_channels, 5 + class_count, kernel_size=1)
    layer.weight.data *= 0.1
    # The initial predictions are small boxes of low quality, because most cells are background.
    layer.bias = nn.Parameter(torch.tensor([1.0] * 4 + [-4.0] + [0.0] * class_count))
    return layer


def _add_upsampled(fine: Tensor, coarse: Tensor) -> Tensor:
    return fine + functional.interpolate(coarse, size=fine.shape[2:])


def _create_cell_grid(levels: Sequence[Tensor]) -> _CellGrid:
    centers_px = []
    strides_px = []
    for level, stride_px in zip(levels, LEVEL_STRIDES_PX, strict=True):
        y, x = torch.meshgrid([torch.arange(side, device=level.device) for side in level.shape[2:]], indexing="ij")
        level_centers_px = (torch.stack([x, y], dim=-1).flatten(0, 1) + 0.5) * stride_px
        centers_px.append(level_centers_px)
        strides_px.append(torch.full_like(level_centers_px[:, :1], stride_px))
    return _CellGrid(torch.cat(centers_px), torch.cat(strides_px))
