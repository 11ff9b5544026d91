"""A small detector that replaces the quick one in simulations, at about a hundredth of its cost.

A perceptron with one hidden layer predicts a box, its quality and its class for each cell of `proxy_features.py`. It is
calibrated by the quick detector's method. All boxes in this module are in units of cells, except in the public methods.
"""

from collections.abc import Sequence
from dataclasses import dataclass, field
from functools import cache
from pathlib import Path
from typing import NamedTuple

import numpy as np
import torch
from torch import Tensor, nn
from torch.nn import functional
from torchvision.ops import nms

from boxloop_model.data.box_batch import BoxBatch, compute_ious
from boxloop_model.data.boxes import Array, Boxes, compute_iou_matrix
from boxloop_model.data.dataset import Label, LabeledImage
from boxloop_model.detectors.quick.heads.optimization import train_with_adamw
from boxloop_model.evaluation.calibration import Calibration, fit_calibration
from boxloop_model.evaluation.thresholds import CALIBRATED_THRESHOLD
from proxy_features import SEMANTIC_RANK, CellFeatures

HIDDEN_CHANNELS = 64
STEP_COUNT = 100
POSITIVE_BATCH_SIZE = 128
NEGATIVE_BATCH_SIZE = 384
NEGATIVE_WEIGHT = 6
NEGATIVE_CELL_COUNT = 300  # per image
CENTER_RADIUS = 0.6  # a cell within this fraction of a box's half sides predicts that box
INPUT_NOISE = 0.7  # a standard deviation
NOISE_ROW_COUNT = 2048  # drawn once, because new noise for each step would double its time
LOGIT_OFFSET = -1.3  # compensates for the oversampled positives
MIN_RAW_OBJECTNESS = 0.02
MAX_CANDIDATE_CELLS = 200
NMS_IOU = 0.35
VOTING_IOU = 0.5
MAX_PREQUENTIAL_SAMPLES = 30


class TrainingCells(NamedTuple):
    """The first axis of each tensor is the cell."""

    positives: Tensor
    box_targets: Tensor
    quality_targets: Tensor
    classes: Tensor
    positive_weights: Tensor
    """The cells of one box sum to 1."""
    negatives: Tensor
    """Sampled with a preference for the surroundings of boxes."""


class CellDetections(NamedTuple):
    raw_boxes: Boxes
    """Uncalibrated, in the image's pixels."""
    proposal_xyxy_px: Array
    """Each box before its neighbors have voted."""


@cache
def get_cell_centers(row_count: int, column_count: int) -> Tensor:
    """Return x and y, shape (cells, 2)."""
    return torch.cartesian_prod(torch.arange(row_count), torch.arange(column_count)).flip(1) + 0.5


def get_grid_size(cells: Tensor) -> tuple[int, int]:
    return cells.shape[1], cells.shape[0]


def select_training_cells(cells: Tensor, example: LabeledImage) -> TrainingCells:
    centers = get_cell_centers(*cells.shape[:2])
    # The appended box is far outside the image, and spares an image without boxes a special case.
    xyxy = torch.from_numpy(example.boxes.resize(example.image.size, get_grid_size(cells)).xyxy_px)
    xyxy = torch.cat([xyxy, torch.tensor([[-99.0, -99, -98, -98]])])
    classes = functional.pad(torch.from_numpy(example.boxes.classes), (0, 1))
    wh = (xyxy[:, 2:] - xyxy[:, :2]).clamp(min=0.1)
    offsets = (xyxy[:, :2] + xyxy[:, 2:]) / 2 - centers[:, None]
    distances, matches = (offsets.abs() / (CENTER_RADIUS * wh / 2).clamp(min=0.55)).amax(-1).min(1)
    is_positive = distances <= 1
    box_indices = matches[is_positive]
    box_wh = wh[box_indices]
    negative_weights = ~is_positive * (1 + 4 * (distances < 3))
    generator = torch.Generator().manual_seed(0)
    negative_indices = torch.multinomial(negative_weights.float(), NEGATIVE_CELL_COUNT, generator=generator)
    vectors = cells.flatten(0, 1)
    return TrainingCells(
        positives=vectors[is_positive],
        box_targets=torch.cat([offsets[is_positive, box_indices] / box_wh, box_wh.log()], dim=1),
        quality_targets=1 - distances[is_positive].square() / 2,
        classes=classes[box_indices],
        positive_weights=1 / box_indices.bincount()[box_indices],
        negatives=vectors[negative_indices],
    )


