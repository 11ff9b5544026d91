"""The scan embedding: the pooled maps of a small pretrained network on a thumbnail."""

from collections.abc import Sequence

import numpy as np
import torch
from PIL import Image

from boxloop_model.data.boxes import Array, scale_xyxy
from boxloop_model.data.thumbnails import resize_to_square
from boxloop_model.detectors.compact.backbone import PretrainedBackbone, create_backbone
from boxloop_model.runtime.device import DeviceConfig

THUMBNAIL_SIDE_PX = 256
POOLED_MAP_COUNT = 2  # the last ones, at the strides 16 and 32
POOLING_EXPONENT = 3  # of the generalized mean; above 1, a small object counts for more than its area
QUERY_MARGIN = 0.5  # around an example box, as a fraction of its side


class ScanEmbedder:
    def __init__(self, backbone_source: str, device_name: str) -> None:
        """`backbone_source` is a timm model's hub name or directory. Raises WeightsError if it is unavailable."""
        backbone = PretrainedBackbone.find(backbone_source)
        network = create_backbone(backbone.architecture)
        backbone.load_into(network)
        self._device = DeviceConfig.select(device_name).device
        self._network = network.eval().to(self._device, memory_format=torch.channels_last)
        self._mean = 255 * torch.tensor(backbone.mean, device=self._device)
        self._std = 255 * torch.tensor(backbone.std, device=self._device)

    @torch.no_grad()
    def compute_embeddings(self, thumbnails: Sequence[Image.Image]) -> Array:
        """Return uint8 of shape (images, channels) for squares of THUMBNAIL_SIDE_PX. Only directions have meaning."""
        pixels = torch.from_numpy(np.stack([np.asarray(thumbnail) for thumbnail in thumbnails])).to(self._device)
        feature_maps = self._network(((pixels - self._mean) / self._std).permute(0, 3, 1, 2))[-POOLED_MAP_COUNT:]
        pooled = [each.relu().pow(POOLING_EXPONENT).mean((2, 3)).pow(1 / POOLING_EXPONENT) for each in feature_maps]
        embeddings = torch.cat([each / each.mean(1, keepdim=True).clamp(min=1e-6) for each in pooled], dim=1)
        scales = 255 / embeddings.amax(1, keepdim=True).clamp(min=1e-6)
        return (embeddings * scales).round().byte().cpu().numpy()

    def embed_example(self, image: Image.Image, xyxy_normalized: Array) -> Array:
        """Return the embeddings of a box with its surroundings and of its whole image, shape (2, channels)."""
        top_left, bottom_right = scale_xyxy(xyxy_normalized, image.size).reshape(2, 2)
        margins_px = np.maximum(QUERY_MARGIN * np.abs(bottom_right - top_left), 1)
        left, top = np.maximum(np.minimum(top_left, bottom_right) - margins_px, 0).tolist()
        right, bottom = np.minimum(np.maximum(top_left, bottom_right) + margins_px, image.size).tolist()
        views = [image.crop((left, top, right, bottom)), image]
        return self.compute_embeddings([resize_to_square(view, THUMBNAIL_SIDE_PX) for view in views])
