"""Inference with a trained full detector, and the schema of its model.json."""

from collections.abc import Iterator, Sequence
from contextlib import suppress
from functools import partial
from itertools import batched, groupby, repeat
from pathlib import Path
from typing import Annotated, Literal, NamedTuple, Self

import numpy as np
import torch
from pydantic import FiniteFloat, model_validator
from torch import Tensor
from torch.nn import functional
from torchvision.ops import roi_align

from boxloop_model.data.box_batch import BoxBatch
from boxloop_model.data.boxes import Array, Boxes, compute_iou_matrix
from boxloop_model.data.dataset import Label
from boxloop_model.data.images import LazyImage
from boxloop_model.data.transforms import ImageTransform, create_crop
from boxloop_model.detectors.full.network import Network, NetworkConfig, NetworkOutput
from boxloop_model.detectors.full.preprocessing import apply_transforms, read_resized_pixels, upload_images
from boxloop_model.detectors.model_files import check_class_count, write_model
from boxloop_model.errors import ImageError
from boxloop_model.runtime.batching import AdaptiveBatcher, map_with_prefetch
from boxloop_model.utils.stored_keys import store_as

INFERENCE_BATCH_SIZE = 20  # on a GPU: four images, each with CALD's four augmentations
EMBEDDING_MAP_SIDE = 24  # rows and columns of the pooled feature map


class FullModelMetadata(NetworkConfig):
    format: Literal[1] = 1
    labels: list[Label]
    thresholds: list[FiniteFloat]
    enabled_classes: Annotated[list[bool], store_as("known")]
    """For each label, whether it was trained on, or is pretrained and not rejected by the annotations."""
    checkpoint_source: Annotated[str, store_as("started_from")]
    input_hash: Annotated[str, store_as("stamp")]
    """A hash of the training inputs: network configuration, checkpoint, settings and examples."""

    @model_validator(mode="after")
    def _check_consistency(self) -> Self:
        check_class_count(self.class_count, labels=self.labels, thresholds=self.thresholds, known=self.enabled_classes)
        if min(self.size) < 1:
            raise ValueError(f"size must be positive, not {self.size}")
        return self


class _ImageResult(NamedTuple):
    """The network's output for one image. The boxes are in pixels of that image."""

    detections: Boxes
    proposals: Boxes
    refined_proposals: Boxes
    feature_map: Tensor
    """Shape (channels, EMBEDDING_MAP_SIDE, EMBEDDING_MAP_SIDE), on the CPU."""


class _DecodedImage(NamedTuple):
    image: LazyImage
    source_pixels: Array
    """The untransformed source image at the input size. The transformed versions of an image share one array."""


