"""Fits the open-vocabulary heads. Each problem is convex, and its penalty pulls toward the zero-shot model."""

from collections.abc import Callable, Sequence
from typing import NamedTuple

import torch
from torch import Tensor
from torch.nn import functional

from boxloop_model.data.box_batch import compute_ious
from boxloop_model.data.dataset import LabeledImage
from boxloop_model.detectors.open_vocabulary.heads import (
    RELATIVE_LOGIT_OFFSET,
    TEXT_EVIDENCE_BIAS,
    OpenVocabularyHeads,
    append_bias,
    compute_box_scales,
    compute_text_evidence,
    normalize_embeddings,
)
from boxloop_model.features.open_vocabulary import PatchFeatures

# A patch's objectness target rises from 0 to 1 between these IoUs with its annotated box.
MIN_TARGET_IOU = 0.4
FULL_TARGET_IOU = 0.75
DUPLICATE_EXPONENT = 6  # lowers the target of a patch whose box another patch matches better
MIN_REGRESSION_IOU = 0.6  # from here, a patch also trains the class and the box
FULLY_SAMPLED_IMAGE_COUNT = 20  # with more images, the background patches are subsampled to this many images' worth
HARD_NEGATIVE_COUNT = 24  # per image: the patches with the highest zero-shot scores are always kept

# L-BFGS optimizes the embedding weights divided by this, which suits the scale of unit-length inputs.
EMBEDDING_WEIGHT_SCALE = 10.0
OBJECTNESS_PENALTY = 0.4
TEXT_EVIDENCE_PENALTY = 3.0
CLASS_PENALTY = 4.0
BOX_PENALTY = 1.0
OBJECTNESS_ITERATION_COUNT = 30
CLASS_ITERATION_COUNT = 15
# Until an annotated box is matched, a logit counts mostly relative to the image's best one. Where a name fits well, it
# also finds reflections, parts and groups, and on drawings even the true objects have low scores.
UNCONFIRMED_RELATIVE_WEIGHT = 0.65
UNCONFIRMED_LOGIT_OFFSET = -0.2


class PatchSamples(NamedTuple):
    """The sampled patches of one or more images. The first axis of each tensor is the patch."""

    embeddings: Tensor
    """Of unit length, shape (patches, channels)."""
    text_logits: Tensor
    """Shape (patches, classes)."""
    text_evidence: Tensor
    """Shape (patches, 3)."""
    objectness_targets: Tensor
    objectness_weights: Tensor
    classes: Tensor
    """The class of the matched annotated box."""
    box_offsets: Tensor
    """From the patch's box to the matched one, in units of its width and height, shape (patches, 4)."""
    regression_weights: Tensor
    """0 for a patch without a match. The patches that match one box sum to 1."""

    @classmethod
    def join(cls, parts: Sequence[PatchSamples]) -> PatchSamples:
        return cls(*(torch.cat(tensors) for tensors in zip(*parts, strict=True)))

    def select(self, mask: Tensor) -> PatchSamples:
        return PatchSamples(*(tensor[mask] for tensor in self))


def sample_patches(
    example: LabeledImage, patches: PatchFeatures, text_logits: Tensor, image_count: int, generator: torch.Generator
) -> PatchSamples:
    """Match the patches with the annotated boxes, and subsample the background for a training set of `image_count`."""
    # The appended empty box matches nothing, and spares an image without boxes a special case.
    true_xyxy = functional.pad(torch.tensor(example.boxes.to_normalized_xyxy(example.image.size)).float(), (0, 0, 0, 1))
    true_classes = functional.pad(torch.from_numpy(example.boxes.classes), (0, 1))
    iou_matrix = compute_ious(patches.xyxy_normalized, true_xyxy)
    ious, matches = iou_matrix.max(dim=1)
    relative_ious = ious / iou_matrix.amax(dim=0)[matches].clamp(min=1e-6)
    qualities = ((ious - MIN_TARGET_IOU) / (FULL_TARGET_IOU - MIN_TARGET_IOU)).clamp(0, 1)
    is_regressed = (ious >= MIN_REGRESSION_IOU).float()
    patch_counts = torch.bincount(matches, is_regressed).clamp(min=1)
    box_scales = compute_box_scales(patches.xyxy_normalized).clamp(min=1e-6)

    text_evidence = compute_text_evidence(text_logits)
    is_background = qualities == 0
    is_hard = text_evidence[:, 0].argsort(descending=True).argsort() < HARD_NEGATIVE_COUNT
    keep_probabilities = torch.where(is_background & ~is_hard, min(1.0, FULLY_SAMPLED_IMAGE_COUNT / image_count), 1.0)
    # A background patch is no negative as far as it resembles a class that the image was not annotated for.
    unannotated_probabilities = text_logits.softmax(-1)[:, sorted(example.unannotated_classes)].sum(dim=1)
    samples = PatchSamples(
        embeddings=normalize_embeddings(patches),
        text_logits=text_logits,
        text_evidence=text_evidence,
        objectness_targets=qualities * relative_ious**DUPLICATE_EXPONENT,
        objectness_weights=(1 - is_background * unannotated_probabilities) / keep_probabilities,
        classes=true_classes[matches],
        box_offsets=(true_xyxy[matches] - patches.xyxy_normalized) / box_scales,
        regression_weights=is_regressed / patch_counts[matches],
    )
    return samples.select(torch.rand(len(ious), generator=generator) < keep_probabilities)


