"""Detects settings that have no effect on `train`, `predict` or `simulate`.

One .env file may serve the server and these commands, so most of them yield a warning. A checkpoint or an image size
that training would not use is an error, because the model would not be the one requested.
"""

from collections.abc import Mapping, Sequence

from boxloop.cli.trainer_factory import create_cached_trainer
from boxloop.settings import ENV_PREFIX, Settings
from boxloop_model.detectors.settings import (
    AUTO,
    COMPACT,
    OPEN_VOCABULARY,
    QUICK,
    TORCHVISION_DETECTORS,
    DetectorSettings,
)
from boxloop_model.errors import BoxloopError
from boxloop_model.strategies.interface import StrategySettings

FIXED_SIZE_DETECTORS = (QUICK, OPEN_VOCABULARY, "ssd")


def check_training_settings(
    settings: Settings, image_count: int, strategy_names: Sequence[str] | None = None, has_teacher: bool = False
) -> list[str]:
    """Return warnings for training on `image_count` images. `strategy_names` are those of a simulation."""
    detectors = _list_trained_detectors(settings, image_count)
    has_challenger = len(detectors) > 1
    if has_teacher:
        detectors.insert(0, QUICK)
    context = f"this run trains {' and '.join(detectors)}"
    if settings.detector == AUTO and not has_challenger:
        context += f" only (auto adds a full detector with a GPU and at least {settings.full_from} images)"
    if settings.checkpoint is not None and not set(detectors) & set(TORCHVISION_DETECTORS):
        raise BoxloopError(
            f"The checkpoint {settings.checkpoint!r} applies only to {', '.join(TORCHVISION_DETECTORS)}, "
            f"but {context}. "
            f"Give one of those as --detector, or remove --checkpoint and {ENV_PREFIX}CHECKPOINT."
        )
    if settings.image_size is not None and set(detectors) <= set(FIXED_SIZE_DETECTORS):
        raise BoxloopError(
            f"{ENV_PREFIX}IMAGE_SIZE={settings.image_size} does not apply to {' or '.join(FIXED_SIZE_DETECTORS)}, "
            f"and {context}. Give another --detector, or unset it."
        )
    reasons = {"threshold": "a model learns its own thresholds"}
    if QUICK not in detectors:
        reasons |= dict.fromkeys(("encoder", "proposer"), context)
    has_open_vocabulary_member = QUICK in detectors and settings.open_vocabulary
    if OPEN_VOCABULARY not in detectors and not has_open_vocabulary_member:
        reasons["open_vocabulary_model"] = context
    if COMPACT not in detectors:
        reasons["compact_backbone"] = context
    if detectors == [OPEN_VOCABULARY]:
        reasons["effort"] = context
    if not has_challenger:
        reasons |= dict.fromkeys(("full_detector", "full_from"), context)
    if strategy_names is not None:
        reasons["strategy"] = "--strategy selects the strategies to simulate"
        # StrategySettings holds CALD's settings, which a plugin (module:Class) may read too.
        if not any(name.lower() == "cald" or not name.isidentifier() for name in strategy_names):
            reasons |= dict.fromkeys(StrategySettings.model_fields, "cald is not among the strategies")
    return _format_warnings(settings, reasons)


def check_prediction_settings(settings: Settings, applies_threshold: bool) -> list[str]:
    """Return warnings for predicting with a saved model."""
    reasons = dict.fromkeys(DetectorSettings.model_fields, "it applies to training, and the model is already trained")
    del reasons["device"]
    if not applies_threshold:
        reasons["threshold"] = "results for a COCO file include all candidate boxes, as scoring requires"
    return _format_warnings(settings, reasons)


def _list_trained_detectors(settings: Settings, image_count: int) -> list[str]:
    if settings.detector != AUTO:
        return [settings.detector]
    challenger = create_cached_trainer(settings).get_challenger(AUTO, image_count)
    return [QUICK, settings.full_detector] if challenger else [QUICK]


def _format_warnings(settings: Settings, reasons: Mapping[str, str]) -> list[str]:
    """Return a warning for each field in `reasons` that differs from its default."""
    return [
        f"{ENV_PREFIX}{name.upper()}={getattr(settings, name)} has no effect: {reason}."
        for name, reason in reasons.items()
        if getattr(settings, name) != Settings.model_fields[name].default
    ]
