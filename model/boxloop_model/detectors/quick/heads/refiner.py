"""The box refiner: a small CNN that reads a fixed-size crop around each box and regresses an offset for each side.

A crop holds the pixels and, for each feature map, the similarity of every position to the center of the box. None of
this depends on the class or the size, and jitter gives unlimited samples per annotated box, so few labels suffice.

Box deltas have shape (boxes, 4), in xyxy order, and are fractions of the box's width or height.
"""

from typing import NamedTuple

import torch
from torch import Tensor, nn
from torch.nn import functional

from boxloop_model.data.box_batch import BoxBatch, create_constant
from boxloop_model.detectors.quick.heads.layers import create_conv_block
from boxloop_model.detectors.quick.heads.optimization import train_with_adamw
from boxloop_model.features.types import MAP_STRIDES_PX, FeatureBatch, FeatureMap
from boxloop_model.runtime.device import DeviceConfig

CROP_SIDE = 24
CROP_CHANNELS = 3 + len(MAP_STRIDES_PX)
CONTEXT_SCALE = 1.5  # the extent of a crop relative to its box
SIMILARITY_RANK = 32  # the number of leading components that the similarity channels use
DOWNSAMPLING_FACTOR = 3  # large boxes are sampled from an image reduced by this factor, to avoid aliasing

JITTER_STD = 0.1  # of a training box's sides, as a fraction of its size
MAX_JITTER = 0.3
MIN_REFINED_OBJECTNESS = 0.07  # weaker boxes are never displayed
MAX_REFINED_BOXES = 48
MAX_DELTA = 0.4
DELTA_WEIGHT = 0.85  # the fraction of a predicted delta that is applied; the dense head's estimate keeps the rest

BATCH_SIZE = 64
LEARNING_RATE = 3e-3
WARMUP_STEPS = 20
WEIGHT_DECAY = 0.05


class JitteredCrops(NamedTuple):
    crops: Tensor
    target_deltas: Tensor
    """The deltas that would move each jittered box back to its ground truth."""


