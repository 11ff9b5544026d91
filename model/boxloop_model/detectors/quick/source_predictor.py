"""Runs the forward pass on images of any sizes: it groups them, cuts their tiles and reads their features."""

from collections import defaultdict
from collections.abc import Sequence
from dataclasses import dataclass, replace
from itertools import batched

import numpy as np
from torch import Tensor

from boxloop_model.data.box_batch import BoxBatch, create_constant
from boxloop_model.data.images import LazyImage
from boxloop_model.detectors.open_vocabulary.model import OpenVocabularyModel
from boxloop_model.detectors.quick.ensemble import HeadPredictions, concatenate_predictions
from boxloop_model.detectors.quick.forward import merge_tile_predictions, predict_sources
from boxloop_model.detectors.quick.network import QuickNetwork
from boxloop_model.features.batches import stack_features, stack_proposals
from boxloop_model.features.store import GPU_BATCH_SIZE, FeatureStore
from boxloop_model.features.tile_grid import TileGrid
from boxloop_model.features.tiling import TilingConfig


@dataclass(frozen=True)
class SourcePredictor:
    """A source that is None or False here does not run, and has no boxes."""

    feature_store: FeatureStore
    tiling: TilingConfig
    class_map: Tensor
    """From the proposer's classes to the labels, on the device, shape (pretrained classes, labels)."""
    network: QuickNetwork | None
    open_vocabulary: OpenVocabularyModel | None
    uses_proposal_head: bool
    uses_pretrained_classes: bool

    @property
    def batch_size(self) -> int:
        """The number of inputs per forward pass. A CPU is faster input by input."""
        return 2 * GPU_BATCH_SIZE if self.feature_store.device_config.is_gpu else 1

    def predict(self, images: Sequence[LazyImage]) -> HeadPredictions[BoxBatch]:
        """Return each source's boxes in the pixels of `images`, on the device."""
        indices_by_layout = defaultdict(list)
        for index, image in enumerate(images):
            is_tiled = bool(self.tiling.create_tiles(image.size))
            layout = (is_tiled, image.size if is_tiled else self.tiling.compute_input_size(image.size))
            indices_by_layout[layout].append(index)
        groups = []
        for (is_tiled, _), indices in indices_by_layout.items():
            predict_group = self._predict_tiled if is_tiled else self._predict_untiled
            groups.append(predict_group([images[index] for index in indices]))
        grouped_indices = np.concatenate(list(indices_by_layout.values()))
        order = create_constant(grouped_indices.argsort().tolist(), self.class_map.device)
        return concatenate_predictions(groups).map_sources(lambda boxes: boxes.select_images(order))

    def _predict_untiled(self, images: Sequence[LazyImage]) -> HeadPredictions[BoxBatch]:
        """All `images` have the same input size."""
        input_whwh = self.tiling.compute_input_size(images[0].size) * 2
        image_whwh = create_constant([[image.size * 2] for image in images], self.class_map.device).float()
        scales = image_whwh / create_constant(input_whwh, self.class_map.device)
        predictions = self._predict_inputs(images)
        return predictions.map_sources(lambda boxes: boxes.scale_coordinates(scales).clip_to(image_whwh))

    def _predict_tiled(self, images: Sequence[LazyImage]) -> HeadPredictions[BoxBatch]:
        """All `images` have the same size."""
        image_size = images[0].size
        grid = TileGrid(image_size, self.tiling).to(self.class_map.device, non_blocking=True)
        tiles = [tile.apply(image) for image in images for tile in self.tiling.create_tiles(image_size)]
        tile_predictions = replace(self, open_vocabulary=None)._predict_inputs(tiles)
        return merge_tile_predictions(grid, self._predict_inputs(images), tile_predictions)

    def _predict_inputs(self, images: Sequence[LazyImage]) -> HeadPredictions[BoxBatch]:
        """Return the boxes in the pixels of the inputs, which have one size."""
        batches = batched(images, self.batch_size, strict=False)
        return concatenate_predictions([self._predict_input_batch(batch) for batch in batches])

    def _predict_input_batch(self, images: Sequence[LazyImage]) -> HeadPredictions[BoxBatch]:
        store = self.feature_store
        input_size = self.tiling.compute_input_size(images[0].size)
        features = None
        proposals = None
        if self.network:
            features_by_input = [store.get_features(image, input_size, self.uses_proposal_head) for image in images]
            features = stack_features(features_by_input, store.device_config)
        if self.uses_pretrained_classes:
            proposals = features.proposals if features else None
            proposals = proposals or stack_proposals(
                [store.get_proposals(image, input_size) for image in images], store.device_config
            )
        named_boxes = self.open_vocabulary.predict_normalized(images) if self.open_vocabulary else None
        return predict_sources(len(images), input_size, self.class_map, self.network, features, proposals, named_boxes)
