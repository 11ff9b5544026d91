"""The compact network. One batched forward pass of fixed shapes serves the CPU, the GPU and the ONNX export."""

from collections.abc import Sequence
from typing import NamedTuple

import torch
from pydantic import PositiveInt
from torch import Tensor, nn
from torch.nn import functional

from boxloop_model.data.box_batch import create_whwh
from boxloop_model.data.boxes import Boxes, Size
from boxloop_model.detectors.compact.backbone import MAP_STRIDES_PX, create_backbone
from boxloop_model.detectors.full.network import Network, NetworkConfig, NetworkOutput, Target
from boxloop_model.detectors.quick.heads.dense import (
    COARSE_CHANNELS,
    FINE_CHANNELS,
    DenseOutput,
    DenseTrunk,
)
from boxloop_model.detectors.quick.heads.dense_decoding import CANDIDATE_COUNT, decode_boxes
from boxloop_model.detectors.quick.heads.dense_loss import compute_dense_loss
from boxloop_model.features.tile_grid import TileGrid
from boxloop_model.features.tiling import TilingConfig
from boxloop_model.runtime.device import DeviceConfig


class CompactConfig(NetworkConfig):
    architecture: str
    """The backbone's name in timm."""
    tiling: TilingConfig
    """The tiles of an image that has been resized to `size`."""
    candidate_count: PositiveInt = CANDIDATE_COUNT
    """The number of cells per input that take part in NMS, whose cost grows with its square."""


class CellPredictions(NamedTuple):
    cells: DenseOutput
    feature_map: Tensor
    """The backbone's last map, shape (images, channels, rows, columns)."""


class CompactHead(DenseTrunk):
    """The dense head's trunk on a backbone's maps. The names of its layers are keys in saved models."""

    def __init__(self, channel_counts: Sequence[int], class_count: int) -> None:
        """`channel_counts` are those of the maps at `MAP_STRIDES_PX`."""
        super().__init__(class_count)
        channels8, channels16, channels32 = channel_counts
        self.project8 = _create_projection(channels8, FINE_CHANNELS)
        self.project16 = _create_projection(channels16, COARSE_CHANNELS)
        self.project32 = _create_projection(channels32, COARSE_CHANNELS)

    def forward(self, map8: Tensor, map16: Tensor, map32: Tensor) -> DenseOutput:
        context = functional.interpolate(self.project32(map32), size=map16.shape[2:], mode="bilinear")
        return self.predict_cells(self.project8(map8), self.project16(map16) + context)


class CompactLayers(nn.Module):
    """All weights of a compact model. The names of its submodules are keys in saved models."""

    def __init__(self, architecture: str, class_count: int) -> None:
        super().__init__()
        self.backbone = create_backbone(architecture)
        self.head = CompactHead(self.backbone.feature_info.channels()[-len(MAP_STRIDES_PX) :], class_count)

    def compute_maps(self, inputs: Tensor) -> list[Tensor]:
        """Return the backbone's maps at `MAP_STRIDES_PX`, each of shape (images, channels, rows, columns)."""
        return self.backbone(inputs)[-len(MAP_STRIDES_PX) :]

    def forward(self, inputs: Tensor) -> CellPredictions:
        maps = self.compute_maps(inputs)
        return CellPredictions(self.head(*maps), maps[-1])


class CompactNetwork(Network):
    model: CompactLayers

    def __init__(self, config: CompactConfig, device_config: DeviceConfig) -> None:
        super().__init__(config, device_config)
        self.model = CompactLayers(config.architecture, config.class_count)
        self.candidate_count = config.candidate_count
        self.tile_grid = TileGrid(config.size, config.tiling) if config.tiling.create_tiles(config.size) else None
        self.to(device_config.device, memory_format=torch.channels_last)  # type: ignore[call-overload]

    @property
    def backbone_input_size(self) -> Size:
        """The size of one tile's input or, without tiles, of the whole image's."""
        return self.tile_grid.tile_input_size if self.tile_grid else self.config.size

    def compute_loss(self, inputs: Tensor, targets: Sequence[Target], class_weights: Tensor | None = None) -> Tensor:
        """Return the dense head's loss. `class_weights` has the shape (classes,), and is uniform by default.

        The targets are on the CPU, and their `classes` are soft: scores of shape (boxes, classes).
        """
        if class_weights is None:
            class_weights = inputs.new_ones(self.config.class_count)
        ground_truths = [Boxes(target.xyxy_px.numpy(), target.classes.numpy()) for target in targets]
        unannotated_classes = [target.unannotated_classes for target in targets]
        return compute_dense_loss(self.predict_cells(inputs).cells, ground_truths, class_weights, unannotated_classes)

    def predict_cells(self, inputs: Tensor) -> CellPredictions:
        """Run the layers on `inputs` of any size, without tiles or NMS."""
        with self.device_config.autocast():
            return self.model(inputs)

    def predict_candidates(self, inputs: Tensor) -> NetworkOutput:
        """Return the boxes after NMS and box voting, in the pixels of `inputs`, which are not split into tiles."""
        cells, feature_map = self.predict_cells(inputs)
        height, width = inputs.shape[2:]
        input_whwh = create_whwh((width, height), inputs.device)
        return NetworkOutput(decode_boxes(cells, input_whwh, self.candidate_count), feature_map)

    def forward(self, pixels: Tensor, class_mask: Tensor) -> NetworkOutput:
        inputs = self.normalize(pixels)
        if self.tile_grid is None:
            output = self.predict_candidates(inputs)
            boxes = output.boxes
        else:
            output = self.predict_candidates(self.tile_grid.create_overviews(inputs))
            tile_output = self.predict_candidates(self.tile_grid.crop_tiles(inputs))
            boxes = self.tile_grid.merge_boxes(output.boxes, tile_output.boxes)
        boxes = boxes.scale_scores(class_mask).clip_to(self.max_xyxy_px)
        return output._replace(boxes=boxes.select_top_k(boxes.xyxy_px.shape[1]))


def _create_projection(input_channels: int, output_channels: int) -> nn.Module:
    return nn.Sequential(
        nn.Conv2d(input_channels, output_channels, kernel_size=1, bias=False), nn.BatchNorm2d(output_channels)
    )
