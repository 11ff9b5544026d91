"""The inputs of the proxy detector: one short vector per cell of 16 px, from frozen networks, kept in memory."""

from collections.abc import Callable, Sequence
from functools import cache
from typing import NamedTuple

import numpy as np
import safetensors.torch
import torch
from torch import Tensor
from torch.nn import functional

from boxloop_model.data.images import LazyImage
from boxloop_model.detectors.compact.backbone import PretrainedBackbone, create_backbone
from boxloop_model.detectors.settings import DetectorSettings
from boxloop_model.features.store import FeatureStore
from boxloop_model.features.tiling import TilingConfig
from boxloop_model.features.types import RESNET_LAYER2, VIT_INTERMEDIATE, VIT_LAST
from boxloop_model.runtime.device import DeviceConfig
from boxloop_model.utils.hashing import compute_hash
from common import FEATURE_CACHE

SEMANTIC_RANK = 64
MIDDLE_RANK = 48
FINE_RANK = 16
CONTEXT_RANK = 8  # the leading components of the middle map, which a cell also gets from its neighbors
AFFINITY_DISTANCES = (1, 2, 4, 8)  # in cells
PCA_IMAGE_COUNT = 24


class Maps(NamedTuple):
    """Each has the shape (channels, rows, columns)."""

    semantic: Tensor
    """At a stride of 16 or 32 px."""
    middle: Tensor
    """At 16 px."""
    fine: Tensor
    """At 8 px."""


class Projection(NamedTuple):
    mean: Tensor
    components: Tensor
    """Shape (channels, rank), scaled so that the results have a mean variance of 1."""

    def apply(self, feature_map: Tensor) -> Tensor:
        return ((feature_map.permute(1, 2, 0) - self.mean) @ self.components).permute(2, 0, 1)


@cache
def load_compact_backbone():
    pretrained = PretrainedBackbone.find(DetectorSettings().compact_backbone)
    network = create_backbone(pretrained.architecture)
    pretrained.load_into(network)
    return pretrained, network.eval().to(memory_format=torch.channels_last)


@cache
def load_feature_store():
    settings = DetectorSettings()
    return FeatureStore(settings.encoder, settings.proposer, DeviceConfig.select("cpu"), FEATURE_CACHE)


@torch.no_grad()
def compute_compact_maps(image: LazyImage) -> Maps:
    """Run the compact detector's pretrained MobileNetV4."""
    pretrained, network = load_compact_backbone()
    resized = image.get_pixels().resize(TilingConfig().compute_input_size(image.size))
    pixels = (torch.from_numpy(np.array(resized)) / 255 - torch.tensor(pretrained.mean)) / torch.tensor(pretrained.std)
    *_, fine, middle, semantic = network(pixels.permute(2, 0, 1)[None])
    return Maps(semantic[0].sqrt(), middle[0], fine[0])


def compute_quick_maps(image: LazyImage) -> Maps:
    """Expand the quick detector's cached maps of DINOv2 and DETR."""
    input_size = TilingConfig().compute_input_size(image.size)
    maps = load_feature_store().get_features(image, input_size, with_proposals=False).maps
    selected = [maps[name] for name in (VIT_LAST, VIT_INTERMEDIATE, RESNET_LAYER2)]
    return Maps(*(((each.codes * each.steps) @ each.basis + each.mean).permute(2, 0, 1) for each in selected))


BACKBONES: dict[str, Callable[[LazyImage], Maps]] = {"compact": compute_compact_maps, "quick": compute_quick_maps}


class CellFeatures:
    """The features of one backbone, reduced to the principal components of the first of `images`."""

    def __init__(self, backbone: str, images: Sequence[LazyImage]) -> None:
        self._compute_maps = BACKBONES[backbone]
        sample = images[:PCA_IMAGE_COUNT]
        self.fingerprint = compute_hash(backbone, [image.key for image in sample])
        ranks = (SEMANTIC_RANK, MIDDLE_RANK, FINE_RANK)
        maps_by_level = zip(*map(self._compute_maps, sample), strict=True)
        self._projections = list(map(fit_projection, maps_by_level, ranks, strict=True))
        self._cells_by_key: dict[str, Tensor] = {}

    def get_cells(self, image: LazyImage) -> Tensor:
        """Return float16 of shape (rows, columns, channels). The first SEMANTIC_RANK channels are the embedding."""
        if image.key not in self._cells_by_key:
            key = f"proxy cells {self.fingerprint} {image.key}"
            content = FEATURE_CACHE.get(key)
            if content is None:
                content = safetensors.torch.save({"cells": self._compute_cells(image)})
                FEATURE_CACHE.put(key, content)
            self._cells_by_key[image.key] = safetensors.torch.load(content)["cells"]
        return self._cells_by_key[image.key]

    def _compute_cells(self, image: LazyImage) -> Tensor:
        semantic, middle, fine = map(Projection.apply, self._projections, self._compute_maps(image), strict=True)
        semantic = functional.interpolate(semantic[None], middle.shape[1:], mode="bilinear")[0]
        directions = functional.normalize(middle, dim=0)
        parts = [semantic, middle, functional.pixel_unshuffle(fine, 2)]
        parts += [neighbor / 2 for neighbor in list_neighbors(middle[:CONTEXT_RANK], 1)]
        for distance in AFFINITY_DISTANCES:
            neighbors = list_neighbors(directions, distance)
            parts += [4 * (directions * neighbor).sum(0, keepdim=True) - 2 for neighbor in neighbors]
        return torch.cat(parts).permute(1, 2, 0).half().contiguous()


def fit_projection(feature_maps: Sequence[Tensor], rank: int) -> Projection:
    vectors = torch.cat([feature_map.flatten(1).T for feature_map in feature_maps])
    variances, components = torch.linalg.eigh(vectors.T.cov())
    components = components[:, -rank:].flip(1)
    signs = components.gather(0, components.abs().argmax(0, keepdim=True)).sign()  # `eigh` leaves them arbitrary
    return Projection(vectors.mean(0), components * signs / variances[-rank:].mean().sqrt())


def list_neighbors(feature_map: Tensor, distance: int) -> list[Tensor]:
    """Return `feature_map` shifted by `distance` cells in each of eight directions, padded with zeros."""
    _, row_count, column_count = feature_map.shape
    padded = functional.pad(feature_map, [distance] * 4)
    offsets = (0, distance, 2 * distance)
    return [
        padded[:, top : top + row_count, left : left + column_count]
        for top in offsets
        for left in offsets
        if (top, left) != (distance, distance)
    ]
