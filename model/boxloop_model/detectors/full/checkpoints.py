"""Loads the pretrained weights from which a full detector starts."""

import json
from collections.abc import Sequence
from dataclasses import dataclass, field
from pathlib import Path
from typing import Any

import safetensors.torch
import torch
from pydantic import BaseModel
from safetensors import SafetensorError
from torch import Tensor

from boxloop_model.data.dataset import Label
from boxloop_model.detectors.full.architectures import TORCHVISION_NETWORKS
from boxloop_model.detectors.full.network import Color
from boxloop_model.detectors.pretrained_classes import compute_class_map
from boxloop_model.errors import WeightsError
from boxloop_model.runtime.batch_norm import BATCH_NORM_EPSILON
from boxloop_model.runtime.weights import PREPROCESSOR_CONFIG_FILE, find_weights, read_config
from boxloop_model.utils.error_causes import format_cause


class _PreprocessorSchema(BaseModel):
    """The keys of preprocessor_config.json that are used."""

    do_normalize: bool | None = True
    image_mean: Color | None = None
    image_std: Color | None = None


@dataclass(frozen=True)
class PretrainedCheckpoint:
    source: str
    """A URL, a path or a hub name."""
    tensors: dict[str, Tensor]
    """The keys are those of `Network.model.state_dict()`."""
    class_count: int = 0
    """The number of classes without the background, or 0 if the checkpoint has only a backbone."""
    class_names: dict[int, str] = field(default_factory=dict)
    """By class index. It is empty if the checkpoint does not name its classes."""
    config_fields: dict[str, Any] = field(default_factory=dict)
    """The fields of NetworkConfig that the checkpoint determines."""

    @property
    def is_backbone_only(self) -> bool:
        return self.class_count == 0

    def match_labels(self, labels: Sequence[Label]) -> dict[int, int]:
        """Map the index of each label that has a pretrained class to the index of that class in the checkpoint."""
        class_map = compute_class_map(labels, self.class_names)
        return {index: int(column.argmax()) for index, column in enumerate(class_map.T) if column.any()}


def load_checkpoint(detector_name: str, checkpoint_source: str | None) -> PretrainedCheckpoint:
    """Return the initial weights of a full detector. `checkpoint_source` applies only to torchvision detectors."""
    if detector_name not in TORCHVISION_NETWORKS:
        return _load_transformers_checkpoint(detector_name)
    if checkpoint_source:
        return _load_custom_checkpoint(detector_name, checkpoint_source)
    return _load_coco_checkpoint(detector_name)


def _load_coco_checkpoint(detector_name: str) -> PretrainedCheckpoint:
    weights = TORCHVISION_NETWORKS[detector_name].coco_weights
    try:
        tensors = weights.get_state_dict(progress=False, check_hash=True, weights_only=True, map_location="cpu")
    except Exception as error:
        raise WeightsError(
            f"The COCO weights of {detector_name} could not be downloaded from {weights.url} ({format_cause(error)}). "
            f"Check the network, put that file in {Path(torch.hub.get_dir()) / 'checkpoints'}, "
            "or set BOXLOOP_CHECKPOINT to a safetensors file."
        ) from None  # a traceback would print the original message, with its credentials
    # The normalization layers were trained with an epsilon of 0. The factor cancels the epsilon that they use here.
    for name in [name for name in tensors if name.endswith("running_var")]:
        tensors[name.replace("running_var", "weight")] *= (1 + BATCH_NORM_EPSILON / tensors[name]).sqrt()
    class_names = dict(enumerate(weights.meta["categories"][1:]))  # the first category is the background
    return _convert_detector_tensors(detector_name, weights.url, tensors, class_names)


def _load_custom_checkpoint(detector_name: str, source: str) -> PretrainedCheckpoint:
    """Load a whole detector or an image classifier's backbone from a file, a directory or the model hub."""
    network_class = TORCHVISION_NETWORKS[detector_name]
    tensors = _read_safetensors(source)
    if network_class.class_bias_name in tensors:
        return _convert_detector_tensors(detector_name, source, tensors, class_names={})
    return PretrainedCheckpoint(source, network_class.rename_backbone_tensors(tensors))


def _read_safetensors(source: str) -> dict[str, Tensor]:
    path = Path(source).expanduser()
    if not path.is_file():
        if path.suffix in (".safetensors", ".pth", ".pt"):
            raise WeightsError(f"There is no file {path}. Correct BOXLOOP_CHECKPOINT.")
        path = min(find_weights(source, None).directory.glob("*.safetensors"))
    try:
        return safetensors.torch.load_file(path)
    except SafetensorError as error:
        raise WeightsError(f"{path} is not a safetensors file. Convert it: pickles are never loaded.") from error
    except OSError as error:
        raise WeightsError(f"{path} cannot be read ({format_cause(error)}). Correct BOXLOOP_CHECKPOINT.") from error


def _convert_detector_tensors(
    detector_name: str, source: str, tensors: dict[str, Tensor], class_names: dict[int, str]
) -> PretrainedCheckpoint:
    """Load a whole detector's tensors into a torchvision model, which renames the layers of older releases."""
    network_class = TORCHVISION_NETWORKS[detector_name]
    num_classes = len(tensors[network_class.class_bias_name]) // network_class.biases_per_class
    model = network_class.build_model(num_classes)
    try:
        missing_names = model.load_state_dict(tensors, strict=False).missing_keys
    except RuntimeError as error:
        raise WeightsError(
            f"The tensor shapes of checkpoint {source} do not match {detector_name}. "
            f"Set BOXLOOP_CHECKPOINT to a {detector_name} checkpoint."
        ) from error
    return PretrainedCheckpoint(
        source,
        {name: tensor for name, tensor in model.state_dict().items() if name not in missing_names},
        class_count=num_classes - 1,
        class_names=class_names,
        config_fields=network_class.detector_normalization,
    )


def _load_transformers_checkpoint(source: str) -> PretrainedCheckpoint:
    from transformers import AutoModelForObjectDetection

    weights = find_weights(source, None)
    model = weights.load(AutoModelForObjectDetection)
    config = json.loads(model.config.to_json_string(use_diff=False))
    if config.get("eval_size"):  # RT-DETR, D-FINE: with it, inference omits the position embeddings that training uses
        config["eval_size"] = None
    normalization = _read_normalization(weights.directory / PREPROCESSOR_CONFIG_FILE)
    return PretrainedCheckpoint(
        source,
        model.state_dict(),
        class_count=model.config.num_labels,
        class_names=dict(model.config.id2label),
        config_fields={"transformers_config": config, **normalization},
    )


def _read_normalization(path: Path) -> dict[str, Color]:
    """Return the NetworkConfig fields `mean` and `std` of a preprocessor configuration, if it specifies them."""
    if not path.exists():
        return {}
    config = read_config(path, _PreprocessorSchema)
    if not config.get("do_normalize", True):
        return {"mean": (0, 0, 0), "std": (1, 1, 1)}
    if config.get("image_mean") and config.get("image_std"):
        return {"mean": config["image_mean"], "std": config["image_std"]}
    return {}
