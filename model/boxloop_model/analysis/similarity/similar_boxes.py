"""Finds the objects in an image that resemble one example box.

Tensors of boxes have the shape (boxes, 4) and are in the pixels of the network input. `query_xyxy` has one box.
"""

import torch
from torch import Tensor
from torch.nn import functional
from torchvision.ops import box_area, box_iou, nms

from boxloop_model.analysis.similarity.template_matching import ScoredBoxes, match_template
from boxloop_model.data.box_batch import compute_intersections
from boxloop_model.data.boxes import Boxes, Size, compute_nms_indices
from boxloop_model.features.pooling import RoiPooler
from boxloop_model.features.types import VIT_LAST, ImageFeatures

MIN_PROPOSAL_OBJECTNESS = 0.3
MAX_LOG_AREA_RATIO = 3.0
MIN_PROPOSAL_SIMILARITY = 0.4
MIN_UNPROPOSED_SIMILARITY = 0.55
"""If the proposer misses the example, its weaker matches are mostly of other classes."""
EXAMPLE_PROPOSED_IOU = 0.5
PROPOSAL_NMS_IOU = 0.3

MIN_TEMPLATE_SCORE = 0.2
TEMPLATE_NMS_IOU = 0.2
FRAGMENT_MARGIN = 1.1
"""The factor by which a match must outscore the best fragment of the example."""
SCALE_PENALTY = 0.03
"""It is added to the threshold for each factor of 2 between a match's side and the example's."""

MAX_MATCH_COUNT = 100
# The features hardly resolve a tiny object, so most of its matches would be wrong.
TINY_SIDE_PX = 24
MAX_TINY_MATCH_COUNT = 3


def find_similar_boxes(features: ImageFeatures, image_size: Size, example: Boxes) -> Boxes:
    """Return the other objects that resemble the one box in `example`, with its class, by descending similarity.

    Similar proposals are preferred, since they fit any size and pose. Without any, the example is matched as a
    template. `features` must include proposals. `example` and the result are in the pixels of `image_size`.
    """
    query_xyxy = torch.from_numpy(example.resize(image_size, features.size).xyxy_px)
    proposals = _score_proposals(features, query_xyxy)
    matches = _select_matches(proposals, query_xyxy, MIN_PROPOSAL_SIMILARITY, PROPOSAL_NMS_IOU)
    is_example_proposed = bool((box_iou(proposals.xyxy, query_xyxy) >= EXAMPLE_PROPOSED_IOU).any())
    required_similarity = MIN_PROPOSAL_SIMILARITY if is_example_proposed else MIN_UNPROPOSED_SIMILARITY
    if not (matches.scores > required_similarity).any():
        candidates = match_template(features, query_xyxy)
        thresholds = _compute_template_thresholds(candidates, query_xyxy)
        matches = _select_matches(candidates, query_xyxy, thresholds, TEMPLATE_NMS_IOU)

    max_count = MAX_MATCH_COUNT if box_area(query_xyxy).sqrt() > TINY_SIDE_PX else MAX_TINY_MATCH_COUNT
    class_scores = matches.scores[:, None].clamp(max=1).numpy() * example.class_scores
    boxes = Boxes(matches.xyxy.numpy(), class_scores)[:max_count]
    return boxes.resize(features.size, image_size).clip_to(image_size)


def _score_proposals(features: ImageFeatures, query_xyxy: Tensor) -> ScoredBoxes:
    """Return the confident proposals with their cosine similarity to the query, or 0 if the sizes differ too much."""
    assert features.proposals is not None
    objectness = features.proposals.class_probabilities.sum(1)
    xyxy = features.proposals.xyxy_px[objectness > MIN_PROPOSAL_OBJECTNESS]
    pooled = RoiPooler(features).pool_roi(torch.cat([query_xyxy, xyxy]))
    embeddings = functional.normalize(pooled - features.maps[VIT_LAST].mean)
    similarities = embeddings[1:] @ embeddings[0]
    log_area_ratios = (box_area(xyxy) / box_area(query_xyxy)).log().abs()
    return ScoredBoxes(xyxy, similarities * (log_area_ratios < MAX_LOG_AREA_RATIO))


def _select_matches(
    candidates: ScoredBoxes, query_xyxy: Tensor, threshold: float | Tensor, nms_iou: float
) -> ScoredBoxes:
    """Return the `candidates` above `threshold`, by descending score.

    Duplicates and fragments, of the query or of a better match, are removed.
    """
    xyxy, scores = candidates
    is_separate = (box_iou(xyxy, query_xyxy)[:, 0] < nms_iou) & ~_is_inside(xyxy, query_xyxy)[:, 0]
    indices = ((scores > threshold) & is_separate).nonzero()[:, 0]
    indices = indices[nms(xyxy[indices], scores[indices], nms_iou)]
    containment_matrix = _is_inside(xyxy[indices], xyxy[indices]).T
    indices = indices[compute_nms_indices(containment_matrix.numpy())]
    return ScoredBoxes(xyxy[indices], scores[indices])


def _compute_template_thresholds(candidates: ScoredBoxes, query_xyxy: Tensor) -> Tensor:
    """Return each candidate's threshold, calibrated on the fragments of the query, which are the only known negatives.

    On a plain background, any edge or corner correlates well with the template. Among crowded objects, even true
    matches correlate weakly. The fragments' scores follow both.
    """
    xyxy, scores = candidates
    is_fragment = _is_inside(xyxy, query_xyxy)[:, 0] & (box_iou(xyxy, query_xyxy)[:, 0] < TEMPLATE_NMS_IOU)
    base_threshold = max([MIN_TEMPLATE_SCORE, *(FRAGMENT_MARGIN * scores[is_fragment]).tolist()])
    log2_side_ratios = (box_area(xyxy) / box_area(query_xyxy)).log2().abs() / 2
    return base_threshold + SCALE_PENALTY * log2_side_ratios


def _is_inside(inner_xyxy: Tensor, outer_xyxy: Tensor) -> Tensor:
    """Return an inner × outer mask of the pairs in which over half of the inner box lies in the outer one."""
    return compute_intersections(inner_xyxy, outer_xyxy) > box_area(inner_xyxy)[:, None] / 2
