"""All trainable heads of the quick detector, as one module."""

import copy
import math
import random
from collections.abc import Sequence
from typing import NamedTuple

import torch
from torch import Tensor, nn

from boxloop_model.data.box_batch import BoxBatch, create_whwh
from boxloop_model.data.boxes import Boxes
from boxloop_model.detectors.quick.heads.classifier import BoxClassifier
from boxloop_model.detectors.quick.heads.dense import DenseHead
from boxloop_model.detectors.quick.heads.dense_decoding import decode_boxes
from boxloop_model.detectors.quick.heads.dense_training import train_dense_head
from boxloop_model.detectors.quick.heads.proposal import (
    ProposalHead,
    compute_proposal_features,
    compute_quality_targets,
)
from boxloop_model.detectors.quick.heads.refiner import Refiner, sample_jittered_crops
from boxloop_model.detectors.quick.samples import TrainingSample
from boxloop_model.features.batches import stack_features
from boxloop_model.features.pooling import RoiPooler
from boxloop_model.features.types import VIT_LAST, FeatureBatch, ImageFeatures, Proposals
from boxloop_model.runtime.batch_norm import fold_batch_norms
from boxloop_model.runtime.device import DeviceConfig
from boxloop_model.utils.progress import ProgressCallback

QUERY_CHANNELS_KEY = "queries"
"""The key of the proposer's query width in `QuickNetwork.channel_counts`. It is stored in model.json."""

DENSE_CLASS_WEIGHT = 0.3  # the dense head's weight in classifying its own boxes; the classifier has the remainder
TEXT_CLASS_WEIGHT = 0.5  # the open-vocabulary detector's weight in classifying its own boxes

CALIBRATION_SAMPLE_COUNT = 48
MAX_SUBSET_SIZE = 400  # the training samples that the proposal head and the refiner use
# A warm start oversamples the new samples by this factor, up to this fraction of the draws.
NEW_SAMPLE_OVERSAMPLING = 4
MAX_OVERSAMPLED_FRACTION = 0.5
REFINER_STEP_RATIO = 0.8  # refiner steps per step of the dense head
CROPS_PER_STEP = 24
MAX_CROPS = 20_000


class NetworkDetections(NamedTuple):
    """The boxes of the two heads, in the input's pixels."""

    dense: BoxBatch
    proposals: BoxBatch
    """Only padding if the input's features have no proposals."""