class FullModel:
    """The DetectionModel of a full detector. It caches the results of the last `prefetch` call or single image."""

    def __init__(self, network: Network, metadata: FullModelMetadata) -> None:
        device_config = network.device_config
        self.network = network.eval().requires_grad_(False)
        self.metadata = metadata
        self.name = metadata.detector
        self.labels = metadata.labels
        self.thresholds = np.array(metadata.thresholds)
        self.feature_space = metadata.input_hash
        self.can_detect = any(metadata.enabled_classes)
        self.has_proposals = metadata.detector == "faster-rcnn"
        self.batch_size = 4 * INFERENCE_BATCH_SIZE if device_config.is_gpu else 1
        self.class_mask = torch.tensor(metadata.enabled_classes, device=device_config.device).float()
        self._batcher = AdaptiveBatcher(INFERENCE_BATCH_SIZE if device_config.is_gpu else 1)
        self._results_by_key: dict[str, _ImageResult] = {}

    def prefetch(self, images: Sequence[LazyImage]) -> None:
        with suppress(ImageError):  # the later call for the unreadable image raises it again
            self._cache_results(images)

    def predict(self, image: LazyImage) -> Boxes:
        return self._get_result(image).detections

    def propose_boxes(self, image: LazyImage) -> Boxes:
        return self._get_result(image).proposals

    def find_own_proposals(self, image: LazyImage, detections: Boxes) -> Boxes:
        result = self._get_result(image)
        return result.proposals[compute_iou_matrix(detections, result.refined_proposals).argmax(axis=1)]

    def compute_name_scores(self, image: LazyImage) -> None:
        return None

    def compute_embeddings(self, image: LazyImage, boxes: Boxes) -> tuple[Array, Array]:
        feature_map = self._get_result(image).feature_map
        rois = torch.from_numpy(boxes.resize(image.size, (EMBEDDING_MAP_SIDE, EMBEDDING_MAP_SIDE)).xyxy_px)
        pooled = roi_align(feature_map[None], [rois], output_size=1, spatial_scale=1, sampling_ratio=3, aligned=True)
        return feature_map.mean((1, 2)).numpy(), pooled[:, :, 0, 0].numpy()

    def predict_batch(self, images: Sequence[LazyImage]) -> BoxBatch:
        batches = [output.boxes for output in self._iterate_outputs(images)]
        input_xyxy_px = torch.cat([batch.xyxy_px for batch in batches])
        class_scores = torch.cat([batch.class_scores for batch in batches])
        xy_scales = np.divide([image.size for image in images], self.metadata.size)
        xyxy_scales = torch.from_numpy(np.tile(xy_scales, 2).astype(np.float32)[:, None])
        return BoxBatch(input_xyxy_px * self.network.device_config.upload(xyxy_scales), class_scores)

    def get_prequential_predictions(self) -> tuple[list[Boxes], list[Boxes]]:
        """Return no samples, because a full model is not trained incrementally."""
        return [], []

    def save(self, directory: Path) -> None:
        write_model(directory, self.metadata, self.network.model.state_dict())

    def _get_result(self, image: LazyImage) -> _ImageResult:
        if image.key not in self._results_by_key:
            self._cache_results([image])
        return self._results_by_key[image.key]

    def _cache_results(self, images: Sequence[LazyImage]) -> None:
        """Replace the cached results with those of `images`."""
        self._results_by_key = {}
        remaining_images = iter(images)
        for output in self._iterate_outputs(images):
            feature_maps = functional.adaptive_avg_pool2d(output.feature_map.float(), EMBEDDING_MAP_SIDE).cpu()
            proposals = refined = _get_proposals(output)
            if output.refined_xyxy_px is not None:
                refined_xyxy_px = output.refined_xyxy_px.clamp(min=0).minimum(self.network.max_xyxy_px)
                refined = BoxBatch(refined_xyxy_px, proposals.class_scores)
            box_lists = [batch.to_box_list() for batch in (output.boxes, proposals, refined)]
            for feature_map, *box_sets in zip(feature_maps, *box_lists, strict=True):
                image = next(remaining_images)
                detections, image_proposals, refined_proposals = (
                    boxes.resize(self.metadata.size, image.size) for boxes in box_sets
                )
                self._results_by_key[image.key] = _ImageResult(
                    detections, image_proposals, refined_proposals, feature_map
                )

    def _iterate_outputs(self, images: Sequence[LazyImage]) -> Iterator[NetworkOutput]:
        """Yield the network's output for consecutive batches of `images`."""
        pixel_arrays = self._decode_sources(images)
        decoded_images = (_DecodedImage(image, pixels) for image, pixels in zip(images, pixel_arrays, strict=True))
        for batch in batched(decoded_images, INFERENCE_BATCH_SIZE, strict=False):
            yield from self._batcher.map(self._run_network, batch)

    def _decode_sources(self, images: Sequence[LazyImage]) -> Iterator[Array]:
        """Yield the source pixels of each image. A source is decoded once for all consecutive images that share it."""
        sources = []
        repeat_counts = []
        for source, group in groupby(images, _get_source):
            sources.append(source)
            repeat_counts.append(len(list(group)))
        read_pixels = partial(read_resized_pixels, size=self.metadata.size)
        pixel_arrays = map_with_prefetch(read_pixels, sources, 2 * INFERENCE_BATCH_SIZE)
        for pixels, repeat_count in zip(pixel_arrays, repeat_counts, strict=True):
            yield from repeat(pixels, repeat_count)

    @torch.no_grad()
    def _run_network(self, batch: Sequence[_DecodedImage]) -> NetworkOutput:
        """Upload each distinct source image once, apply the transforms on the device, and run the network."""
        device_config = self.network.device_config
        images = [item.image for item in batch]
        arrays_by_id = {id(item.source_pixels): item.source_pixels for item in batch}
        pixels = upload_images(list(arrays_by_id.values()), device_config)
        if len(arrays_by_id) < len(batch) or any(image.origin for image in images):
            array_ids = list(arrays_by_id)
            source_indices = torch.tensor([array_ids.index(id(item.source_pixels)) for item in batch])
            pixels = apply_transforms(
                pixels[device_config.upload(source_indices)],
                [_get_transform(image) for image in images],
                [_get_source(image).size for image in images],
                device_config,
            )
        return self.network(pixels, self.class_mask)


def _get_proposals(output: NetworkOutput) -> BoxBatch:
    """Return the first-stage proposals, or else the detections with their objectness as the only score."""
    if output.proposals is not None:
        return output.proposals
    return BoxBatch(output.boxes.xyxy_px, output.boxes.objectness[..., None].clamp(max=1))


def _get_source(image: LazyImage) -> LazyImage:
    """Return the image of which `image` is a transformed version, or `image` itself."""
    return image.origin[0] if image.origin else image


def _get_transform(image: LazyImage) -> ImageTransform:
    """Return the transform from the source to `image`, which is the identity if `image` is its own source."""
    return image.origin[1] if image.origin else create_crop((0, 0, *image.size))
