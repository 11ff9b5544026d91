"""A trained compact detector, and the schema of its model.json."""

from collections.abc import Sequence
from pathlib import Path
from typing import NamedTuple

import numpy as np
import torch
from pydantic import NonNegativeInt
from torch import Tensor

from boxloop_model.data.boxes import Boxes
from boxloop_model.detectors.compact.network import CompactConfig, CompactNetwork
from boxloop_model.detectors.full.model import FullModel, FullModelMetadata
from boxloop_model.detectors.model_files import convert_load_errors, read_model, write_model
from boxloop_model.runtime.device import DeviceConfig


class CompactMetadata(CompactConfig, FullModelMetadata):
    backbone_fingerprint: str
    """A hash of the pretrained weights that `checkpoint_source` names."""
    trained_fingerprints: list[str]
    """The fingerprints of the labeled images that it was trained on."""
    pseudo_labeled_count: NonNegativeInt
    """The number of images with a teacher's boxes in its last training."""
    prequential_sample_count: NonNegativeInt


class PrequentialSample(NamedTuple):
    """A labeled image's boxes, and the prediction for it from before it was trained on."""

    ground_truth: Boxes
    prediction: Boxes


class CompactModel(FullModel):
    """The DetectionModel of the compact detector. It shares the batched inference of the full detectors."""

    network: CompactNetwork
    metadata: CompactMetadata

    def __init__(
        self, network: CompactNetwork, metadata: CompactMetadata, prequential_samples: Sequence[PrequentialSample] = ()
    ) -> None:
        super().__init__(network, metadata)
        self.prequential_samples = prequential_samples

    @classmethod
    def load(cls, directory: Path, device_config: DeviceConfig) -> CompactModel:
        """Load a saved model. It contains all its weights, so nothing is downloaded."""
        metadata, tensors = read_model(directory, CompactMetadata)
        with convert_load_errors(directory):
            network = CompactNetwork(metadata, device_config)
            prequential_samples = load_tensors(network, tensors, metadata.prequential_sample_count)
        return cls(network, metadata, prequential_samples)

    def save(self, directory: Path) -> None:
        write_model(directory, self.metadata, collect_tensors(self.network, self.prequential_samples))

    def get_prequential_predictions(self) -> tuple[list[Boxes], list[Boxes]]:
        ground_truths = [sample.ground_truth for sample in self.prequential_samples]
        return ground_truths, [sample.prediction for sample in self.prequential_samples]


def collect_tensors(network: CompactNetwork, samples: Sequence[PrequentialSample]) -> dict[str, Tensor]:
    tensors = dict(network.model.state_dict())
    for index, sample in enumerate(samples):
        for field, boxes in sample._asdict().items():
            tensors[_format_key(index, field)] = torch.from_numpy(np.hstack([boxes.xyxy_px, boxes.class_scores]))
    return tensors


def load_tensors(network: CompactNetwork, tensors: dict[str, Tensor], sample_count: int) -> list[PrequentialSample]:
    """Copy the weights in a result of `collect_tensors` to `network`, and return its samples."""
    weights = dict(tensors)
    samples = [
        PrequentialSample(*(_to_boxes(weights.pop(_format_key(index, field))) for field in PrequentialSample._fields))
        for index in range(sample_count)
    ]
    network.model.load_state_dict(weights)
    return samples


def _format_key(sample_index: int, field: str) -> str:
    """Return a key of weights.safetensors. So the field names of `PrequentialSample` are stored."""
    return f"prequential.{sample_index}.{field}"


def _to_boxes(table: Tensor) -> Boxes:
    return Boxes(table[:, :4].numpy(), table[:, 4:].numpy())
