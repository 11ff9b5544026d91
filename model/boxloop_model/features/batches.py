"""Stacks the features of equally sized inputs into batches on a device."""

from collections.abc import Sequence

import torch
from torch import Tensor
from torchvision.transforms.functional import pil_to_tensor

from boxloop_model.features.types import FeatureBatch, FeatureMap, ImageFeatures, Proposals
from boxloop_model.runtime.device import DeviceConfig


def stack_features(features_by_input: Sequence[ImageFeatures], device_config: DeviceConfig) -> FeatureBatch:
    """The batch has proposals if every input has them."""
    maps = {
        name: stack_maps([features.maps[name] for features in features_by_input], device_config)
        for name in features_by_input[0].maps
    }
    pixels = _stack_tensors([pil_to_tensor(features.decode_pixels()) for features in features_by_input], device_config)
    proposals = [features.proposals for features in features_by_input if features.proposals]
    has_proposals = len(proposals) == len(features_by_input)
    return FeatureBatch(maps, stack_proposals(proposals, device_config) if has_proposals else None, pixels.float())


def stack_maps(feature_maps: Sequence[FeatureMap], device_config: DeviceConfig) -> FeatureMap:
    """The tensors keep their dtypes, so that the codes reach a GPU as bytes."""
    tensors_by_field = zip(*(vars(feature_map).values() for feature_map in feature_maps), strict=True)
    return FeatureMap(*(_stack_tensors(tensors, device_config) for tensors in tensors_by_field))


def stack_proposals(proposals_by_input: Sequence[Proposals], device_config: DeviceConfig) -> Proposals:
    tensors_by_field = zip(*(vars(proposals).values() for proposals in proposals_by_input), strict=True)
    return Proposals(*(_stack_tensors(tensors, device_config) for tensors in tensors_by_field))


def _stack_tensors(tensors: Sequence[Tensor], device_config: DeviceConfig) -> Tensor:
    return device_config.upload(torch.stack(list(tensors)))
