"""The linear heads that turn patch features into detections. The same forward pass serves prediction and export."""

import torch
from torch import Tensor, nn
from torch.nn import functional

from boxloop_model.data.box_batch import BoxBatch, compute_ious, compute_nms_mask
from boxloop_model.features.open_vocabulary import PatchFeatures

ZERO_SHOT_LOGIT_OFFSET = 1.0  # OWL-ViT's scores are low: this raises its usual threshold of 0.1 to about 0.25
RELATIVE_LOGIT_OFFSET = 1.5
TEXT_EVIDENCE_BIAS = 3.0
MAX_CANDIDATE_COUNT = 300
MIN_CANDIDATE_CONFIDENCE = 0.005
PATCH_NMS_IOU = 0.35
VOTING_IOU = 0.6


class OpenVocabularyHeads(nn.Module):
    """With all weights at zero, as they are created, the detections are OWL-ViT's own.

    The methods take the features of one image or of a batch. The stated shapes are those for one image.
    """

    def __init__(self, queries: Tensor) -> None:
        """`queries` has the shape (classes, phrases per class, channels + 1)."""
        super().__init__()
        class_count = len(queries)
        channel_count = queries.shape[-1] - 1
        self.queries = nn.Buffer(queries)
        self.center = nn.Buffer(torch.zeros(channel_count))
        self.objectness_weights = nn.Buffer(torch.zeros(channel_count + 3))
        self.class_weights = nn.Buffer(torch.zeros(channel_count, class_count))
        self.box_weights = nn.Buffer(torch.zeros(channel_count + 1, 4))

    def compute_text_logits(self, patches: PatchFeatures) -> Tensor:
        """Return the logit of each class's best phrase, shape (patches, classes)."""
        return patches.compute_logits(self.queries.flatten(0, 1)).unflatten(-1, self.queries.shape[:2]).amax(-1)

    def forward(self, patches: PatchFeatures) -> BoxBatch:
        """Return the candidates of a batch, with coordinates as fractions of each image's size."""
        text_logits = self.compute_text_logits(patches)
        inputs = normalize_embeddings(patches) - self.center
        text_evidence = compute_text_evidence(text_logits)
        objectness_logits = text_evidence[..., 0] + torch.cat([inputs, text_evidence], -1) @ self.objectness_weights
        class_probabilities = (text_logits + inputs @ self.class_weights).softmax(-1)
        offsets = append_bias(inputs) @ self.box_weights
        xyxy = patches.xyxy_normalized + offsets * compute_box_scales(patches.xyxy_normalized)
        boxes = BoxBatch(xyxy, objectness_logits.sigmoid()[..., None] * class_probabilities)
        return _merge_duplicates(boxes.clip_to(torch.ones_like(xyxy)).select_top_k(MAX_CANDIDATE_COUNT))


def normalize_embeddings(patches: PatchFeatures) -> Tensor:
    return functional.normalize(patches.embeddings, dim=-1)


def compute_text_evidence(text_logits: Tensor) -> Tensor:
    """Return per patch the zero-shot objectness logit, the same relative to the image's best, and a constant."""
    logits = text_logits.logsumexp(-1, keepdim=True)
    relative_logits = logits - logits.amax(-2, keepdim=True) + RELATIVE_LOGIT_OFFSET
    bias = torch.full_like(logits, TEXT_EVIDENCE_BIAS)
    return torch.cat([logits + ZERO_SHOT_LOGIT_OFFSET, relative_logits, bias], -1)


def append_bias(inputs: Tensor) -> Tensor:
    return functional.pad(inputs, (0, 1), value=1.0)


def compute_box_scales(xyxy: Tensor) -> Tensor:
    """Return the width, height, width and height of each box, which are the units of its four offsets."""
    wh = xyxy[..., 2:] - xyxy[..., :2]
    return torch.cat([wh, wh], -1)


def _merge_duplicates(boxes: BoxBatch) -> BoxBatch:
    """Apply class-agnostic NMS, and move each kept box to the weighted mean of those that overlap it closely."""
    ious = compute_ious(boxes.xyxy_px, boxes.xyxy_px)
    is_kept = compute_nms_mask(ious > PATCH_NMS_IOU) & (boxes.confidences >= MIN_CANDIDATE_CONFIDENCE)
    vote_weights = (ious > VOTING_IOU) * boxes.objectness.square()[:, None]
    vote_weights = vote_weights / vote_weights.sum(-1, keepdim=True).clamp(min=1e-12)
    merged = BoxBatch(vote_weights @ boxes.xyxy_px, boxes.class_scores).mask_boxes(is_kept)
    return merged.select_top_k(MAX_CANDIDATE_COUNT)
