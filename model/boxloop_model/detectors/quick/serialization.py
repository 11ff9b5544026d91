"""The stored form of a quick model: its metadata, and the tensors of its network and its prequential samples."""

from collections.abc import Callable, Sequence
from pathlib import Path
from typing import Literal, NamedTuple, Self

import numpy as np
import torch
from pydantic import BaseModel, Field, FiniteFloat, model_validator
from torch import Tensor

from boxloop_model.data.boxes import Boxes
from boxloop_model.data.dataset import Label
from boxloop_model.detectors.model_files import check_class_count, convert_load_errors, read_model, write_model
from boxloop_model.detectors.open_vocabulary.model import OpenVocabularyMetadata, OpenVocabularyModel
from boxloop_model.detectors.open_vocabulary.trainer import OpenVocabularyTrainer
from boxloop_model.detectors.quick.ensemble import HeadPredictions, PrequentialSample
from boxloop_model.detectors.quick.network import QuickNetwork
from boxloop_model.errors import WeightsError
from boxloop_model.evaluation.calibration import Calibration
from boxloop_model.features.store import FeatureStore
from boxloop_model.features.tiling import MAX_TILE_SCALE, SMALL_INPUT_SIDE_PX, TilingConfig
from boxloop_model.utils.stored_keys import ALIAS_CONFIG, store_as

INITIAL_DIRECTORY = "initial"
NETWORK_KEY_PREFIX = "heads."
OPEN_VOCABULARY_KEY_PREFIX = "open_vocabulary."


class QuickModelMetadata(BaseModel):
    """The content of model.json. `QuickModel` describes the fields."""

    model_config = ALIAS_CONFIG

    format: Literal[1] = 1
    detector: Literal["quick"] = "quick"
    labels: list[Label]
    thresholds: list[FiniteFloat]
    encoder: str
    proposer: str
    feature_fingerprint: str = store_as("features")
    tiling: TilingConfig = store_as("layout")
    proposal_weight: float = store_as("proposal_share", ge=0, le=1)
    pretrained_weights: list[FiniteFloat] = store_as("pretrained_shares")
    channel_counts: dict[str, int] | None = store_as("channels")
    """None for a model without a network."""
    prequential_sample_count: int = store_as("trial_count")
    trained_fingerprints: list[str] = store_as("learned")
    training_scale: float | None = store_as("effort", default=None)
    seed: int | None = None
    is_preliminary: bool = False
    calibration: Calibration | None = None
    open_vocabulary: OpenVocabularyMetadata | None = None
    open_vocabulary_weight: float = Field(default=0, ge=0, le=1)
    initial_fingerprint: str | None = None
    has_initial_model: bool = False
    """Whether INITIAL_DIRECTORY belongs to the model."""

    @model_validator(mode="after")
    def _check_consistency(self) -> Self:
        """The messages name the stored keys, since a user reads them beside the file."""
        check_class_count(len(self.labels), thresholds=self.thresholds, pretrained_shares=self.pretrained_weights)
        if self.open_vocabulary_weight and (self.open_vocabulary is None or self.open_vocabulary.labels != self.labels):
            raise ValueError("open_vocabulary_weight needs an open_vocabulary model with the same labels")
        if self.tiling.input_side_px < SMALL_INPUT_SIDE_PX or not 1 <= self.tiling.tile_scale <= MAX_TILE_SCALE:
            raise ValueError(
                f"layout needs frame_px >= {SMALL_INPUT_SIDE_PX} and a zoom from 1 to {MAX_TILE_SCALE}, "
                f"but has {self.tiling.input_side_px} and {self.tiling.tile_scale}"
            )
        return self


class QuickModelParts(NamedTuple):
    metadata: QuickModelMetadata
    feature_store: FeatureStore
    network: QuickNetwork | None
    open_vocabulary: OpenVocabularyModel | None
    prequential_samples: list[PrequentialSample]


def write_quick_model(
    directory: Path,
    metadata: QuickModelMetadata,
    network: QuickNetwork | None,
    open_vocabulary: OpenVocabularyModel | None,
    prequential_samples: Sequence[PrequentialSample],
) -> None:
    tensors = dict(network.state_dict(prefix=NETWORK_KEY_PREFIX)) if network else {}
    if open_vocabulary:
        tensors |= open_vocabulary.heads.state_dict(prefix=OPEN_VOCABULARY_KEY_PREFIX)
    for index, sample in enumerate(prequential_samples):
        tensors |= _serialize_sample(sample, index)
    write_model(directory, metadata, tensors)


