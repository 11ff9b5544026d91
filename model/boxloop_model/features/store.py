"""Reads features from the cache, and runs the frozen networks only for the entries that are missing."""

from collections import defaultdict
from collections.abc import Iterable, Iterator, Sequence
from enum import StrEnum
from functools import cached_property, partial
from itertools import batched
from typing import TYPE_CHECKING, NamedTuple

import numpy as np
import safetensors.torch
import torch
from PIL import Image
from torch import Tensor

from boxloop_model.data.boxes import Array, Size
from boxloop_model.data.images import LazyImage
from boxloop_model.errors import ImageError
from boxloop_model.features import compression
from boxloop_model.features.factorization import Factorization, factorize_maps
from boxloop_model.features.pooling import RoiPooler
from boxloop_model.features.types import ImageFeatures, Proposals
from boxloop_model.runtime.batching import AdaptiveBatcher, map_with_prefetch
from boxloop_model.runtime.device import DeviceConfig
from boxloop_model.runtime.weights import find_weights
from boxloop_model.utils.cache import Cache

if TYPE_CHECKING:
    from boxloop_model.features.encoders import Encoder
    from boxloop_model.features.proposers import Proposer

FEATURE_FORMAT_VERSION = 1
"""Increment it when a change in this package gives other features for the same pixels."""
GPU_BATCH_SIZE = 32


class _Entry(StrEnum):
    """The cache entries of one input. The values are the prefixes of their keys."""

    PIXELS = "pixels"
    MAPS = "maps"
    PROPOSALS = "proposals"


_ALL_ENTRIES = tuple(_Entry)


class _NetworkInput(NamedTuple):
    key: str
    resized_image: Image.Image
    proposer_pixels: Array
    encoder_pixels: Array


class _NetworkOutput(NamedTuple):
    source: _NetworkInput
    factorizations: dict[str, Factorization]
    proposals: Proposals | None


