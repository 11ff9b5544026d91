"""Average pooling of a feature map over boxes, from a summed-area table."""

import math
from typing import NamedTuple

import torch
from torch import Tensor
from torch.nn import functional

from boxloop_model.data.box_batch import create_constant
from boxloop_model.features.types import CELL_PX, VIT_LAST, FeatureBatch, ImageFeatures

BINS_PER_SIDE = 3
BIN_AXES = (-3, -2)
CONTEXT_BIN_COUNT = 16  # a border of one bin around the 3×3 bins of a box


class PooledContext(NamedTuple):
    roi: Tensor
    """The center-weighted mean inside each box, shape (boxes, channels)."""
    context: Tensor
    """The mean over a border of one bin around each box, shape (boxes, channels)."""
    bin_similarities: Tensor
    """The cosine similarity to `roi` of each of the 5×5 bins over the box and its border, shape (boxes, 25)."""


class RoiPooler:
    """Pools the encoder's last layer over boxes, which have shape (boxes, 4) and are in the input's pixels.

    It works on the principal components, and expands only the results to all channels. For a batch, the boxes and all
    stated shapes have a leading axis of inputs.
    """

    def __init__(self, features: ImageFeatures | FeatureBatch) -> None:
        self._map = features.maps[VIT_LAST]
        self._cell_counts_xy = create_constant(features.size, self._map.codes.device) // CELL_PX
        cumulative_sums = (self._map.codes * self._map.steps[..., None, None, :]).cumsum(-3).cumsum(-2)
        self._summed_area_table = functional.pad(cumulative_sums, (0, 0, 1, 0, 1, 0))

    def pool_roi(self, xyxy_px: Tensor) -> Tensor:
        """Return embeddings of shape (boxes, channels), weighted toward the centers, which have least background."""
        bins = self._pool_bins(xyxy_px, margin_bins=0)
        return self._expand_components(_compute_center_weighted_mean(bins))

    def pool_context(self, xyxy_px: Tensor) -> PooledContext:
        bins = self._pool_bins(xyxy_px, margin_bins=1)
        inner_bins = bins[..., 1:-1, 1:-1, :]
        roi = _compute_center_weighted_mean(inner_bins)
        context = (bins.sum(BIN_AXES) - inner_bins.sum(BIN_AXES)) / CONTEXT_BIN_COUNT
        bin_directions = functional.normalize(bins.flatten(*BIN_AXES), dim=-1)
        similarities = bin_directions @ functional.normalize(roi, dim=-1)[..., None]
        return PooledContext(self._expand_components(roi), self._expand_components(context), similarities[..., 0])

    def _pool_bins(self, xyxy_px: Tensor, margin_bins: int) -> Tensor:
        """Return the means over a 3×3 grid on each box, extended by a margin, shape (boxes, rows, columns, rank)."""
        bin_wh_px = ((xyxy_px[..., 2:] - xyxy_px[..., :2]) / BINS_PER_SIDE).clamp(min=1)
        line_indices = torch.arange(-margin_bins, BINS_PER_SIDE + 1 + margin_bins, device=xyxy_px.device)
        grid_lines_px = xyxy_px[..., None, :2] + line_indices[:, None] * bin_wh_px[..., None, :]
        corner_sums = self._interpolate_table(grid_lines_px / CELL_PX)
        bin_sums = corner_sums.diff(dim=-3).diff(dim=-2)
        return bin_sums * (CELL_PX**2 / bin_wh_px.prod(-1))[..., None, None, None]

    def _interpolate_table(self, grid_lines: Tensor) -> Tensor:
        """Read the summed-area table bilinearly at every crossing of each box's x and y lines.

        `grid_lines` is in cells, shape (boxes, lines, 2). The result has shape (boxes, lines, lines, rank).
        `grid_sample` is several times slower.
        """
        *batch_shape, row_count, column_count, rank = self._summed_area_table.shape
        grid_lines = grid_lines.clamp(min=0).minimum(self._cell_counts_xy)
        lower = grid_lines.long().minimum(self._cell_counts_xy - 1)
        x_indices, y_indices = torch.stack([lower, lower + 1], dim=-1).unbind(-2)
        x_weights, y_weights = torch.stack([lower + 1 - grid_lines, grid_lines - lower], dim=-1).unbind(-2)
        # The tables of all inputs are stacked, so each input's rows have an offset.
        input_indices = torch.arange(math.prod(batch_shape), device=grid_lines.device).view(*batch_shape, 1, 1, 1)
        y_indices = y_indices + input_indices * row_count
        # Both have shape (boxes, lines, lines, 2, 2): the four table entries around each crossing.
        indices = y_indices[..., :, None, :, None] * column_count + x_indices[..., None, :, None, :]
        weights = y_weights[..., :, None, :, None] * x_weights[..., None, :, None, :]
        table = self._summed_area_table.flatten(0, -2)
        if torch.compiler.is_exporting():  # embedding_bag becomes a loop in ONNX
            return (table[indices] * weights[..., None]).sum((-3, -2))
        sums = functional.embedding_bag(
            indices.reshape(-1, 4), table, mode="sum", per_sample_weights=weights.reshape(-1, 4)
        )
        return sums.view(*indices.shape[:-2], rank)

    def _expand_components(self, coefficients: Tensor) -> Tensor:
        return coefficients @ self._map.basis + self._map.mean[..., None, :]


def _compute_center_weighted_mean(bins: Tensor) -> Tensor:
    """Average the mean of all bins with the center bin. `bins` has shape (boxes, 3, 3, rank)."""
    return (bins.mean(BIN_AXES) + bins[..., 1, 1, :]) / 2
