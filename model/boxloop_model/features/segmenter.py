"""SAM 2 (arXiv 2408.00714), frozen: it encodes an image once, and then turns each box or click into a mask."""

import threading
from functools import cached_property, lru_cache
from typing import Any, NamedTuple

import numpy as np
import safetensors.torch
import torch
from PIL import Image
from torch import Tensor

from boxloop_model.data.boxes import Array
from boxloop_model.data.images import LazyImage
from boxloop_model.runtime.device import DeviceConfig
from boxloop_model.runtime.normalization import IMAGENET_MEAN, IMAGENET_STD
from boxloop_model.runtime.weights import PretrainedWeights, find_weights
from boxloop_model.utils.cache import Cache

MODEL_TYPES = ("sam2", "sam2_video")
INPUT_SIDE_PX = 512
"""Half of the side that SAM 2 was trained on, which encodes five times as fast. Images are stretched to a square."""
STRIDES = (4, 8, 16)
MAX_IMAGES_IN_MEMORY = 8


class Prompt(NamedTuple):
    """What marks one object, in the pixels of its image."""

    xyxy_px: Array | None = None
    """Shape (4,)."""
    points_px: Array = np.zeros((0, 2))
    """x and y, shape (points, 2)."""
    is_positive: Array = np.zeros(0, bool)
    """Whether each point is on the object, shape (points,)."""


class MaskCandidates(NamedTuple):
    logits: Tensor
    """On the CPU, shape (candidates, rows, columns). The grid stretches over the whole image."""
    predicted_ious: Tensor
    """The segmenter's own estimate, shape (candidates,)."""


class Segmenter:
    """The weights are downloaded and loaded on first use. One thread may encode while another one decodes."""

    def __init__(self, source: str, device_name: str, cache: Cache, input_side_px: int = INPUT_SIDE_PX) -> None:
        self._source = source
        self._device_name = device_name
        self._cache = cache
        self._input_side_px = input_side_px
        self._load_lock = threading.Lock()
        self._loaded_network: Any = None
        self._get_feature_maps = lru_cache(MAX_IMAGES_IN_MEMORY)(self._load_feature_maps)

    @cached_property
    def weights(self) -> PretrainedWeights:
        return find_weights(self._source, MODEL_TYPES)

    def get_feature_maps(self, image: LazyImage) -> list[Tensor]:
        """Return one map per entry of STRIDES, each of shape (1, channels, rows, columns)."""
        return self._get_feature_maps(_KeyedImage(image))

    def prepare(self, image: LazyImage) -> None:
        """Do all work that does not depend on a prompt."""
        self.load_network()
        self.get_feature_maps(image)

    @torch.no_grad()
    def decode(self, image: LazyImage, prompt: Prompt, is_ambiguous: bool = False) -> MaskCandidates:
        """Return one candidate, or three if `is_ambiguous`: roughly the whole, a small part and a larger part."""
        scale = np.divide(self._input_side_px, image.size)
        inputs = {}
        if prompt.xyxy_px is not None:
            inputs["input_boxes"] = self._to_coordinates(prompt.xyxy_px * np.tile(scale, 2))
        if len(prompt.points_px):
            inputs["input_points"] = self._to_coordinates(prompt.points_px * scale)
            inputs["input_labels"] = torch.tensor(prompt.is_positive, device=self._device).long()[None, None]
        feature_maps = self.get_feature_maps(image)
        output = self.load_network()(image_embeddings=feature_maps, multimask_output=is_ambiguous, **inputs)
        return MaskCandidates(output.pred_masks[0, 0].cpu(), output.iou_scores[0, 0].cpu())

    @cached_property
    def _device(self) -> torch.device:
        return DeviceConfig.select(self._device_name).device

    def _to_coordinates(self, values_px: Array) -> Tensor:
        """SAM 2 takes pixel indices, to which it adds 0.5."""
        return torch.tensor(values_px - 0.5, dtype=torch.float32, device=self._device)[None, None]

    def load_network(self) -> Any:
        """Return the network, which only the first call loads."""
        with self._load_lock:
            if self._loaded_network is None:
                from transformers import Sam2Config, Sam2Model

                keys = ("vision_config", "prompt_encoder_config", "mask_decoder_config")
                config = Sam2Config(**{key: self.weights.config.get(key) for key in keys})
                config.prompt_encoder_config.image_size = self._input_side_px
                config.vision_config.backbone_feature_sizes = [[self._input_side_px // each] * 2 for each in STRIDES]
                self._loaded_network = self.weights.load(Sam2Model, config=config).to(self._device)
            return self._loaded_network

    def _load_feature_maps(self, keyed: _KeyedImage) -> list[Tensor]:
        key = f"segmenter {self.weights.fingerprint} {self._input_side_px} {keyed.image.key}"
        if content := self._cache.get(key):
            maps = safetensors.torch.load(content)
        else:
            maps = self._encode(keyed.image)
            self._cache.put(key, safetensors.torch.save(maps))
        return [maps[str(stride)].to(self._device, torch.float32) for stride in STRIDES]

    def _encode(self, image: LazyImage) -> dict[str, Tensor]:
        """Return the maps by stride, in float16, so that results do not depend on whether they were cached."""
        resized = image.get_pixels().resize((self._input_side_px,) * 2, Image.Resampling.BILINEAR)
        normalized = (np.asarray(resized) / 255 - IMAGENET_MEAN) / IMAGENET_STD
        pixels = torch.tensor(normalized, dtype=torch.float32, device=self._device).permute(2, 0, 1)[None]
        maps = self.load_network().get_image_embeddings(pixels)
        return {str(stride): each.half().cpu().contiguous() for stride, each in zip(STRIDES, maps, strict=True)}


class _KeyedImage:
    """Compares images by their content hash. Each request has its own `LazyImage` of the same content."""

    def __init__(self, image: LazyImage) -> None:
        self.image = image

    def __hash__(self) -> int:
        return hash(self.image.key)

    def __eq__(self, other: object) -> bool:
        return isinstance(other, _KeyedImage) and self.image.key == other.image.key