def fit_heads(queries: Tensor, samples_by_image: Sequence[PatchSamples]) -> OpenVocabularyHeads:
    """Return the fitted heads or, without any image, the zero-shot ones."""
    heads = OpenVocabularyHeads(queries)
    if samples_by_image:
        _fit_weights(heads, PatchSamples.join(samples_by_image))
    if not any(samples.objectness_targets.any() for samples in samples_by_image):
        weight = UNCONFIRMED_RELATIVE_WEIGHT
        bias = (UNCONFIRMED_LOGIT_OFFSET - weight * RELATIVE_LOGIT_OFFSET) / TEXT_EVIDENCE_BIAS
        heads.objectness_weights[-3:] += torch.tensor([-weight, weight, bias])  # as in `compute_text_evidence`
    return heads


def _fit_weights(heads: OpenVocabularyHeads, samples: PatchSamples) -> None:
    heads.center.copy_(samples.embeddings.mean(dim=0))
    samples.embeddings.sub_(heads.center)
    heads.objectness_weights.copy_(_fit_objectness(samples))
    matched_samples = samples.select(samples.regression_weights > 0)
    heads.class_weights.copy_(_fit_classes(matched_samples))
    heads.box_weights.copy_(_fit_boxes(matched_samples))


def _fit_objectness(samples: PatchSamples) -> Tensor:
    """Logistic regression on the embeddings and the text evidence, added to the zero-shot logit."""
    embedding_weights = torch.zeros(samples.embeddings.shape[1], requires_grad=True)
    evidence_weights = torch.zeros(samples.text_evidence.shape[1], requires_grad=True)

    def compute_loss() -> Tensor:
        logits = samples.text_evidence[:, 0] + samples.text_evidence @ evidence_weights
        logits = logits + samples.embeddings @ (EMBEDDING_WEIGHT_SCALE * embedding_weights)
        loss = functional.binary_cross_entropy_with_logits(
            logits, samples.objectness_targets, samples.objectness_weights, reduction="sum"
        )
        embedding_penalty = OBJECTNESS_PENALTY * embedding_weights.square().sum()
        return loss + embedding_penalty + TEXT_EVIDENCE_PENALTY * evidence_weights.square().sum()

    _minimize(compute_loss, [embedding_weights, evidence_weights], OBJECTNESS_ITERATION_COUNT)
    return torch.cat([EMBEDDING_WEIGHT_SCALE * embedding_weights, evidence_weights]).detach()


def _fit_classes(samples: PatchSamples) -> Tensor:
    """Softmax regression, added to the text logits. A class without an example is still found by its name."""
    weights = torch.zeros(samples.embeddings.shape[1], samples.text_logits.shape[1], requires_grad=True)

    def compute_loss() -> Tensor:
        logits = samples.text_logits + samples.embeddings @ (EMBEDDING_WEIGHT_SCALE * weights)
        losses = functional.cross_entropy(logits, samples.classes, reduction="none")
        return losses @ samples.regression_weights + CLASS_PENALTY * weights.square().sum()

    _minimize(compute_loss, [weights], CLASS_ITERATION_COUNT)
    return EMBEDDING_WEIGHT_SCALE * weights.detach()


def _fit_boxes(samples: PatchSamples) -> Tensor:
    """Weighted ridge regression of the offsets, which learns how tightly the annotators draw."""
    inputs = append_bias(samples.embeddings)
    weighted_inputs = (inputs * samples.regression_weights[:, None]).T
    gram_matrix = weighted_inputs @ inputs + BOX_PENALTY * torch.eye(inputs.shape[1])
    weights: Tensor = torch.linalg.solve(gram_matrix, weighted_inputs @ samples.box_offsets)
    return weights


def _minimize(compute_loss: Callable[[], Tensor], parameters: list[Tensor], iteration_count: int) -> None:
    optimizer = torch.optim.LBFGS(parameters, max_iter=iteration_count, line_search_fn="strong_wolfe")

    def compute_gradients() -> Tensor:
        optimizer.zero_grad()
        loss = compute_loss()
        loss.backward()
        return loss.detach()

    optimizer.step(compute_gradients)