class Refiner(nn.Module):
    """The name of its `layers` is a key in saved models."""

    def __init__(self, device_config: DeviceConfig) -> None:
        super().__init__()
        self._device_config = device_config
        output_layer = nn.Linear(64 * (CROP_SIDE // 4) ** 2, 4)
        output_layer.weight.data *= 0.1
        self.layers = nn.Sequential(
            create_conv_block(CROP_CHANNELS, 24),
            create_conv_block(24, 48, stride=2),
            create_conv_block(48, 48),
            create_conv_block(48, 64, stride=2),
            create_conv_block(64, 64),
            nn.Flatten(),
            output_layer,
        )

    def forward(self, crops: Tensor) -> Tensor:
        """Return box deltas for crops from `sample_crops`."""
        with self._device_config.autocast():
            outputs = self.layers(crops.contiguous(memory_format=torch.channels_last))
        return outputs.float() * JITTER_STD

    def refine_boxes(self, features: FeatureBatch, boxes: BoxBatch) -> Tensor:
        """Return the coordinates of the sorted `boxes`, shape (inputs, boxes, 4), with the strongest ones corrected."""
        top_xyxy_px = boxes.xyxy_px[:, :MAX_REFINED_BOXES]
        deltas = self(sample_crops(features, top_xyxy_px)).clamp(-MAX_DELTA, MAX_DELTA).view_as(top_xyxy_px)
        is_refined = boxes.objectness[:, :MAX_REFINED_BOXES, None] > MIN_REFINED_OBJECTNESS
        offsets_px = is_refined * DELTA_WEIGHT * deltas * _compute_whwh(top_xyxy_px)
        return torch.cat([top_xyxy_px + offsets_px, boxes.xyxy_px[:, MAX_REFINED_BOXES:]], dim=1)

    def fit(self, crops: Tensor, target_deltas: Tensor, step_count: int, learning_rate_scale: float) -> None:
        """Continue training. The steps cycle through the four combinations of transposing and flipping the batch."""

        def compute_loss(step: int) -> Tensor:
            indices = torch.randint(len(crops), (BATCH_SIZE,), device=crops.device)
            inputs = crops.index_select(0, indices)
            left, top, right, bottom = target_deltas.index_select(0, indices).unbind(1)
            if step & 1:
                inputs = inputs.transpose(2, 3)
                left, top, right, bottom = top, left, bottom, right
            if step & 2:
                inputs = inputs.flip(2)
                top, bottom = -bottom, -top
            return functional.l1_loss(self(inputs), torch.stack([left, top, right, bottom], dim=1))

        train_with_adamw(
            self,
            compute_loss,
            step_count,
            learning_rate=LEARNING_RATE * learning_rate_scale,
            warmup_steps=WARMUP_STEPS,
            weight_decay=WEIGHT_DECAY,
        )


def sample_jittered_crops(features: FeatureBatch, ground_truth_xyxy_px: Tensor, crop_count: int) -> JitteredCrops:
    """Draw `crop_count` of one input's boxes with replacement, move their sides at random, and crop around them."""
    indices = torch.randint(len(ground_truth_xyxy_px), (crop_count,), device=ground_truth_xyxy_px.device)
    targets = ground_truth_xyxy_px.index_select(0, indices)
    jitter = (torch.randn_like(targets) * JITTER_STD).clamp(-MAX_JITTER, MAX_JITTER)
    jittered = targets + jitter * _compute_whwh(targets)
    return JitteredCrops(sample_crops(features, jittered[None]), (targets - jittered) / _compute_whwh(jittered))


def sample_crops(features: FeatureBatch, xyxy_px: Tensor) -> Tensor:
    """Return the refiner's input, shape (inputs × boxes, CROP_CHANNELS, CROP_SIDE, CROP_SIDE).

    `xyxy_px` has the shape (inputs, boxes, 4).
    """
    downsampled_pixels = functional.avg_pool2d(features.pixels, DOWNSAMPLING_FACTOR, ceil_mode=True)
    centers_px = (xyxy_px[..., None, None, :2] + xyxy_px[..., None, None, 2:]) / 2
    wh_px = xyxy_px[..., None, None, 2:] - xyxy_px[..., None, None, :2]
    positions = ((torch.arange(CROP_SIDE, device=xyxy_px.device) + 0.5) / CROP_SIDE - 0.5) * CONTEXT_SCALE
    offsets = torch.stack(torch.meshgrid(positions, positions, indexing="xy"), dim=-1)  # from the center, in box sizes
    # grid_sample's coordinates run from −1 to 1. The grid has the shape (inputs, boxes, CROP_SIDE, CROP_SIDE, 2).
    grid_scale = 2 / create_constant(features.size, xyxy_px.device)
    grid = torch.addcmul(centers_px * grid_scale - 1, offsets, wh_px * grid_scale)

    is_large = wh_px.prod(-1, keepdim=True).sqrt() * CONTEXT_SCALE / CROP_SIDE > 0.8 * DOWNSAMPLING_FACTOR
    fine_crops = _sample_pixels(features.pixels, grid)
    pixel_crops = _sample_pixels(downsampled_pixels, grid).where(is_large, fine_crops).flatten(0, 1)
    # Subtract the color at the box's center, and normalize the contrast.
    central_third = slice(CROP_SIDE // 3, -CROP_SIDE // 3)
    pixel_crops -= pixel_crops[:, :, central_third, central_third].mean((2, 3), keepdim=True)
    pixel_crops /= pixel_crops.square().mean((1, 2, 3), keepdim=True).sqrt() + 6

    central_quarter = slice(CROP_SIDE * 3 // 8, CROP_SIDE * 5 // 8, 2)
    center_points = grid[:, :, central_quarter, central_quarter].flatten(2, 3)
    similarity_crops = [_sample_similarities(features.maps[name], center_points, grid) for name in MAP_STRIDES_PX]
    return torch.cat([pixel_crops, *similarity_crops], dim=1)


def _sample_pixels(pixels: Tensor, grid: Tensor) -> Tensor:
    """Sample each input on the grids of its boxes. The result has shape (inputs, boxes, 3, CROP_SIDE, CROP_SIDE)."""
    return _sample_grid(pixels, grid.flatten(1, 2)).unflatten(2, (-1, CROP_SIDE)).transpose(1, 2)


def _sample_similarities(batch: FeatureMap, center_points: Tensor, grid: Tensor) -> Tensor:
    """Return the rescaled cosine similarity of each grid point to the mean feature at its box's `center_points`.

    `center_points` has shape (inputs, boxes, points, 2), and the result (inputs × boxes, 1, CROP_SIDE, CROP_SIDE).
    """
    coefficients = batch.codes[..., :SIMILARITY_RANK] * batch.steps[:, None, None, :SIMILARITY_RANK]
    center_features = _sample_grid(coefficients.permute(0, 3, 1, 2), center_points).mean(-1).mT
    cell_directions = functional.normalize(coefficients.flatten(1, 2), dim=-1)
    similarities = functional.normalize(center_features, dim=-1) @ cell_directions.mT
    return _sample_grid(similarities.view(-1, 1, *coefficients.shape[1:3]), grid.flatten(0, 1)) * 3 - 1.5


def _sample_grid(maps: Tensor, grid: Tensor) -> Tensor:
    return functional.grid_sample(maps, grid, align_corners=False)


def _compute_whwh(xyxy_px: Tensor) -> Tensor:
    """Return each box's width, height, width and height: the units of its four deltas."""
    return (xyxy_px[..., 2:] - xyxy_px[..., :2]).clamp(min=0.1).tile(2)