class FeatureStore:
    """The features of one encoder and one proposer, each given as a hub name or a directory.

    The networks are loaded at the first cache miss. New features are returned after a round trip through the cache's
    lossy format, so that a result never depends on what was cached.
    """

    def __init__(self, encoder: str, proposer: str, device_config: DeviceConfig, cache: Cache) -> None:
        self.encoder_weights = find_weights(encoder, ("dinov2", "dinov2_with_registers"))
        self.proposer_weights = find_weights(proposer, ("detr",))
        self.fingerprint = (
            f"{FEATURE_FORMAT_VERSION}-{self.encoder_weights.fingerprint}-{self.proposer_weights.fingerprint}"
        )
        self.device_config = device_config
        self._cache = cache
        self._batcher = AdaptiveBatcher(GPU_BATCH_SIZE)

    @property
    def pretrained_classes(self) -> dict[int, str]:
        """The proposer's class names by their column in `Proposals.class_probabilities`."""
        return {int(index): name for index, name in self.proposer_weights.config.get("id2label", {}).items()}

    def load_networks(self) -> None:
        _ = self._encoder, self._proposer

    def get_features(self, image: LazyImage, input_size: Size, with_proposals: bool) -> ImageFeatures:
        """Return the features of `image` after resizing it to `input_size`."""
        entries = _ALL_ENTRIES if with_proposals else (_Entry.PIXELS, _Entry.MAPS)
        contents = self._read_or_compute(image, input_size, entries)
        return ImageFeatures(
            size=input_size,
            maps=compression.unpack_maps(contents[_Entry.MAPS]),
            proposals=compression.unpack_proposals(contents[_Entry.PROPOSALS]) if with_proposals else None,
            jpeg=contents[_Entry.PIXELS],
        )

    def get_proposals(self, image: LazyImage, input_size: Size) -> Proposals:
        """Return only the proposals, which never runs the encoder."""
        contents = self._read_or_compute(image, input_size, (_Entry.PROPOSALS,))
        return compression.unpack_proposals(contents[_Entry.PROPOSALS])

    def get_box_embeddings(self, image: LazyImage, input_size: Size, xyxy_px: Array) -> Tensor:
        """Return the encoder's features pooled over boxes in the input's pixels, shape (boxes, channels).

        They have their own cache entry, because each training needs them for every labeled box.
        """
        key = f"boxes {self._format_key(image, input_size)} {xyxy_px.tobytes().hex()}"
        content = self._cache.get(key)
        if content is None:
            pooler = RoiPooler(self.get_features(image, input_size, with_proposals=False))
            content = safetensors.torch.save({"embeddings": pooler.pool_roi(torch.from_numpy(xyxy_px))})
            self._cache.put(key, content)
        return safetensors.torch.load(content)["embeddings"]

    def is_cached(self, image: LazyImage, input_size: Size) -> bool:
        """Return whether the cache has all features of `image`, including its proposals."""
        key = self._format_key(image, input_size)
        return all(self._cache.has(f"{entry} {key}") for entry in _ALL_ENTRIES)

    def prefetch(self, images_with_input_sizes: Iterable[tuple[LazyImage, Size]]) -> None:
        """Fill the cache in batches of equally sized inputs. This does nothing on a CPU.

        While the GPU runs one batch, threads decode the next one and compress the previous one.
        """
        if not self.device_config.is_gpu:
            return
        missing_by_size = defaultdict(list)
        for image, input_size in images_with_input_sizes:
            if not self.is_cached(image, input_size):
                missing_by_size[input_size].append(image)
        outputs = (
            output
            for input_size, images in missing_by_size.items()
            for output in self._run_in_batches(images, input_size)
        )
        for _ in map_with_prefetch(partial(self._write_entries, entries=_ALL_ENTRIES), outputs, GPU_BATCH_SIZE):
            pass

    def _run_in_batches(self, images: Sequence[LazyImage], input_size: Size) -> Iterator[_NetworkOutput]:
        def prepare_if_readable(image: LazyImage) -> _NetworkInput | None:
            try:
                return self._prepare_input(image, input_size, _ALL_ENTRIES)
            except ImageError:
                return None  # the error is raised again when this image's features are requested

        self.load_networks()  # before the threads need the encoder
        inputs = filter(None, map_with_prefetch(prepare_if_readable, images, 2 * GPU_BATCH_SIZE))
        for batch in batched(inputs, GPU_BATCH_SIZE, strict=False):
            for outputs in self._batcher.map(partial(self._run_networks, entries=_ALL_ENTRIES), batch):
                yield from outputs

    def _read_or_compute(self, image: LazyImage, input_size: Size, entries: Sequence[_Entry]) -> dict[_Entry, bytes]:
        key = self._format_key(image, input_size)
        cached = {entry: self._cache.get(f"{entry} {key}") for entry in entries}
        contents = {entry: content for entry, content in cached.items() if content is not None}
        if missing_entries := [entry for entry in entries if entry not in contents]:
            network_input = self._prepare_input(image, input_size, missing_entries)
            [output] = self._run_networks([network_input], missing_entries)
            contents |= self._write_entries(output, missing_entries)
        return contents

    def _prepare_input(self, image: LazyImage, input_size: Size, entries: Sequence[_Entry]) -> _NetworkInput:
        resized_image = image.get_pixels().resize(input_size, Image.Resampling.BICUBIC, reducing_gap=3)
        encoder_image = resized_image
        if _Entry.MAPS in entries:
            encoder_image = resized_image.resize(self._encoder.compute_resized_size(input_size))
        key = self._format_key(image, input_size)
        return _NetworkInput(key, resized_image, np.asarray(resized_image), np.asarray(encoder_image))

    @torch.inference_mode()
    def _run_networks(self, batch: Sequence[_NetworkInput], entries: Sequence[_Entry]) -> list[_NetworkOutput]:
        """Compute what `entries` need for equally sized inputs. The outputs are on the CPU."""
        proposer_pixels = torch.from_numpy(np.stack([source.proposer_pixels for source in batch]))
        resnet_maps, proposals = self._proposer(proposer_pixels, with_proposals=_Entry.PROPOSALS in entries)
        factorizations = {}
        if _Entry.MAPS in entries:
            encoder_pixels = torch.from_numpy(np.stack([source.encoder_pixels for source in batch]))
            factorizations = factorize_maps(self._encoder(encoder_pixels) | resnet_maps)
        if proposals is not None:
            proposals = proposals.move_to_cpu()
        return [
            _NetworkOutput(
                source,
                {name: factorization.select_image(index) for name, factorization in factorizations.items()},
                None if proposals is None else proposals.select_image(index),
            )
            for index, source in enumerate(batch)
        ]

    @torch.inference_mode()
    def _write_entries(self, output: _NetworkOutput, entries: Sequence[_Entry]) -> dict[_Entry, bytes]:
        """Compress `entries` into the cache, and return their contents."""
        contents = {}
        if _Entry.PIXELS in entries:
            contents[_Entry.PIXELS] = compression.pack_pixels(output.source.resized_image)
        if _Entry.MAPS in entries:
            contents[_Entry.MAPS] = compression.pack_maps(output.factorizations)
        if output.proposals is not None:
            contents[_Entry.PROPOSALS] = compression.pack_proposals(output.proposals)
        for entry, content in contents.items():
            self._cache.put(f"{entry} {output.source.key}", content)
        return contents

    def _format_key(self, image: LazyImage, input_size: Size) -> str:
        return f"{self.fingerprint} {image.key} {input_size}"

    @cached_property
    def _encoder(self) -> Encoder:
        from boxloop_model.features.encoders import Encoder

        return Encoder(self.encoder_weights, self.device_config)

    @cached_property
    def _proposer(self) -> Proposer:
        from boxloop_model.features.proposers import Proposer

        return Proposer(self.proposer_weights, self.device_config)
