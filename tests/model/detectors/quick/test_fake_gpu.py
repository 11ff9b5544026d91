"""Runs the quick detector's heads on fake CUDA tensors, which need no GPU.

They raise an error if devices are mixed, if a value is read on the host, or if a shape depends on values.
"""

from functools import partial

import numpy as np
import pytest
import torch
from torch._subclasses.fake_tensor import FakeTensorMode

from boxloop_model.data.box_batch import BoxBatch
from boxloop_model.detectors.quick.ensemble import EnsembleWeights
from boxloop_model.detectors.quick.forward import merge_tile_predictions, predict_sources
from boxloop_model.detectors.quick.heads.dense_loss import compute_dense_loss
from boxloop_model.detectors.quick.heads.refiner import sample_jittered_crops
from boxloop_model.detectors.quick.network import QUERY_CHANNELS_KEY, QuickNetwork
from boxloop_model.evaluation.calibration import Calibration
from boxloop_model.features.factorization import MAP_RANKS
from boxloop_model.features.tile_grid import TileGrid
from boxloop_model.features.tiling import TilingConfig
from boxloop_model.features.types import MAP_STRIDES_PX, FeatureBatch, FeatureMap, Proposals
from boxloop_model.runtime.device import DeviceConfig
from support.images import create_random_boxes

GPU = torch.device("cuda:0")
CHANNEL_COUNT = 128
CLASS_COUNT = 3
PRETRAINED_CLASS_COUNT = 9
create_fake = partial(torch.empty, device=GPU)


@pytest.fixture
def network():
    channel_counts = dict.fromkeys([*MAP_RANKS, QUERY_CHANNELS_KEY], CHANNEL_COUNT)
    return QuickNetwork(channel_counts, CLASS_COUNT, DeviceConfig(torch.device("cpu"), torch.float32))


def create_features(input_count, size):
    width, height = size
    maps = {
        name: FeatureMap(
            create_fake(input_count, height // stride, width // stride, MAP_RANKS[name], dtype=torch.int8),
            create_fake(input_count, MAP_RANKS[name]),
            create_fake(input_count, MAP_RANKS[name], CHANNEL_COUNT),
            create_fake(input_count, CHANNEL_COUNT),
        )
        for name, stride in MAP_STRIDES_PX.items()
    }
    proposals = (create_fake(input_count, 100, columns) for columns in (4, PRETRAINED_CLASS_COUNT, CHANNEL_COUNT))
    return FeatureBatch(maps, Proposals(*proposals), create_fake(input_count, 3, height, width))


def test_prediction_with_tiles_stays_on_the_gpu(network):
    grid = TileGrid((1280, 960), TilingConfig(tile_scale=2))
    weights = EnsembleWeights(0.25, np.array([0, 0.5, 1], np.float32), 0.5, Calibration())
    with FakeTensorMode(allow_non_fake_inputs=True):
        replace_with_fakes(network, grid)
        class_map = create_fake(PRETRAINED_CLASS_COUNT, CLASS_COUNT)

        def predict(input_count, size, named_boxes):
            features = create_features(input_count, size)
            return predict_sources(input_count, size, class_map, network, features, features.proposals, named_boxes)

        overviews = predict(2, grid.overview_size, BoxBatch(create_fake(2, 300, 4), create_fake(2, 300, CLASS_COUNT)))
        tiles = predict(2 * len(grid.corners_px), grid.tile_input_size, None)
        boxes = weights.combine_batch(merge_tile_predictions(grid, overviews, tiles))
    assert (boxes.class_scores.device, boxes.class_scores.shape) == (GPU, (2, 300, CLASS_COUNT))


def test_the_dense_loss_and_the_refiner_crops_stay_on_the_gpu(network):
    ground_truths = [create_random_boxes(np.random.default_rng(0), count) for count in (5, 0)]
    with FakeTensorMode(allow_non_fake_inputs=True):
        replace_with_fakes(network.train())
        maps = {name: batch.cast(torch.float32) for name, batch in create_features(2, (256, 256)).maps.items()}
        output = network.dense(maps)
        loss = compute_dense_loss(output, ground_truths, create_fake(CLASS_COUNT), [frozenset({1}), frozenset()])
        jittered = sample_jittered_crops(create_features(1, (256, 256)), create_fake(5, 4), crop_count=16)
        deltas = network.refiner(jittered.crops)
    assert (loss.device, loss.shape) == (GPU, ())
    assert (deltas.device, deltas.shape) == (GPU, jittered.target_deltas.shape)


def replace_with_fakes(*modules):
    for module in modules:
        for name, tensor in [*module.named_parameters(), *module.named_buffers()]:
            owner_name, _, attribute = name.rpartition(".")
            fake = create_fake(tensor.shape, dtype=tensor.dtype)
            if isinstance(tensor, torch.nn.Parameter):
                fake = torch.nn.Parameter(fake, requires_grad=False)
            setattr(module.get_submodule(owner_name), attribute, fake)
