"""The dense head's NMS and box voting on padded tensors."""

from torch import Tensor

from boxloop_model.data.box_batch import BoxBatch, compute_ious, compute_nms_mask, gather_rows
from boxloop_model.detectors.quick.heads.dense import DenseOutput

CANDIDATE_COUNT = 800  # the cells with the highest quality, which take part in NMS and box voting
MIN_QUALITY = 0.02
MIN_BOX_SIDE_PX = 0.5
NMS_IOU = 0.55
VOTING_IOU = 0.6
MAX_DENSE_BOXES = 150


def decode_boxes(output: DenseOutput, input_whwh: Tensor, candidate_count: int = CANDIDATE_COUNT) -> BoxBatch:
    """Return each image's boxes in descending order of quality.

    Each box that NMS keeps is replaced by the weighted mean of the candidates that overlap it, which is more precise.

    `input_whwh` holds the input's width, height, width and height. The best `candidate_count` cells take part.
    """
    candidate_count = min(candidate_count, output.quality_logits.shape[1])
    qualities, cell_indices = output.quality_logits.sigmoid().topk(candidate_count)
    xyxy_px = gather_rows(output.xyxy_px, cell_indices).clamp(min=0).minimum(input_whwh)
    shorter_sides_px = (xyxy_px[..., 2:] - xyxy_px[..., :2]).amin(-1)
    is_valid = (qualities > MIN_QUALITY) & (shorter_sides_px > MIN_BOX_SIDE_PX)
    qualities = qualities * is_valid
    iou = compute_ious(xyxy_px, xyxy_px)
    is_kept = compute_nms_mask((iou > NMS_IOU) & is_valid[..., None])
    kept_qualities, kept_indices = (qualities * is_kept).topk(min(MAX_DENSE_BOXES, candidate_count))
    kept_iou = gather_rows(iou, kept_indices)
    vote_weights = (kept_iou > VOTING_IOU) * (qualities[:, None] * kept_iou).square()
    vote_weights = vote_weights / vote_weights.sum(-1, keepdim=True).clamp(min=1e-20)
    class_probabilities = gather_rows(output.class_logits, cell_indices).softmax(-1)
    return BoxBatch(vote_weights @ xyxy_px, kept_qualities[..., None] * (vote_weights @ class_probabilities))
