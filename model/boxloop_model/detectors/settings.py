"""The detectors' names and settings. Importing this module does not import torch."""

import re
from pathlib import Path
from typing import Annotated

from pydantic import AfterValidator, BaseModel, Field

from boxloop_model.errors import BoxloopError

AUTO = "auto"
QUICK = "quick"
COMPACT = "compact"
OPEN_VOCABULARY = "open-vocabulary"
TORCHVISION_DETECTORS = ("faster-rcnn", "retinanet", "ssd")
BUILT_IN_DETECTORS = (AUTO, QUICK, COMPACT, OPEN_VOCABULARY, *TORCHVISION_DETECTORS)
DEFAULT_SEGMENTER = "facebook/sam2.1-hiera-tiny"
HUB_NAME_PATTERN = re.compile(r"\w[\w.-]*/\w[\w.-]*")
PRELIMINARY_TRAINING_SCALE = 0.25
"""The factor on `DetectorSettings.effort` for a preliminary model."""


def _normalize_name(name: str) -> str:
    """Return a built-in name in lower case, a directory as an absolute path, or a hub name as it is."""
    if name.lower() in BUILT_IN_DETECTORS:
        return name.lower()
    path = Path(name).expanduser()
    if name and path.is_dir():
        return str(path.resolve())
    if path.is_file() or not HUB_NAME_PATTERN.fullmatch(name):
        raise ValueError(f"use one of {', '.join(BUILT_IN_DETECTORS)}, or a transformers model's hub name or directory")
    return name


def check_detector(name: str) -> str:
    """Return the name to store for a detector, after checking that it can be trained. Downloads a hub model."""
    try:
        name = _normalize_name(name)
    except ValueError as error:
        raise BoxloopError(f"There is no detector {name!r}: {error}.") from error
    if name not in BUILT_IN_DETECTORS:
        from transformers.models.auto.modeling_auto import MODEL_FOR_OBJECT_DETECTION_MAPPING_NAMES

        from boxloop_model.runtime.weights import find_weights

        find_weights(name, tuple(MODEL_FOR_OBJECT_DETECTION_MAPPING_NAMES))
    return name


DetectorName = Annotated[str, Field(min_length=1, max_length=1000), AfterValidator(_normalize_name)]


class DetectorSettings(BaseModel):
    """Each field name is also an environment variable: `effort` is BOXLOOP_EFFORT."""

    detector: DetectorName = AUTO
    """A built-in name, or the hub name or directory of a transformers object detection model."""
    encoder: str = "facebook/dinov2-small"
    """The hub name or directory of the quick detector's DINOv2 model."""
    proposer: str = "facebook/detr-resnet-50"
    """The hub name or directory of the quick detector's DETR model."""
    open_vocabulary: bool = True
    """Whether the quick detector may also find the labels by their names."""
    open_vocabulary_model: str = "google/owlvit-base-patch32"
    """The hub name or directory of the open-vocabulary detector's OWL-ViT model."""
    compact_backbone: str = "timm/mobilenetv4_conv_small.e2400_r224_in1k"
    """The hub name or directory of the compact detector's timm model."""
    segmenter: str = DEFAULT_SEGMENTER
    """The hub name or directory of the SAM 2 model for polygons, masks, rotated boxes and clicks."""
    tighten_boxes: bool = False
    """Whether full training tests if the segmenter improves plain boxes. The model uses it only if it does."""
    full_detector: DetectorName = "faster-rcnn"
    """The detector that `auto` trains as the quick detector's challenger."""
    full_from: int = Field(default=300, ge=2)
    """The number of labeled images from which `auto` trains the challenger."""
    checkpoint: str | None = None
    """The initial weights of a torchvision detector, instead of its published COCO weights."""
    image_size: int | None = Field(default=None, ge=96, le=4096)
    """The side in pixels of a square with the same area as a full or compact detector's input."""
    device: str = Field(default="auto", pattern=r"^(auto|cpu|cuda(:\d+)?)$")
    effort: float = Field(default=1.0, ge=0.05, le=20)
    """The multiplier for the number of training steps and of augmented images."""
    seed: int = Field(default=0, ge=0, lt=2**32)
