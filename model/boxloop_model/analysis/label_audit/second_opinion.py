"""Evidence from models other than the trained detector: a linear probe on box embeddings, and pretrained proposals.

Both use the frozen networks of the quick detector, but none of its trained heads.
"""

from collections.abc import Sequence
from dataclasses import replace
from typing import TYPE_CHECKING, NamedTuple

import numpy as np

from boxloop_model.analysis.label_audit.issues import select_detections
from boxloop_model.data.boxes import Array, Boxes, compute_iou_matrix
from boxloop_model.data.dataset import Label, LabeledImage
from boxloop_model.utils.progress import ProgressCallback, ignore_progress, track_progress

if TYPE_CHECKING:
    from boxloop_model.detectors.quick.trainer import QuickTrainer

STAGE = "collecting a second opinion"
PROBE_FOLD_COUNT = 5
PROBE_L2_PENALTY = 0.3


class SecondOpinion(NamedTuple):
    """For one image. It does not depend on the image's annotation."""

    proposals: Boxes
    """Class-agnostic, from a detector that was never trained on the project."""
    embeddings: Array
    """Of `select_detections` of the image's prediction, shape (detections, channels)."""


def collect_second_opinions(
    trainer: QuickTrainer,
    labels: Sequence[Label],
    examples: Sequence[LabeledImage],
    predictions: Sequence[Boxes],
    report_progress: ProgressCallback = ignore_progress,
) -> list[SecondOpinion]:
    """Return one entry per example. After `predict_out_of_fold`, the features that this needs are cached."""
    from boxloop_model.features.tiling import select_tiling  # it imports torch

    model = replace(trainer.train_preliminary(labels, []), tiling=select_tiling(examples))
    opinions = []
    for example, prediction in zip(track_progress(examples, STAGE, report_progress), predictions, strict=True):
        _, embeddings = model.compute_embeddings(example.image, select_detections(prediction))
        opinions.append(SecondOpinion(model.propose_boxes(example.image), embeddings))
    return opinions


def compare_with_proposals(boxes: Boxes, proposals: Boxes) -> Array:
    """Return each box's highest IoU with a proposal, plain and weighted by the objectness, shape (boxes, 2)."""
    iou = compute_iou_matrix(boxes, proposals)
    weighted_iou = np.square(iou) * np.sqrt(proposals.objectness)
    return np.column_stack([iou.max(axis=1, initial=0), weighted_iou.max(axis=1, initial=0)])


def predict_with_probe(opinions: Sequence[SecondOpinion], targets: Array, train_mask: Array) -> Array:
    """Predict the boolean `targets` from each detection's embedding, by ridge regression on other images.

    `targets`, `train_mask` and the result have the shape (detections,), over all images.
    """
    from sklearn.linear_model import Ridge  # type: ignore[import-untyped]
    from sklearn.preprocessing import normalize  # type: ignore[import-untyped]

    embeddings = np.concatenate([opinion.embeddings for opinion in opinions])
    inputs = normalize(embeddings - embeddings.mean(axis=0))
    folds = np.repeat(np.arange(len(opinions)) % PROBE_FOLD_COUNT, [len(opinion.embeddings) for opinion in opinions])
    scores = np.zeros(len(inputs))
    for fold in np.unique(folds):
        is_tested = folds == fold
        if (is_trained := train_mask & ~is_tested).any():
            probe = Ridge(alpha=PROBE_L2_PENALTY).fit(inputs[is_trained], targets[is_trained].astype(np.float32))
            scores[is_tested] = probe.predict(inputs[is_tested])
    return scores