def read_quick_model(
    directory: Path,
    get_feature_store: Callable[[QuickModelMetadata], FeatureStore],
    open_vocabulary_trainer: OpenVocabularyTrainer,
) -> QuickModelParts:
    """Raise WeightsError if the files are damaged, or if the frozen networks differ from those used in training."""
    metadata, tensors = read_model(directory, QuickModelMetadata)
    feature_store = get_feature_store(metadata)
    if feature_store.fingerprint != metadata.feature_fingerprint:
        raise WeightsError(
            f"The model in {directory} was trained on other weights than {metadata.encoder} and {metadata.proposer} "
            "hold now. Restore those weights, or train again."
        )
    with convert_load_errors(directory):
        network = _deserialize_network(metadata, tensors, feature_store)
        sample_count = metadata.prequential_sample_count
        samples = [_deserialize_sample(tensors, index, len(metadata.labels)) for index in range(sample_count)]
        if _format_sample_key(sample_count, "truth") in tensors:
            raise ValueError(f"the weights have more trials than the metadata's trial_count of {sample_count}")
    open_vocabulary = None
    if metadata.open_vocabulary:
        state_dict = _select_tensors(tensors, OPEN_VOCABULARY_KEY_PREFIX)
        open_vocabulary = open_vocabulary_trainer.restore(metadata.open_vocabulary, state_dict, directory)
    return QuickModelParts(metadata, feature_store, network, open_vocabulary, samples)


def _select_tensors(tensors: dict[str, Tensor], prefix: str) -> dict[str, Tensor]:
    return {key.removeprefix(prefix): tensor for key, tensor in tensors.items() if key.startswith(prefix)}


def _deserialize_network(
    metadata: QuickModelMetadata, tensors: dict[str, Tensor], feature_store: FeatureStore
) -> QuickNetwork | None:
    state_dict = _select_tensors(tensors, NETWORK_KEY_PREFIX)
    if not metadata.channel_counts:
        if state_dict:
            raise ValueError(
                f"the metadata describes no heads, but the weights have {len(state_dict)} tensors for them"
            )
        return None
    network = QuickNetwork(metadata.channel_counts, len(metadata.labels), feature_store.device_config)
    network.load_state_dict(state_dict)
    return network


def _serialize_sample(sample: PrequentialSample, index: int) -> dict[str, Tensor]:
    """Return one tensor per set of boxes, shape (boxes, 4 + classes): the coordinates, then the class scores."""
    boxes_by_part = {
        "dense": sample.predictions.dense,
        "proposals": sample.predictions.proposals,
        "pretrained": sample.predictions.pretrained,
        "open_vocabulary": sample.predictions.open_vocabulary,
        "truth": sample.ground_truth,
    }
    return {
        _format_sample_key(index, part): torch.from_numpy(np.hstack([boxes.xyxy_px, boxes.class_scores]))
        for part, boxes in boxes_by_part.items()
    }


def _deserialize_sample(tensors: dict[str, Tensor], index: int, class_count: int) -> PrequentialSample:
    def read_boxes(part: str) -> Boxes:
        key = _format_sample_key(index, part)
        if key not in tensors:
            raise ValueError(f"tensor {key} is missing")
        table = tensors[key].numpy()
        if table.shape[1:] != (4 + class_count,):
            raise ValueError(f"tensor {key} has shape {table.shape}, expected {4 + class_count} columns")
        return Boxes(table[:, :4], table[:, 4:])

    has_open_vocabulary = _format_sample_key(index, "open_vocabulary") in tensors  # not in release 0.2.2
    predictions = HeadPredictions(
        dense=read_boxes("dense"),
        proposals=read_boxes("proposals"),
        pretrained=read_boxes("pretrained"),
        open_vocabulary=read_boxes("open_vocabulary") if has_open_vocabulary else Boxes.empty(class_count),
    )
    return PrequentialSample(predictions, read_boxes("truth"))


def _format_sample_key(index: int, part: str) -> str:
    return f"trials.{index}.{part}"