def train_network(data: TrainingCells, class_count: int) -> nn.Module:
    """The outputs are the center's offset in box sides, the log of the sides, the quality and the class logits."""
    output_layer = nn.Linear(HIDDEN_CHANNELS, 5 + class_count)
    network = nn.Sequential(nn.Linear(data.negatives.shape[1], HIDDEN_CHANNELS), nn.ReLU(), output_layer)
    box_counts = data.classes.bincount(data.positive_weights, minlength=class_count)
    with torch.no_grad():
        output_layer.weight *= 0.1
        output_layer.bias[:4] = data.box_targets.mean(0)
        output_layer.bias[4] = -2
        output_layer.bias[5:] = torch.where(box_counts > 0, 0, -1e4)
    weights = data.positive_weights / box_counts[data.classes].sqrt()
    positive_batches = torch.multinomial(weights, STEP_COUNT * POSITIVE_BATCH_SIZE, True).view(STEP_COUNT, -1)
    noise = INPUT_NOISE * torch.randn(NOISE_ROW_COUNT, data.negatives.shape[1])

    def compute_loss(step: int) -> Tensor:
        indices = positive_batches[step]
        negatives = data.negatives[torch.randint(len(data.negatives), (NEGATIVE_BATCH_SIZE,))]
        inputs = torch.cat([data.positives[indices], negatives]).float()
        noise_offset = int(torch.randint(NOISE_ROW_COUNT - len(inputs), ()))
        outputs = network(inputs + noise[noise_offset:][: len(inputs)])
        positive, negative = outputs.split([POSITIVE_BATCH_SIZE, NEGATIVE_BATCH_SIZE])
        return (
            functional.binary_cross_entropy_with_logits(positive[:, 4], data.quality_targets[indices])
            + NEGATIVE_WEIGHT * functional.softplus(negative[:, 4]).mean()
            + 6 * functional.smooth_l1_loss(positive[:, :4], data.box_targets[indices], beta=0.1)
            + functional.cross_entropy(positive[:, 5:], data.classes[indices]) / 2
        )

    train_with_adamw(network, compute_loss, STEP_COUNT, learning_rate=0.01, warmup_steps=8, weight_decay=0.5)
    return network.requires_grad_(False)


