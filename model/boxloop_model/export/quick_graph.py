"""A quick model as an exportable graph.

It uses the model's own networks and ensemble. The results agree closely but not exactly with `QuickModel.predict`,
because the cache's quantization is omitted.
"""

import onnx
import torch
from torch import Tensor

from boxloop_model.data.box_batch import BoxBatch
from boxloop_model.data.boxes import Size
from boxloop_model.detectors.quick.ensemble import HeadPredictions
from boxloop_model.detectors.quick.forward import merge_tile_predictions, predict_sources
from boxloop_model.detectors.quick.model import QuickModel
from boxloop_model.detectors.quick.network import QuickNetwork
from boxloop_model.export.detector_graph import EXPORT_DEVICE_CONFIG, IMAGE_INPUT, SIZE_INPUT, DetectorGraph
from boxloop_model.export.open_vocabulary_graph import OpenVocabularyGraph
from boxloop_model.export.pca import factorize_batch
from boxloop_model.features.encoders import Encoder
from boxloop_model.features.factorization import MAP_RANKS, create_random_projection
from boxloop_model.features.proposers import Proposer, ProposerOutput
from boxloop_model.features.tile_grid import TileGrid
from boxloop_model.features.tiling import INPUT_MULTIPLE_PX, MAX_ASPECT_RATIO
from boxloop_model.features.types import MAP_STRIDES_PX, FeatureBatch

# `TilingConfig.compute_input_size` in ONNX's text format.
INPUT_SIZE_GRAPH = """input_size (uint8[height, width, 3] {image}) => (float[rows, columns] {blocks}) {{
    image_sides = Shape <end = 2> ({image})
    image_sides_double = Cast <to = {double}> (image_sides)
    swap_indices = Constant <value = int64[2] {{1, 0}}> ()
    swapped_sides = Gather (image_sides_double, swap_indices)
    aspect_ratios = Div (image_sides_double, swapped_sides)
    min_aspect_ratio = Constant <value = double {{{min_aspect_ratio}}}> ()
    max_aspect_ratio = Constant <value = double {{{max_aspect_ratio}}}> ()
    clipped_aspect_ratios = Clip (aspect_ratios, min_aspect_ratio, max_aspect_ratio)
    stretches = Sqrt (clipped_aspect_ratios)
    blocks_per_side = Constant <value = double {{{blocks_per_side}}}> ()
    exact_block_counts = Mul (stretches, blocks_per_side)
    rounded_block_counts = Round (exact_block_counts)
    block_counts = Cast <to = {int64}> (rounded_block_counts)
    {blocks} = ConstantOfShape (block_counts)
}}"""


class QuickGraph(DetectorGraph):
    def __init__(self, model: QuickModel, image_size: Size) -> None:
        """If the model tiles images of `image_size`, the graph resizes every image to that size and tiles it."""
        is_tiled = bool(model.tiling.create_tiles(image_size))
        super().__init__(interpolation_mode="bicubic", fixed_input_size=image_size if is_tiled else None)
        self.tile_grid = TileGrid(image_size, model.tiling, self.resize_pixels) if is_tiled else None
        weights = model.ensemble_weights
        self.weights = weights
        self.class_map = torch.from_numpy(model.class_map)
        self.input_side_px = model.tiling.input_side_px

        self.proposer = Proposer(model.feature_store.proposer_weights, EXPORT_DEVICE_CONFIG)
        self.open_vocabulary: OpenVocabularyGraph | None = None
        if model.open_vocabulary and weights.needs_heads:
            self.open_vocabulary = OpenVocabularyGraph(model.open_vocabulary)
        self.network: QuickNetwork | None = None
        if model.network and weights.needs_heads:
            self.encoder = Encoder(model.feature_store.encoder_weights, EXPORT_DEVICE_CONFIG)
            self.network = QuickNetwork(model.network.channel_counts, len(model.labels), EXPORT_DEVICE_CONFIG)
            self.network.load_state_dict(model.network.state_dict())

        self.random_projections: dict[str, Tensor] = {}
        self.orthogonal_matrices: dict[str, Tensor] = {}
        for name, rank in MAP_RANKS.items():
            # Rounding its sides can make an input larger than the nominal area, but not twice as large.
            max_cell_count = 2 * self.input_side_px**2 // MAP_STRIDES_PX[name] ** 2
            projection = create_random_projection(max_cell_count, rank)
            self.random_projections[name] = projection
            self.orthogonal_matrices[name] = torch.linalg.qr(projection[: projection.shape[1]]).Q

    def create_size_nodes(self) -> list[onnx.NodeProto]:
        if self.fixed_input_size:
            return []
        text = INPUT_SIZE_GRAPH.format(
            image=IMAGE_INPUT,
            blocks=SIZE_INPUT,
            double=onnx.TensorProto.DOUBLE,
            int64=onnx.TensorProto.INT64,
            min_aspect_ratio=1 / MAX_ASPECT_RATIO,
            max_aspect_ratio=MAX_ASPECT_RATIO,
            blocks_per_side=self.input_side_px / INPUT_MULTIPLE_PX,
        )
        return list(onnx.parser.parse_graph(text).node)

    def forward(self, pixels: Tensor, original_pixels: Tensor) -> BoxBatch:
        named_boxes = self.open_vocabulary.predict_normalized(original_pixels) if self.open_vocabulary else None
        if self.tile_grid is None:
            return self.weights.combine_batch(self._predict_inputs(pixels, named_boxes))
        overviews = self._predict_inputs(self.tile_grid.create_overviews(pixels), named_boxes)
        tiles = self._predict_inputs(self.tile_grid.crop_tiles(pixels), named_boxes=None)
        return self.weights.combine_batch(merge_tile_predictions(self.tile_grid, overviews, tiles))

    def _predict_inputs(self, pixels: Tensor, named_boxes: BoxBatch | None) -> HeadPredictions[BoxBatch]:
        input_count, _, height, width = pixels.shape
        proposer_output = self.proposer(pixels.permute(0, 2, 3, 1), self.weights.needs_proposer)
        features = self._compute_features(pixels, proposer_output) if self.network else None
        proposals = proposer_output.proposals if self.weights.pretrained_weights.any() else None
        return predict_sources(
            input_count, (width, height), self.class_map, self.network, features, proposals, named_boxes
        )

    def _compute_features(self, pixels: Tensor, proposer_output: ProposerOutput) -> FeatureBatch:
        encoder_pixels = self.resize_pixels(
            pixels, self.encoder.compute_resized_size((pixels.shape[3], pixels.shape[2]))
        )
        full_maps = proposer_output.maps | self.encoder(encoder_pixels.permute(0, 2, 3, 1))
        maps = {
            name: factorize_batch(full_maps[name], rank, self.random_projections[name], self.orthogonal_matrices[name])
            for name, rank in MAP_RANKS.items()
        }
        return FeatureBatch(maps, proposer_output.proposals, pixels)
