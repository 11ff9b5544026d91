"""The dense head's training loop, and its sampler and optimizer, which the compact detector shares."""

import math
import random
from collections.abc import Sequence
from itertools import accumulate

import numpy as np
import torch
from torch import Tensor, nn

from boxloop_model.data.boxes import Array, Boxes
from boxloop_model.detectors.quick.heads.dense import DenseHead, DenseTrunk
from boxloop_model.detectors.quick.heads.dense_loss import compute_dense_loss
from boxloop_model.detectors.quick.heads.dense_windows import sample_window, select_window_side
from boxloop_model.detectors.quick.heads.optimization import compute_schedule_factor
from boxloop_model.detectors.quick.samples import TrainingSample
from boxloop_model.errors import TrainingError
from boxloop_model.features.batches import stack_maps
from boxloop_model.features.types import MAP_STRIDES_PX
from boxloop_model.runtime.device import DeviceConfig
from boxloop_model.runtime.muon import Muon
from boxloop_model.utils.progress import ProgressCallback, Stage, track_progress

PIXELS_PER_STEP = 4 * 384**2  # the total area of one batch's windows
MAX_EMPTY_ODDS = 0.5  # samples without boxes get at most a third of the draws
MUON_LEARNING_RATE = 0.02
ADAMW_LEARNING_RATE = 3e-3
MAX_WARMUP_STEPS = 20
MAX_GRADIENT_NORM = 5
GPU_STEPS_PER_LOSS_CHECK = 50  # reading a value waits for the GPU


class BalancedSampler:
    """Draws the indices of training samples. It oversamples rare classes, and limits the samples without boxes."""

    def __init__(self, boxes_by_sample: Sequence[Boxes], sample_weights: Sequence[float]) -> None:
        """`sample_weights` holds the relative frequency of each sample before the balancing."""
        self.all_boxes = Boxes.join(boxes_by_sample)
        self.class_weights: Array = (self.all_boxes.class_scores.sum(axis=0) + 1) ** -0.5
        weights = _balance_sample_weights(boxes_by_sample, sample_weights, self.class_weights)
        self._cumulative_weights = list(accumulate(weights.tolist()))

    def draw_indices(self, count: int, rng: random.Random) -> list[int]:
        return rng.choices(range(len(self._cumulative_weights)), cum_weights=self._cumulative_weights, k=count)


class DenseOptimizer:
    """Muon for a head's hidden matrices and AdamW for all other parameters, on a schedule of `step_count` steps."""

    def __init__(
        self, head: DenseTrunk, step_count: int, learning_rate_scale: float, device_config: DeviceConfig
    ) -> None:
        self._step_count = step_count
        self._learning_rate_scale = learning_rate_scale
        self._steps_per_loss_check = GPU_STEPS_PER_LOSS_CHECK if device_config.is_gpu else 1
        self._loss_sum = torch.zeros((), device=device_config.device)
        self._parameters = list(head.parameters())
        self._muon = Muon(_select_parameters(head, for_muon=True), device_config.dtype)
        adamw_group = {"params": _select_parameters(head, for_muon=False), "peak_lr": ADAMW_LEARNING_RATE}
        self._adamw = torch.optim.AdamW([adamw_group], betas=(0.9, 0.98), weight_decay=0.05, fused=True)

    def add_parameters(self, parameters: Sequence[nn.Parameter], peak_learning_rate: float) -> None:
        """Also train `parameters`, such as a backbone's, with AdamW."""
        self._parameters += parameters
        self._adamw.add_param_group({"params": list(parameters), "peak_lr": peak_learning_rate})

    def minimize_loss(self, loss: Tensor, step: int) -> None:
        """Make the update with the index `step`, and clear the gradients."""
        self._loss_sum += loss.detach()
        is_check_due = (self._step_count - 1 - step) % self._steps_per_loss_check == 0
        if is_check_due and not self._loss_sum.isfinite():
            raise TrainingError(
                f"The dense head's loss was not finite by step {step} of {self._step_count}. "
                "Train again with another BOXLOOP_SEED."
            )
        loss.backward()
        nn.utils.clip_grad_norm_(self._parameters, MAX_GRADIENT_NORM, foreach=True)
        warmup_steps = min(MAX_WARMUP_STEPS, self._step_count / 8)
        learning_rate_factor = self._learning_rate_scale * compute_schedule_factor(
            step, self._step_count, warmup_steps, decay_slope=1.6, final_factor=0.01
        )
        for group in self._adamw.param_groups:
            group["lr"] = group["peak_lr"] * learning_rate_factor
        self._adamw.step()
        self._muon.step(MUON_LEARNING_RATE * learning_rate_factor)
        for parameter in self._parameters:
            parameter.grad = None


def train_dense_head(
    head: DenseHead,
    samples: Sequence[TrainingSample],
    sample_weights: Sequence[float],
    step_count: int,
    learning_rate_scale: float,
    device_config: DeviceConfig,
    rng: random.Random,
    report_progress: ProgressCallback,
) -> None:
    """Continue training `head` on random windows of `samples`, and leave it in evaluation mode.

    `sample_weights` holds the relative frequency with which each sample is drawn, before rare classes are oversampled.
    """
    sampler = BalancedSampler([sample.boxes for sample in samples], sample_weights)
    class_weights = sampler.class_weights
    loss_class_weights = device_config.upload(torch.from_numpy(class_weights))
    window_side_px = select_window_side(sampler.all_boxes)
    batch_size = max(2, round(PIXELS_PER_STEP / window_side_px**2))

    optimizer = DenseOptimizer(head, step_count, learning_rate_scale, device_config)
    head.train()
    for step in track_progress(range(step_count), Stage.TRAINING, report_progress):
        batch = [samples[index] for index in sampler.draw_indices(batch_size, rng)]
        windows = [sample_window(sample, window_side_px, class_weights, device_config, rng) for sample in batch]
        maps = {name: stack_maps([window.maps[name] for window in windows], device_config) for name in MAP_STRIDES_PX}
        with device_config.autocast():
            output = head({name: batch_map.cast(device_config.dtype) for name, batch_map in maps.items()})
        ground_truths = [window.boxes for window in windows]
        unannotated_classes = [sample.example.unannotated_classes for sample in batch]
        loss = compute_dense_loss(output, ground_truths, loss_class_weights, unannotated_classes)
        optimizer.minimize_loss(loss, step)
    head.eval()


def _balance_sample_weights(
    boxes_by_sample: Sequence[Boxes], sample_weights: Sequence[float], class_weights: Array
) -> Array:
    """Raise each sample's weight by its rarest class, and limit the total weight of the samples without boxes."""
    rarity_factors = [
        math.sqrt(class_weights[boxes.classes].max(initial=class_weights.min())) for boxes in boxes_by_sample
    ]
    weights = np.multiply(rarity_factors, sample_weights)
    is_empty = np.array([not len(boxes) for boxes in boxes_by_sample])
    if is_empty.any() and not is_empty.all():
        weights[is_empty] *= min(1, MAX_EMPTY_ODDS * weights[~is_empty].sum() / weights[is_empty].sum())
    return weights


def _select_parameters(head: DenseTrunk, for_muon: bool) -> list[nn.Parameter]:
    """Return the hidden layers' weight matrices, which Muon trains, or else all other parameters."""
    parameters = []
    for name, parameter in head.named_parameters():
        is_hidden_matrix = parameter.ndim > 1 and not name.startswith(("outputs", "affinity"))
        if is_hidden_matrix == for_muon:
            parameters.append(parameter)
    return parameters
