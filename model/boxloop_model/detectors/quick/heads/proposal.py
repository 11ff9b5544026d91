"""The proposal head: an MLP that scores how well each of the proposer's boxes fits an object of this project."""

import torch
from torch import Tensor, nn
from torch.nn import functional
from torchvision.ops import box_iou

from boxloop_model.data.box_batch import compute_ious
from boxloop_model.data.boxes import Boxes
from boxloop_model.detectors.quick.heads.optimization import train_with_adamw
from boxloop_model.features.pooling import RoiPooler
from boxloop_model.features.types import Proposals

SHAPE_FEATURE_COUNT = 32  # 25 bin similarities and 7 scalars; see `compute_proposal_features`
HIDDEN_CHANNELS = 128
LOGIT_OFFSET = -2  # most proposals are background

# The standard deviation to which each group of features is scaled. High-dimensional embeddings overfit easily on few
# labels, so they get less than the shape features.
POOLED_GAIN = 0.25
QUERY_GAIN = 1.0
SHAPE_GAIN = 2.0

BATCH_SIZE = 256
LEARNING_RATE = 2e-3
WARMUP_STEPS = 10
WEIGHT_DECAY = 0.1


class ProposalHead(nn.Module):
    """The names of its layers and buffers are keys in saved models."""

    centre: Tensor
    """The mean of each input feature."""
    scale: Tensor
    """The gain of each input feature divided by its standard deviation."""

    def __init__(self, pooled_channels: int, query_channels: int) -> None:
        super().__init__()
        gains = (
            [POOLED_GAIN] * (2 * pooled_channels) + [QUERY_GAIN] * query_channels + [SHAPE_GAIN] * SHAPE_FEATURE_COUNT
        )
        feature_count = len(gains)
        self._gains = torch.tensor(gains)
        self.register_buffer("centre", torch.zeros(feature_count))
        self.register_buffer("scale", torch.ones(feature_count))
        self.layers = nn.Sequential(
            nn.Linear(feature_count, HIDDEN_CHANNELS),
            nn.SiLU(),
            nn.Dropout(0.1),
            nn.Linear(HIDDEN_CHANNELS, 1),
        )

    def forward(self, proposal_features: Tensor) -> Tensor:
        """Return quality logits, shape (proposals,), for rows from `compute_proposal_features`."""
        return self.layers((proposal_features - self.centre) * self.scale)[..., 0] + LOGIT_OFFSET

    def calibrate(self, proposal_features: Tensor) -> None:
        """Set the input standardization from a sample of features."""
        self.centre.copy_(proposal_features.mean(0))
        self.scale.copy_(self._gains / (proposal_features.std(0) + 1e-2))

    def fit(self, proposal_features: Tensor, targets: Tensor, step_count: int, learning_rate_scale: float) -> None:
        """Continue training on `targets` from `compute_quality_targets`."""

        def compute_loss(_step: int) -> Tensor:
            indices = torch.randint(len(targets), (BATCH_SIZE,))
            return functional.binary_cross_entropy_with_logits(self(proposal_features[indices]), targets[indices])

        train_with_adamw(
            self,
            compute_loss,
            step_count,
            learning_rate=LEARNING_RATE * learning_rate_scale,
            warmup_steps=WARMUP_STEPS,
            weight_decay=WEIGHT_DECAY,
        )


def compute_proposal_features(proposals: Proposals, pooler: RoiPooler) -> Tensor:
    """Return the head's input, shape (proposals, features). A batch adds a leading axis.

    A row holds the RoI embedding, the context embedding, the proposer's query and the shape features, in this order.
    """
    xyxy_px = proposals.xyxy_px
    objectness = proposals.class_probabilities.sum(-1).clamp(1e-3, 1 - 1e-2)
    iou_with_others = compute_ious(xyxy_px, xyxy_px) * (1 - torch.eye(xyxy_px.shape[-2], device=xyxy_px.device))
    is_other_stronger = objectness[..., None, :] > objectness[..., None]
    log_wh = (xyxy_px[..., 2:] - xyxy_px[..., :2]).clamp(min=1).log()
    scalars = [
        objectness,
        objectness.logit(),
        (iou_with_others * is_other_stronger).amax(-1),
        iou_with_others.square().sum(-1).log1p(),
        (iou_with_others.square() * objectness[..., None, :]).sum(-1).log1p(),
        log_wh[..., 0],
        log_wh[..., 1],
    ]
    pooled = pooler.pool_context(xyxy_px)
    return torch.cat(
        [pooled.roi, pooled.context, proposals.queries, pooled.bin_similarities, torch.stack(scalars, dim=-1)], dim=-1
    )


def compute_quality_targets(proposals: Proposals, ground_truth: Boxes) -> Tensor:
    """Return a target per proposal that rises linearly from 0 at a best IoU of 0.4 to 1 at 0.9."""
    iou = box_iou(proposals.xyxy_px, torch.from_numpy(ground_truth.xyxy_px))
    best_iou = functional.pad(iou, (0, 1)).amax(1)  # the column of zeros covers an image without boxes
    return ((best_iou - 0.4) / 0.5).clamp(0, 1)
