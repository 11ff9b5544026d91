"""A fixed grid of tiles, in tensor operations of fixed shapes. `tiling.py` defines the grid."""

import math
from collections.abc import Callable

import numpy as np
import torch
from torch import Tensor, nn
from torch.nn import functional

from boxloop_model.data.box_batch import BoxBatch, compute_ious, compute_nms_mask
from boxloop_model.data.boxes import Size
from boxloop_model.features.tiling import SMALL_OBJECT_PX, TilingConfig

MAX_BOXES_BEFORE_NMS = 1500
MAX_MERGED_BOXES = 500
TILE_NMS_IOU = 0.55
TILE_BORDER_PX = 3  # in input pixels; a box this near to a tile's inner edge was truncated by it


def resize_bilinearly(images: Tensor, size: Size) -> Tensor:
    width, height = size
    is_downscaling = width * height < math.prod(images.shape[2:])
    return functional.interpolate(images, (height, width), mode="bilinear", antialias=is_downscaling)


class TileGrid(nn.Module):
    """Splits images of `size` into tiles, and merges the boxes of the tiles with those of the whole image."""

    offsets_px: Tensor
    """Each tile's left, top, left and top in the image, shape (tiles, 1, 4)."""
    is_inner_edge: Tensor
    """Whether each tile's left, top, right and bottom edge is inside the image, shape (tiles, 1, 4)."""
    tile_input_xyxy_px: Tensor
    """The edges of a tile's input, shape (4,)."""
    tile_scales: Tensor
    """The factors from the xyxy coordinates of a tile's input to image pixels, shape (4,)."""
    overview_scales: Tensor
    """The same for the overview, which is the whole image as one input."""

    def __init__(
        self, size: Size, tiling: TilingConfig, resize_images: Callable[[Tensor, Size], Tensor] = resize_bilinearly
    ) -> None:
        super().__init__()
        self._resize_images = resize_images
        tiles = tiling.create_tiles(size)
        self.tile_size = tiles[0].size
        self.tile_input_size = tiling.compute_input_size(self.tile_size)
        self.overview_size = tiling.compute_input_size(size)
        self.corners_px = [(round(-tile.affine[0, 2]), round(-tile.affine[1, 2])) for tile in tiles]
        offsets_px = np.tile(self.corners_px, 2)[:, None]
        edges_px = offsets_px + np.array([0, 0, *self.tile_size])
        self.register_buffer("is_inner_edge", torch.from_numpy(edges_px != [0, 0, *size]), persistent=False)
        for name, values in {
            "offsets_px": offsets_px,
            "tile_input_xyxy_px": [0, 0, *self.tile_input_size],
            "tile_scales": np.tile(np.divide(self.tile_size, self.tile_input_size), 2),
            "overview_scales": np.tile(np.divide(size, self.overview_size), 2),
        }.items():
            self.register_buffer(name, torch.tensor(values, dtype=torch.float32), persistent=False)

    def create_overviews(self, images: Tensor) -> Tensor:
        """Resize `images`, of shape (images, 3, height, width), to `overview_size`."""
        return self._resize_images(images, self.overview_size)

    def crop_tiles(self, images: Tensor) -> Tensor:
        """Return the tiles at `tile_input_size`, image by image, shape (images × tiles, 3, height, width)."""
        width, height = self.tile_size
        tiles = [images.narrow(2, top, height).narrow(3, left, width) for left, top in self.corners_px]
        return self._resize_images(torch.stack(tiles, dim=1).flatten(0, 1), self.tile_input_size)

    def merge_boxes(self, overview_boxes: BoxBatch, tile_boxes: BoxBatch) -> BoxBatch:
        """Return each image's boxes in its pixels. The arguments are in the pixels of their inputs.

        The overview contributes the boxes that it resolves, because a tile's edge can truncate those.
        """
        longer_sides_px = (overview_boxes.xyxy_px[..., 2:] - overview_boxes.xyxy_px[..., :2]).amax(-1)
        large_boxes = overview_boxes.scale_coordinates(self.overview_scales)
        boxes = BoxBatch.join([large_boxes.mask_boxes(longer_sides_px > SMALL_OBJECT_PX), self._map_tiles(tile_boxes)])
        boxes = boxes.select_top_k(MAX_BOXES_BEFORE_NMS)
        classes = boxes.class_scores.argmax(-1)
        is_same_class = classes[:, None] == classes[..., None]
        is_duplicate = is_same_class & (compute_ious(boxes.xyxy_px, boxes.xyxy_px) > TILE_NMS_IOU)
        return boxes.mask_boxes(compute_nms_mask(is_duplicate)).select_top_k(MAX_MERGED_BOXES)

    def _map_tiles(self, boxes: BoxBatch) -> BoxBatch:
        """Join the tiles of each image, without the boxes that an inner edge truncates."""
        xyxy_px = boxes.xyxy_px.unflatten(0, (-1, len(self.corners_px)))
        class_scores = boxes.class_scores.unflatten(0, (-1, len(self.corners_px)))
        is_near_edge = (xyxy_px - self.tile_input_xyxy_px).abs() < TILE_BORDER_PX
        is_truncated = (is_near_edge & self.is_inner_edge).any(-1)
        joined = BoxBatch((xyxy_px * self.tile_scales + self.offsets_px).flatten(1, 2), class_scores.flatten(1, 2))
        return joined.mask_boxes(~is_truncated.flatten(1, 2))
