"""The quick detector's forward pass, from a batch of frozen features to the boxes of each source.

The CPU, a GPU and the ONNX export all run it. No shape depends on a value, and nothing is read on the host.
"""

from dataclasses import replace

from torch import Tensor

from boxloop_model.data.box_batch import BoxBatch, create_whwh
from boxloop_model.data.boxes import Size
from boxloop_model.detectors.quick.ensemble import HeadPredictions
from boxloop_model.detectors.quick.network import QuickNetwork
from boxloop_model.features.pooling import RoiPooler
from boxloop_model.features.tile_grid import TileGrid
from boxloop_model.features.types import FeatureBatch, Proposals

MAX_OPEN_VOCABULARY_BOXES = 120


def predict_sources(
    input_count: int,
    input_size: Size,
    class_map: Tensor,
    network: QuickNetwork | None,
    features: FeatureBatch | None,
    pretrained_proposals: Proposals | None,
    named_boxes: BoxBatch | None,
) -> HeadPredictions[BoxBatch]:
    """Return the boxes in the pixels of the inputs. A source whose argument is None has only padding.

    `class_map` has the shape (pretrained classes, labels). `features` is for `network`. `named_boxes` are the
    open-vocabulary detector's, with coordinates as fractions of each input's size.
    """
    input_whwh = create_whwh(input_size, class_map.device)
    padding = BoxBatch(class_map.new_zeros(input_count, 1, 4), class_map.new_zeros(input_count, 1, class_map.shape[1]))
    predictions = HeadPredictions(padding, padding, padding, padding)
    if network and features:
        predictions = replace(predictions, **network(features)._asdict())
    if pretrained_proposals:
        class_scores = pretrained_proposals.class_probabilities[..., : len(class_map)] @ class_map
        predictions = replace(predictions, pretrained=BoxBatch(pretrained_proposals.xyxy_px, class_scores.clamp(max=1)))
    if named_boxes:
        named_boxes = named_boxes.select_top_k(MAX_OPEN_VOCABULARY_BOXES).scale_coordinates(input_whwh)
        if network and features:
            named_boxes = network.classify_named_boxes(named_boxes, RoiPooler(features))
        predictions = replace(predictions, open_vocabulary=named_boxes)
    return predictions.map_sources(lambda boxes: boxes.clip_to(input_whwh))


def merge_tile_predictions(
    grid: TileGrid, overviews: HeadPredictions[BoxBatch], tiles: HeadPredictions[BoxBatch]
) -> HeadPredictions[BoxBatch]:
    """Return the boxes in the pixels of the images. The open-vocabulary detector sees only the whole image."""
    return HeadPredictions(
        dense=grid.merge_boxes(overviews.dense, tiles.dense),
        proposals=grid.merge_boxes(overviews.proposals, tiles.proposals),
        pretrained=grid.merge_boxes(overviews.pretrained, tiles.pretrained),
        open_vocabulary=overviews.open_vocabulary.scale_coordinates(grid.overview_scales),
    )
