import numpy as np
import pytest

from boxloop_model.data.box_batch import BoxBatch
from boxloop_model.data.boxes import Boxes, compute_iou_matrix
from boxloop_model.data.dataset import LabeledImage
from boxloop_model.data.images import LazyImage
from boxloop_model.features.tile_grid import TileGrid
from boxloop_model.features.tiling import SMALL_INPUT_SIDE_PX, TilingConfig, select_tiling


def create_examples(image_size, box_side_px):
    boxes = Boxes.from_classes([0, 0, box_side_px, box_side_px], [0], 1)
    return [LabeledImage(LazyImage("key", image_size, None), boxes)]


def test_tiling_follows_the_box_sizes():
    assert select_tiling(create_examples((640, 480), 60)) == TilingConfig()
    assert select_tiling(create_examples((640, 480), 300)) == TilingConfig(SMALL_INPUT_SIDE_PX)
    assert select_tiling(create_examples((4000, 3000), 12)).tile_scale >= 6


def test_tiling_has_hysteresis():
    current = select_tiling(create_examples((2000, 1500), 26))
    assert current.tile_scale > 1
    assert select_tiling(create_examples((2000, 1500), 30)) == TilingConfig()
    assert select_tiling(create_examples((2000, 1500), 30), current) == current


@pytest.mark.parametrize("seed", range(20))
def test_each_small_object_lies_completely_in_some_tile(seed):
    rng = np.random.default_rng(seed)
    size = tuple(rng.integers(900, 5000, 2).tolist())
    tiling = TilingConfig(tile_scale=float(rng.uniform(1.5, 8)))
    corners = rng.uniform(0, np.subtract(size, 12), (200, 2))
    objects = Boxes.from_classes(np.hstack([corners, corners + 12]), range(200), 200)  # NMS is per class
    grid = TileGrid(size, tiling)
    tile_boxes = [tile.map_boxes(objects).resize(tile.size, grid.tile_input_size) for tile in tiling.create_tiles(size)]
    [detections] = grid.merge_boxes(BoxBatch.from_boxes([objects[:0]]), BoxBatch.from_boxes(tile_boxes)).to_box_list()
    iou = compute_iou_matrix(objects, detections)
    assert iou.max(axis=1).min() > 0.99  # every object is detected
    assert iou.max(axis=0).min() > 0.99  # no truncated box remains