@dataclass(eq=False)
class ProxyModel:
    """The part of `DetectionModel` that simulations use."""

    labels: Sequence[Label]
    trainer: ProxyTrainer
    network: nn.Module | None = None
    trained_count: int = 0
    prequential_predictions: list[Boxes] = field(default_factory=list)
    calibration: Calibration = field(default_factory=Calibration)
    _detections_by_key: dict[str, CellDetections] = field(default_factory=dict)
    _boxes_by_key: dict[str, Boxes] = field(default_factory=dict)

    name = "proxy"
    batch_size = 16
    has_proposals = True

    @property
    def can_detect(self):
        return self.network is not None

    @property
    def thresholds(self):
        return np.full(len(self.labels), CALIBRATED_THRESHOLD)

    @property
    def feature_space(self):
        return self.trainer.features.fingerprint

    def prefetch(self, images):
        pass

    def predict(self, image):
        if image.key not in self._boxes_by_key:
            self._boxes_by_key[image.key] = self._calibrate(self.detect(image).raw_boxes).sort_by_confidence()
        return self._boxes_by_key[image.key]

    def predict_batch(self, images):
        return BoxBatch.from_boxes([self.predict(image) for image in images], None)

    def propose_boxes(self, image):
        boxes = self.predict(image)
        return Boxes(boxes.xyxy_px, boxes.objectness[:, None])

    def find_own_proposals(self, image, detections):
        raw_boxes, proposal_xyxy_px = self.detect(image)
        return raw_boxes.with_coordinates(proposal_xyxy_px)[compute_iou_matrix(detections, raw_boxes).argmax(axis=1)]

    def compute_name_scores(self, image):
        return None

    def compute_embeddings(self, image, boxes):
        """A box's embedding is that of the cell at its center."""
        cells = self.trainer.features.get_cells(image)
        xyxy = boxes.to_normalized_xyxy(image.size).clip(0, 0.999)
        columns, rows = ((xyxy[:, :2] + xyxy[:, 2:]) / 2 * get_grid_size(cells)).astype(int).T
        return self.trainer.get_image_embedding(image), cells.numpy()[rows, columns, :SEMANTIC_RANK].astype(np.float32)

    def save(self, directory: Path):
        self.trainer.models_by_directory[directory] = self

    def detect(self, image) -> CellDetections:
        if self.network is None:
            return CellDetections(Boxes.empty(len(self.labels)), np.zeros((0, 4), np.float32))
        if image.key not in self._detections_by_key:
            self._detections_by_key[image.key] = self._run_network(image)
        return self._detections_by_key[image.key]

    def _calibrate(self, boxes: Boxes) -> Boxes:
        batch = BoxBatch(torch.from_numpy(boxes.xyxy_px), torch.from_numpy(boxes.class_scores))
        return Boxes(boxes.xyxy_px, self.calibration.apply(batch).class_scores.numpy())

    @torch.inference_mode()
    def _run_network(self, image) -> CellDetections:
        cells = self.trainer.features.get_cells(image)
        outputs = self.network(cells.flatten(0, 1).float())
        scores = (outputs[:, 4] + LOGIT_OFFSET).sigmoid()
        scores, indices = scores.topk(min(MAX_CANDIDATE_CELLS, int((scores > MIN_RAW_OBJECTNESS).sum())))
        outputs = outputs[indices]
        wh = outputs[:, 2:4].clamp(max=4).exp()
        centers = get_cell_centers(*cells.shape[:2])[indices] + outputs[:, :2] * wh
        scales = torch.tensor(image.size * 2) / torch.tensor(get_grid_size(cells) * 2)
        xyxy_px = torch.cat([centers - wh / 2, centers + wh / 2], dim=1) * scales
        kept = nms(xyxy_px, scores, NMS_IOU)
        votes = functional.normalize((compute_ious(xyxy_px[kept], xyxy_px) > VOTING_IOU) * scores.square(), p=1)
        class_scores = votes @ outputs[:, 5:].softmax(1) * scores[kept, None]
        voted_xyxy_px = (votes @ xyxy_px).numpy().clip(0, np.float32(image.size * 2))
        return CellDetections(Boxes(voted_xyxy_px, class_scores.numpy()), xyxy_px[kept].numpy())


class ProxyTrainer:
    """The part of `DetectorTrainer` that simulations use. Its models are saved only in memory."""

    def __init__(self, features: CellFeatures, seed: int) -> None:
        self.features = features
        self.models_by_directory: dict[Path, ProxyModel] = {}
        self._seed = seed
        self._get_training_cells = cache(lambda each: select_training_cells(features.get_cells(each.image), each))
        self.get_image_embedding = cache(
            lambda image: features.get_cells(image)[..., :SEMANTIC_RANK].float().mean((0, 1)).numpy()
        )

    def load(self, directory: Path) -> ProxyModel:
        return self.models_by_directory[directory]

    def train(self, labels, examples, previous_models=(), report_progress=None) -> ProxyModel:
        """Train from scratch. `examples` must start with those of the first of `previous_models`."""
        if not any(len(example.boxes) for example in examples):
            return ProxyModel(labels, self)
        parts = map(self._get_training_cells, examples)
        torch.manual_seed(self._seed)
        network = train_network(TrainingCells(*map(torch.cat, zip(*parts, strict=True))), len(labels))
        previous = next(iter(previous_models), ProxyModel(labels, self))
        new_predictions = [previous.detect(example.image).raw_boxes for example in examples[previous.trained_count :]]
        predictions = (previous.prequential_predictions + new_predictions)[-MAX_PREQUENTIAL_SAMPLES:]
        calibration = fit_calibration(predictions, [example.boxes for example in examples[-len(predictions) :]])
        return ProxyModel(labels, self, network, len(examples), predictions, calibration)
