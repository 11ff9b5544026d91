"""Multi-scale template matching on feature maps, for objects that the proposer does not find."""

import math
from typing import NamedTuple

import torch
from torch import Tensor
from torch.nn import functional
from torchvision.ops import roi_align

from boxloop_model.features.types import ImageFeatures

TEMPLATE_SCALES = (0.5, 0.7, 1.0, 1.4, 2.0)
TEMPLATE_RANK = 32
"""The number of principal components that are used of each feature map."""
TEMPLATE_CONTEXT_RATIO = 1.2
"""The template's side divided by the query box's."""
MIN_TEMPLATE_STRIDE_PX = 8
MAX_TEMPLATE_SIDE_CELLS = 24
"""A larger query is matched on a coarser grid."""
SMALL_TEMPLATE_PENALTY = 1.3
"""It is divided by the template's side in cells, since a small template matches more easily by chance."""


class ScoredBoxes(NamedTuple):
    xyxy: Tensor
    """Shape (boxes, 4), in the pixels of the network input."""
    scores: Tensor
    """Shape (boxes,)."""


def match_template(features: ImageFeatures, query_xyxy: Tensor) -> ScoredBoxes:
    """Return a box for every grid cell and scale, scored by its correlation relative to that of the query itself.

    `query_xyxy` has the shape (1, 4), and is in the pixels of the network input.
    """
    query_center = (query_xyxy[:, :2] + query_xyxy[:, 2:]) / 2
    query_wh = query_xyxy[:, 2:] - query_xyxy[:, :2]
    query_side_cells = float(query_wh.max()) / MIN_TEMPLATE_STRIDE_PX
    stride_doublings = max(0, math.ceil(math.log2(query_side_cells / MAX_TEMPLATE_SIDE_CELLS)))
    stride_px = MIN_TEMPLATE_STRIDE_PX * 2**stride_doublings

    column_count, row_count = (round(side / stride_px) for side in features.size)
    grid = _stack_feature_maps(features, row_count, column_count)
    cell_wh = torch.tensor(features.size) / torch.tensor([column_count, row_count])
    cell_indices_xy = torch.cartesian_prod(torch.arange(row_count), torch.arange(column_count)).flip(1)
    cell_centers = (cell_indices_xy + 0.5) * cell_wh

    template_wh = (query_wh * TEMPLATE_CONTEXT_RATIO).clamp(min=3 * stride_px)
    template_xyxy_cells = _create_centered_boxes(query_center, template_wh) / cell_wh.repeat(2)
    boxes = []
    scores = []
    for scale in TEMPLATE_SCALES:
        # The sides are odd, so that the template has a center cell.
        width, height = (int(side * scale / stride_px / 2) * 2 + 1 for side in template_wh[0].tolist())
        template = roi_align(grid, [template_xyxy_cells], (height, width), sampling_ratio=2, aligned=True)
        # Removing half of the mean makes the shape count, and not only the texture.
        kernel = template - template.mean((2, 3), keepdim=True) / 2
        correlations = _cross_correlate(grid, kernel).flatten() / (kernel * template).sum()
        boxes.append(_create_centered_boxes(cell_centers, query_wh * scale))
        scores.append(correlations - SMALL_TEMPLATE_PENALTY / (width * height) ** 0.5)
    return ScoredBoxes(torch.cat(boxes), torch.cat(scores))


def _stack_feature_maps(features: ImageFeatures, row_count: int, column_count: int) -> Tensor:
    """Resample all maps to one grid, each with unit length per cell. Return the shape (1, channels, rows, columns)."""
    maps = []
    for feature_map in features.maps.values():
        components = feature_map.codes[..., :TEMPLATE_RANK] * feature_map.steps[:TEMPLATE_RANK]
        channels_first = components.permute(2, 0, 1)[None]
        resampled = functional.interpolate(channels_first, (row_count, column_count), mode="bilinear")
        maps.append(functional.normalize(resampled))
    return torch.cat(maps, dim=1)


def _create_centered_boxes(centers: Tensor, wh: Tensor) -> Tensor:
    return torch.cat([centers - wh / 2, centers + wh / 2], dim=1)


def _cross_correlate(grid: Tensor, kernel: Tensor) -> Tensor:
    """Compute `conv2d(grid, kernel, padding="same")` as (rows, columns) by FFT, which is faster for large kernels."""
    row_count, column_count = grid.shape[2:]
    height, width = kernel.shape[2:]
    fft_size = [16 * math.ceil(length / 16) for length in (row_count + height, column_count + width)]
    spectrum = (torch.fft.rfft2(grid[0], fft_size) * torch.fft.rfft2(kernel[0].flip(1, 2), fft_size)).sum(0)
    correlation: Tensor = torch.fft.irfft2(spectrum, fft_size)
    return correlation[height // 2 :, width // 2 :][:row_count, :column_count]
