"""Copies a checkpoint into a network with other classes. A missing tensor is an error, never a random layer."""

from collections.abc import Sequence
from typing import NamedTuple

from torch import Tensor

from boxloop_model.data.dataset import Label
from boxloop_model.detectors.full.checkpoints import PretrainedCheckpoint
from boxloop_model.detectors.full.network import Network, is_class_layer
from boxloop_model.errors import WeightsError

BACKBONE_PREFIXES = ("backbone.body", "backbone.features")


class _ClassMapping(NamedTuple):
    checkpoint_class_count: int
    network_class_count: int
    checkpoint_class_by_label: dict[int, int]
    first_class_index: int


def transfer_weights(checkpoint: PretrainedCheckpoint, network: Network, labels: Sequence[Label]) -> None:
    """Initialize `network` in place. In class layers, labels without a pretrained class keep their random weights."""
    network_tensors = network.model.state_dict()
    for name in network_tensors:
        is_required = not checkpoint.is_backbone_only or name.startswith(BACKBONE_PREFIXES)
        if is_required and name not in checkpoint.tensors:
            raise WeightsError(
                f"Checkpoint {checkpoint.source} lacks the tensor {name}. "
                f"Use a checkpoint of {network.config.detector} or of its backbone."
            )

    mapping = _ClassMapping(
        checkpoint.class_count, len(labels), checkpoint.match_labels(labels), network.first_class_index
    )
    for name in network_tensors.keys() & checkpoint.tensors.keys():
        source = checkpoint.tensors[name]
        destination = network_tensors[name]
        has_same_shape = source.shape == destination.shape
        # With equal class counts the shapes match, but named classes may still be in another order.
        needs_class_mapping = not has_same_shape or (bool(checkpoint.class_names) and is_class_layer(name))
        if needs_class_mapping and _copy_class_rows(name, source, destination, mapping):
            continue
        if not has_same_shape:
            raise WeightsError(
                f"Tensor {name} in checkpoint {checkpoint.source} has shape {tuple(source.shape)}, "
                f"expected {tuple(destination.shape)}. Use a checkpoint of {network.config.detector}."
            )
        destination.copy_(source)


def _copy_class_rows(name: str, source: Tensor, destination: Tensor, mapping: _ClassMapping) -> bool:
    """Copy the rows of the background and of the matched classes. Return False if the shapes fit no class layer.

    The first dimension of a class layer has equally many rows for each class, and optionally for the background.
    """
    for background_count in (1, 0):
        source_class_count = mapping.checkpoint_class_count + background_count
        destination_class_count = mapping.network_class_count + background_count
        rows_per_class = len(destination) // destination_class_count
        if (
            len(source) != rows_per_class * source_class_count
            or len(destination) != rows_per_class * destination_class_count
            or source.shape[1:] != destination.shape[1:]
        ):
            continue
        source_by_class = _view_by_class(name, source, source_class_count, rows_per_class)
        destination_by_class = _view_by_class(name, destination, destination_class_count, rows_per_class)
        offset = mapping.first_class_index
        if background_count:
            background_index = 0 if offset else -1
            destination_by_class[background_index] = source_by_class[background_index]
        for label_index, checkpoint_class in mapping.checkpoint_class_by_label.items():
            destination_by_class[offset + label_index] = source_by_class[offset + checkpoint_class]
        return True
    return False


def _view_by_class(name: str, tensor: Tensor, class_count: int, rows_per_class: int) -> Tensor:
    """Return a view of shape (class_count, rows_per_class, …) that shares its memory with `tensor`."""
    if "bbox_pred" in name:  # Faster R-CNN's box regressor has four consecutive rows per class
        return tensor.unflatten(0, (class_count, rows_per_class))
    return tensor.unflatten(0, (rows_per_class, class_count)).transpose(0, 1)  # all classes for each anchor in turn
