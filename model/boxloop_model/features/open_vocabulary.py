"""The frozen outputs of OWL-ViT or OWLv2: a box and an embedding per image patch, and a query vector per phrase.

OWL-ViT scores a patch for a phrase as `(cosine(projection(patch), text) + shift) * scale`. Here the projection is
moved from the patch to the text. So a phrase is scored on cached patches with one product, and without the network.
"""

from functools import cached_property, lru_cache
from typing import Any, NamedTuple

import numpy as np
import safetensors.torch
import torch
from PIL import Image
from torch import Tensor, nn
from torch.nn import functional
from torchvision.ops import box_convert

from boxloop_model.data.images import LazyImage
from boxloop_model.errors import WeightsError
from boxloop_model.runtime.device import DeviceConfig
from boxloop_model.runtime.weights import PretrainedWeights, find_weights
from boxloop_model.utils.cache import Cache
from boxloop_model.utils.error_causes import format_cause

PATCH_FORMAT_VERSION = 1
TOKENIZER_FILES = ("vocab.json", "merges.txt", "tokenizer_config.json", "special_tokens_map.json")
CLIP_MEAN = (0.48145466, 0.4578275, 0.40821073)
CLIP_STD = (0.26862954, 0.26130258, 0.27577711)
MEMORY_CACHE_IMAGE_COUNT = 64  # 1.8 MB each with owlvit-base-patch32
PHRASE_BATCH_SIZE = 256


class PatchFeatures(NamedTuple):
    """The patches of one image. For a batch, each tensor has a leading axis of images."""

    embeddings: Tensor
    """Shape (patches, channels)."""
    xyxy_normalized: Tensor
    """Each patch's box as fractions of the image's size, shape (patches, 4)."""
    logit_scales: Tensor
    """Shape (patches, 1), as is `logit_shifts`."""
    logit_shifts: Tensor

    def compute_logits(self, queries: Tensor) -> Tensor:
        """Score every patch for `queries` from `PatchStore.encode_phrases`. Return the shape (patches, phrases)."""
        products = functional.linear(self.embeddings, queries[:, :-1], queries[:, -1])
        return products * self.logit_scales + self.logit_shifts


class PatchEncoder(nn.Module):
    def __init__(self, weights: PretrainedWeights) -> None:
        from transformers import AutoModelForZeroShotObjectDetection

        super().__init__()
        self.network: Any = weights.load(AutoModelForZeroShotObjectDetection)
        self.input_side_px: int = self.network.config.vision_config.image_size
        self.pixel_mean = nn.Buffer(255 * torch.tensor(CLIP_MEAN)[:, None, None])
        self.pixel_std = nn.Buffer(255 * torch.tensor(CLIP_STD)[:, None, None])

    def forward(self, pixels: Tensor) -> PatchFeatures:
        """`pixels` holds RGB values from 0 to 255, shape (images, 3, `input_side_px`, `input_side_px`)."""
        feature_map = self.network.image_embedder((pixels - self.pixel_mean) / self.pixel_std)[0].float()
        embeddings = feature_map.flatten(1, 2)
        class_head = self.network.class_head
        with torch.autocast(pixels.device.type, enabled=False):  # bfloat16 would round the boxes to 3 px
            xyxy_normalized = box_convert(self.network.box_predictor(embeddings, feature_map), "cxcywh", "xyxy")
            scales = functional.elu(class_head.logit_scale(embeddings)) + 1
            shifts = class_head.logit_shift(embeddings)
            projection_norms = class_head.dense0(embeddings).norm(dim=-1, keepdim=True) + 1e-6
        return PatchFeatures(embeddings, xyxy_normalized.clamp(0, 1), scales / projection_norms, shifts * scales)


class PatchStore:
    """The patch features of one OWL-ViT model, which is loaded at the first cache miss.

    New features are returned after a round trip through the cache's format, so a result never depends on the cache.
    """

    def __init__(self, source: str, device_config: DeviceConfig, cache: Cache) -> None:
        self.weights = find_weights(source, ("owlvit", "owlv2"), TOKENIZER_FILES)
        self.fingerprint = f"{PATCH_FORMAT_VERSION}-{self.weights.fingerprint}"
        self.device_config = device_config
        self._cache = cache
        self.get_features = lru_cache(MEMORY_CACHE_IMAGE_COUNT)(self._read_features)
        self.encode_phrases = lru_cache(8)(self._encode_phrases)

    @cached_property
    def encoder(self) -> PatchEncoder:
        return PatchEncoder(self.weights).to(self.device_config.device)

    @cached_property
    def _tokenizer(self) -> Any:
        from transformers import CLIPTokenizer

        missing_names = [name for name in TOKENIZER_FILES if not (self.weights.directory / name).is_file()]
        try:
            if missing_names:  # transformers would create a tokenizer with an empty vocabulary
                raise FileNotFoundError(f"{missing_names[0]} is missing")
            return CLIPTokenizer.from_pretrained(self.weights.directory)
        except Exception as error:
            raise WeightsError(
                f"The tokenizer of {self.weights.source} cannot be loaded ({format_cause(error)}). Download it again."
            ) from error

    def _read_features(self, image: LazyImage) -> PatchFeatures:
        key = f"patches {self.fingerprint} {image.key}"
        content = self._cache.get(key)
        if content is None:
            content = self._encode_image(image)
            self._cache.put(key, content)
        return PatchFeatures(**{name: tensor.float() for name, tensor in safetensors.torch.load(content).items()})

    @torch.no_grad()
    def _encode_image(self, image: LazyImage) -> bytes:
        side_px = self.encoder.input_side_px
        resized = image.get_pixels().resize((side_px, side_px), Image.Resampling.BICUBIC)
        pixels = self.device_config.upload(torch.from_numpy(np.array(resized))).permute(2, 0, 1)[None]
        with self.device_config.autocast():
            features = self.encoder(pixels.float())
        tensors = features._replace(embeddings=features.embeddings.half())._asdict()
        return safetensors.torch.save({name: tensor[0].cpu().contiguous() for name, tensor in tensors.items()})

    @torch.no_grad()
    def _encode_phrases(self, phrases: tuple[str, ...]) -> Tensor:
        """Return a query per phrase, shape (phrases, channels + 1). The last column is a bias."""
        network = self.encoder.network
        clip = network.get_submodule(network.config.model_type)
        max_length = network.config.text_config.max_position_embeddings
        tokens = self._tokenizer(list(phrases), padding="max_length", truncation=True, max_length=max_length)
        text_embeddings = []
        for token_ids in torch.tensor(tokens["input_ids"]).split(PHRASE_BATCH_SIZE):
            # The attention is causal, so the padding needs no mask.
            output = clip.text_model(self.device_config.upload(token_ids))
            text_embeddings.append(clip.text_projection(output.pooler_output))
        projection = network.class_head.dense0
        projection_matrix = torch.cat([projection.weight, projection.bias[:, None]], dim=1)
        return (functional.normalize(torch.cat(text_embeddings), dim=1) @ projection_matrix).cpu()
