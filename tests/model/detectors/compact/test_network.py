"""The compact network's geometry, tiles and backbone, without training."""

import json

import numpy as np
import pytest
import torch
from torch._subclasses.fake_tensor import FakeTensorMode

from boxloop_model.data.box_batch import BoxBatch
from boxloop_model.data.boxes import Boxes
from boxloop_model.data.dataset import LabeledImage
from boxloop_model.data.images import LazyImage
from boxloop_model.detectors.compact.backbone import PretrainedBackbone, create_backbone
from boxloop_model.detectors.compact.geometry import select_geometry
from boxloop_model.detectors.compact.network import CompactConfig, CompactNetwork
from boxloop_model.errors import WeightsError
from boxloop_model.features.tile_grid import TileGrid
from boxloop_model.features.tiling import TilingConfig
from boxloop_model.runtime.device import DeviceConfig
from support.images import create_boxes

CPU = DeviceConfig(torch.device("cpu"), torch.float32)
GPU = DeviceConfig(torch.device("cuda:0"), torch.float32)
ARCHITECTURE = "mobilenetv4_conv_small"
SIZE = (640, 480)
TILING = TilingConfig(input_side_px=160, tile_scale=2)


@pytest.mark.parametrize("tiling", [TilingConfig(), TILING], ids=["whole", "tiled"])
def test_prediction_stays_on_the_gpu(tiling):
    """Fake CUDA tensors raise an error if devices are mixed, a value is read on the host, or a shape depends on one."""
    config = CompactConfig(detector="compact", class_count=3, size=SIZE, architecture=ARCHITECTURE, tiling=tiling)
    network = CompactNetwork(config, CPU).eval().requires_grad_(False)
    network.device_config = GPU
    with FakeTensorMode(allow_non_fake_inputs=True):
        tensors = {
            name: torch.empty(tensor.shape, dtype=tensor.dtype, device=GPU.device)
            for name, tensor in [*network.named_parameters(), *network.named_buffers()]
        }
        arguments = (torch.empty(2, 3, SIZE[1], SIZE[0], device=GPU.device), torch.ones(3, device=GPU.device))
        boxes = torch.func.functional_call(network, tensors, arguments).boxes
    assert (boxes.xyxy_px.device, len(boxes.xyxy_px)) == (GPU.device, 2)


@pytest.mark.parametrize(
    ("image_size", "box_side_px", "input_side_px", "expected_size", "has_tiles"),
    [
        ((640, 480), 100, None, (416, 320), False),
        ((640, 480), 12, None, (640, 480), False),
        ((4000, 3000), 30, None, (1920, 1440), True),
        ((4000, 3000), 30, 222, (256, 192), False),
        ((200, 150), 2, None, (640, 480), False),
    ],
)
def test_geometry_follows_the_box_sizes(image_size, box_side_px, input_side_px, expected_size, has_tiles):
    example = LabeledImage(LazyImage("key", image_size, None), create_boxes([0, 0, box_side_px, box_side_px, 1]))
    size, tiling = select_geometry([example], input_side_px)
    assert (size, bool(tiling.create_tiles(size))) == (expected_size, has_tiles)


def test_tile_boxes_are_merged_in_image_pixels_without_duplicates_or_truncated_boxes():
    grid = TileGrid(SIZE, TILING)
    # The second box is in the overlap of two tiles, and the third is larger than a tile.
    objects = create_boxes([600, 440, 640, 480, 0.9], [205, 20, 225, 40, 0.8], [100, 150, 500, 400, 0.7])
    tile_boxes = [tile.map_boxes(objects).resize(tile.size, grid.tile_input_size) for tile in TILING.create_tiles(SIZE)]
    assert sum(map(len, tile_boxes)) > len(objects) + 1
    overview_boxes = objects[2:].resize(SIZE, grid.overview_size)
    empty = Boxes.empty(1)
    merged = grid.merge_boxes(
        BoxBatch.from_boxes([empty, overview_boxes]), BoxBatch.from_boxes([empty] * len(tile_boxes) + tile_boxes)
    ).to_box_list()
    assert len(merged[0]) == 0
    np.testing.assert_allclose(merged[1].xyxy_px, objects.xyxy_px, atol=0.01)


@pytest.mark.parametrize("architecture", ["no_such_network", "hf-hub:timm/resnet50.a1_in1k"])
def test_an_unknown_architecture_is_rejected(architecture):
    with pytest.raises(WeightsError, match=r"has no architecture.*BOXLOOP_COMPACT_BACKBONE"):
        create_backbone(architecture)


def test_a_model_of_another_library_is_rejected():
    with pytest.raises(WeightsError, match="not a timm model"):
        PretrainedBackbone.find("facebook/dinov2-small")


def test_damaged_weights_are_reported(tmp_path):
    (tmp_path / "config.json").write_text(json.dumps({"architecture": ARCHITECTURE}))
    (tmp_path / "model.safetensors").write_bytes(b"truncated")
    with pytest.raises(WeightsError, match="cannot be loaded"):
        PretrainedBackbone.find(str(tmp_path)).load_into(create_backbone(ARCHITECTURE))
