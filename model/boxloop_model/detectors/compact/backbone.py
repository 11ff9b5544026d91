"""Creates a timm backbone, and reads its pretrained weights. timm is imported on first use, as it takes seconds."""

from dataclasses import dataclass
from typing import Any

import safetensors.torch
from pydantic import BaseModel
from torch import Tensor

from boxloop_model.detectors.full.network import Color
from boxloop_model.errors import WeightsError
from boxloop_model.runtime.normalization import IMAGENET_MEAN, IMAGENET_STD
from boxloop_model.runtime.weights import CONFIG_FILE, PretrainedWeights, find_weights, read_config
from boxloop_model.utils.error_causes import format_cause

MAP_STRIDES_PX = (8, 16, 32)
REMEDY = "Set BOXLOOP_COMPACT_BACKBONE to a timm MobileNet, EfficientNet or ResNet."


class _Preprocessing(BaseModel):
    mean: Color = IMAGENET_MEAN
    std: Color = IMAGENET_STD


class _TimmConfig(BaseModel):
    """The keys of a timm model's config.json."""

    architecture: str | None = None
    pretrained_cfg: _Preprocessing = _Preprocessing()


@dataclass(frozen=True)
class PretrainedBackbone:
    weights: PretrainedWeights
    architecture: str
    mean: Color
    std: Color

    @classmethod
    def find(cls, source: str) -> PretrainedBackbone:
        """Return the timm model `source`, a hub name or a directory."""
        weights = find_weights(source, None)
        config = _TimmConfig.model_validate(read_config(weights.directory / CONFIG_FILE, _TimmConfig))
        if config.architecture is None:
            raise WeightsError(f"{source} is not a timm model: its {CONFIG_FILE} has no key 'architecture'. {REMEDY}")
        return cls(weights, config.architecture, config.pretrained_cfg.mean, config.pretrained_cfg.std)

    def load_into(self, backbone: Any) -> None:
        """Copy the weights to a result of `create_backbone`. Those of the classifier are ignored."""
        source = self.weights.source
        try:
            tensors: dict[str, Tensor] = {}
            for path in self.weights.directory.glob("*.safetensors"):
                tensors |= safetensors.torch.load_file(path)
            missing_names = backbone.load_state_dict(tensors, strict=False).missing_keys
        except (OSError, RuntimeError, safetensors.SafetensorError) as error:
            raise WeightsError(
                f"The weights {source} cannot be loaded ({format_cause(error)}). Download them again."
            ) from error
        if missing_names:
            raise WeightsError(f"The weights {source} lack the tensor {min(missing_names)}. {REMEDY}")


def create_backbone(architecture: str) -> Any:
    """Return a randomly initialized timm network whose last outputs are maps at `MAP_STRIDES_PX`. Downloads nothing."""
    import timm

    # timm treats a name with a prefix such as "hf-hub:" as an address.
    if not architecture.isidentifier() or not timm.is_model(architecture):
        raise WeightsError(f"timm {timm.__version__} has no architecture {architecture!r}. {REMEDY}")
    try:
        backbone: Any = timm.create_model(architecture, features_only=True)
    except RuntimeError as error:
        raise WeightsError(f"{architecture} has no feature maps ({format_cause(error)}). {REMEDY}") from error
    strides_px = tuple(backbone.feature_info.reduction())
    if strides_px[-len(MAP_STRIDES_PX) :] != MAP_STRIDES_PX:
        raise WeightsError(f"{architecture} has maps at the strides {strides_px}, expected {MAP_STRIDES_PX}. {REMEDY}")
    return backbone