class QuickNetwork(nn.Module):
    """The dense head and its refiner, the proposal head, and the box classifier that both heads use.

    Only the dense head and the refiner are large enough to train faster on a GPU, so the others are trained on the CPU.
    The names of the four submodules are keys in saved models.
    """

    def __init__(self, channel_counts: dict[str, int], class_count: int, device_config: DeviceConfig) -> None:
        """`channel_counts` has an entry for each feature map, and one for `QUERY_CHANNELS_KEY`."""
        super().__init__()
        self.channel_counts = channel_counts
        self.uses_refiner = True
        self._device_config = device_config
        channels_by_map = {name: count for name, count in channel_counts.items() if name != QUERY_CHANNELS_KEY}
        self.dense = DenseHead(channels_by_map, class_count)
        self.refiner = Refiner(device_config)
        for head in (self.dense, self.refiner):
            head.to(device_config.device, memory_format=torch.channels_last)  # type: ignore[call-overload]
        self.proposals = ProposalHead(channel_counts[VIT_LAST], channel_counts[QUERY_CHANNELS_KEY])
        self.classifier = BoxClassifier(channel_counts[VIT_LAST], class_count)
        self.eval()

    @classmethod
    def create_calibrated(
        cls, samples: Sequence[TrainingSample], device_config: DeviceConfig, rng: random.Random
    ) -> QuickNetwork:
        """Return an untrained network whose input standardization is estimated from a subset of `samples`."""
        image_features = [sample.get_features() for sample in _draw_samples(samples, CALIBRATION_SAMPLE_COUNT, rng)]
        channel_counts = {name: len(feature_map.mean) for name, feature_map in image_features[0].maps.items()}
        channel_counts[QUERY_CHANNELS_KEY] = _get_proposals(image_features[0]).queries.shape[1]
        class_count = samples[0].boxes.class_count
        network = cls(channel_counts, class_count, device_config)
        network.dense.calibrate(image_features)
        proposal_features = [
            compute_proposal_features(_get_proposals(features), RoiPooler(features)) for features in image_features
        ]
        network.proposals.calibrate(torch.cat(proposal_features))
        return network

    def fit(
        self,
        old_samples: Sequence[TrainingSample],
        new_samples: Sequence[TrainingSample],
        step_count: int,
        rng: random.Random,
        report_progress: ProgressCallback,
        learning_rate_scale: float = 1.0,
    ) -> None:
        """Train all heads in place. The network has been trained on `old_samples`, so `new_samples` are oversampled.

        `step_count` is that of the dense head, and the other heads' step counts are proportional to it.
        """
        samples = [*old_samples, *new_samples]
        new_fraction = len(new_samples) / len(samples)
        new_weight = max(new_fraction, min(MAX_OVERSAMPLED_FRACTION, NEW_SAMPLE_OVERSAMPLING * new_fraction))
        sample_weights = [(1 - new_weight) / len(old_samples) for _ in old_samples]
        sample_weights += [new_weight / len(new_samples) for _ in new_samples]
        train_dense_head(
            self.dense,
            samples,
            sample_weights,
            step_count,
            learning_rate_scale,
            self._device_config,
            rng,
            report_progress,
        )

        subset_size = min(step_count, MAX_SUBSET_SIZE)
        subset = _draw_samples(new_samples, max(1, round(subset_size * new_weight)), rng)
        subset += _draw_samples(old_samples, subset_size - len(subset), rng)
        self._fit_classifier(_drop_empty_samples(samples))  # first, because fitting the proposal head uses it
        self._fit_proposal_head(subset, max(step_count // 2, 1), learning_rate_scale)
        self._fit_refiner(_drop_empty_samples(subset), round(step_count * REFINER_STEP_RATIO), learning_rate_scale)

    def copy_with_classes(self, class_map: Tensor) -> QuickNetwork:
        """Return a copy for other classes, whose classifier must be fitted again.

        `class_map` has the shape (old classes, new classes), with a 1 where the two are the same class.
        """
        network = QuickNetwork(self.channel_counts, class_map.shape[1], self._device_config)
        state_dict = self.state_dict() | network.classifier.state_dict(prefix="classifier.")
        for key, tensor in self.dense.outputs.state_dict(prefix="dense.outputs.").items():
            box_rows, class_rows = tensor.split([len(tensor) - len(class_map), len(class_map)])
            state_dict[key] = torch.cat([box_rows, torch.tensordot(class_map.T.to(tensor), class_rows, dims=1)])
        network.load_state_dict(state_dict)
        return network

    def copy_for_inference(self) -> QuickNetwork:
        """Return a copy for `forward` that cannot be trained: it is wholly on the device, with folded batch norms."""
        network = copy.deepcopy(self).requires_grad_(False).to(self._device_config.device)
        dtype = self._device_config.dtype
        for head in (network.dense, network.refiner):
            fold_batch_norms(head)
            for layer in head.modules():
                if isinstance(layer, nn.Conv2d | nn.Linear):
                    layer.to(dtype=dtype, memory_format=torch.channels_last)  # type: ignore[call-overload]
        return network

    def forward(self, features: FeatureBatch) -> NetworkDetections:
        """Predict with shapes that do not depend on values."""
        with self._device_config.autocast():
            cells = self.dense({name: each.cast(self._device_config.dtype) for name, each in features.maps.items()})
        raw_boxes = decode_boxes(cells, create_whwh(features.size, features.pixels.device))
        raw_boxes = raw_boxes.scale_scores(self.classifier.seen)
        pooler = RoiPooler(features)
        xyxy_px = self.refiner.refine_boxes(features, raw_boxes) if self.uses_refiner else raw_boxes.xyxy_px
        refined_boxes = BoxBatch(xyxy_px, raw_boxes.class_scores)
        dense_boxes = self._classify_dense_boxes(refined_boxes, pooler)
        if features.proposals is None:
            return NetworkDetections(dense_boxes, dense_boxes.select_top_k(1).scale_scores(0))
        return NetworkDetections(dense_boxes, self._score_proposals(features.proposals, pooler))

    def classify_named_boxes(self, boxes: BoxBatch, pooler: RoiPooler) -> BoxBatch:
        """Blend the open-vocabulary detector's class scores with the classifier's. Each box keeps its objectness.

        A class without a training box keeps its score, because the classifier knows nothing about it.
        """
        class_probabilities = self.classifier(pooler.pool_roi(boxes.xyxy_px)).softmax(-1)
        seen_scores = boxes.class_scores * self.classifier.seen
        classifier_scores = seen_scores.sum(-1, keepdim=True) * class_probabilities
        return BoxBatch(boxes.xyxy_px, boxes.class_scores + (1 - TEXT_CLASS_WEIGHT) * (classifier_scores - seen_scores))

    def _classify_dense_boxes(self, boxes: BoxBatch, pooler: RoiPooler) -> BoxBatch:
        """Blend the dense head's class scores with the classifier's. Each box keeps its objectness."""
        class_probabilities = self.classifier(pooler.pool_roi(boxes.xyxy_px)).softmax(-1)
        classifier_scores = boxes.objectness[..., None] * class_probabilities
        return BoxBatch(boxes.xyxy_px, classifier_scores.lerp(boxes.class_scores, DENSE_CLASS_WEIGHT))

    def _score_proposals(self, proposals: Proposals, pooler: RoiPooler) -> BoxBatch:
        """Score each proposal with its quality times its class probabilities."""
        proposal_features = compute_proposal_features(proposals, pooler)
        class_probabilities = self._compute_proposal_class_logits(proposal_features).softmax(-1)
        return BoxBatch(proposals.xyxy_px, self.proposals(proposal_features).sigmoid()[..., None] * class_probabilities)

    def _compute_proposal_class_logits(self, proposal_features: Tensor) -> Tensor:
        roi_embeddings = proposal_features[..., : self.channel_counts[VIT_LAST]]
        return self.classifier(roi_embeddings)

    def _fit_classifier(self, samples: Sequence[TrainingSample]) -> None:
        if not samples:
            return
        embeddings = [sample.get_box_embeddings() for sample in samples]
        classes = Boxes.join([sample.boxes for sample in samples]).classes
        self.classifier.fit(torch.cat(embeddings), torch.from_numpy(classes))

    def _fit_proposal_head(
        self, samples: Sequence[TrainingSample], step_count: int, learning_rate_scale: float
    ) -> None:
        inputs = []
        targets = []
        for sample in samples:
            features = sample.get_features()
            proposals = _get_proposals(features)
            proposal_features = compute_proposal_features(proposals, RoiPooler(features))
            qualities = compute_quality_targets(proposals, sample.boxes)
            # A proposal that may show an object of an unannotated class is not a negative.
            is_unannotated = self._match_classes(proposal_features, sample.example.unannotated_classes)
            is_usable = (qualities > 0) | ~is_unannotated
            inputs.append(proposal_features[is_usable])
            targets.append(qualities[is_usable])
        if any(map(len, targets)):
            self.proposals.fit(torch.cat(inputs), torch.cat(targets), step_count, learning_rate_scale)

    @torch.no_grad()
    def _match_classes(self, proposal_features: Tensor, classes: frozenset[int]) -> Tensor:
        """Return a flag per proposal: whether the classifier assigns it to one of `classes`."""
        top_classes = self._compute_proposal_class_logits(proposal_features).argmax(-1)
        return torch.isin(top_classes, torch.tensor(sorted(classes), dtype=torch.int64))

    def _fit_refiner(self, samples: Sequence[TrainingSample], step_count: int, learning_rate_scale: float) -> None:
        if not samples:
            return
        box_count = sum(len(sample.boxes) for sample in samples)
        crops_per_box = min(step_count * CROPS_PER_STEP, MAX_CROPS) / box_count
        crops = []
        target_deltas = []
        for sample in samples:
            crop_count = math.ceil(crops_per_box * len(sample.boxes))
            features = stack_features([sample.get_features()], self._device_config)
            xyxy_px = self._device_config.upload(torch.from_numpy(sample.boxes.xyxy_px))
            jittered = sample_jittered_crops(features, xyxy_px, crop_count)
            crops.append(jittered.crops.to(self._device_config.dtype))
            target_deltas.append(jittered.target_deltas)
        self.refiner.fit(torch.cat(crops), torch.cat(target_deltas), step_count, learning_rate_scale)


def _get_proposals(features: ImageFeatures) -> Proposals:
    assert features.proposals is not None, "the features of a training sample include proposals"
    return features.proposals


def _draw_samples(samples: Sequence[TrainingSample], max_count: int, rng: random.Random) -> list[TrainingSample]:
    """Draw up to `max_count` samples without replacement."""
    return rng.sample(samples, min(max(max_count, 0), len(samples)))


def _drop_empty_samples(samples: Sequence[TrainingSample]) -> list[TrainingSample]:
    return [sample for sample in samples if len(sample.boxes)]
