"""The compact network's two training phases: the head on the frozen backbone, and then both."""

import math
import random
from collections.abc import Iterator, Sequence
from typing import NamedTuple

import numpy as np
import torch
from torch import Tensor, nn

from boxloop_model.detectors.compact.backbone import MAP_STRIDES_PX
from boxloop_model.detectors.compact.network import CompactNetwork
from boxloop_model.detectors.compact.replay_buffer import MapBatch, ReplayBuffer, Targets
from boxloop_model.detectors.compact.samples import PixelSample, sample_view
from boxloop_model.detectors.full.network import Target
from boxloop_model.detectors.full.preprocessing import upload_images
from boxloop_model.detectors.quick.heads.dense_loss import compute_dense_loss
from boxloop_model.detectors.quick.heads.dense_training import BalancedSampler, DenseOptimizer
from boxloop_model.detectors.quick.heads.dense_windows import select_window_side
from boxloop_model.utils.progress import ProgressCallback, Stage, track_progress

LABELED_FRACTION = 0.35  # of the views; it is higher if more of the samples are labeled

WINDOWS_PER_STEP = 8
MAX_WINDOW_SIDE_PX = 224
MIN_BUFFERED_VIEWS = 16
BUFFER_BATCH_SIZE = 2  # the views that are added at once
STEPS_PER_BUFFER_BATCH = 3

FINE_TUNING_STAGE = f"{Stage.TRAINING} the backbone"
FINE_TUNING_BATCH_SIZE = 3  # views
FINE_TUNING_LEARNING_RATE_SCALE = 0.3
BACKBONE_LEARNING_RATE = 1e-4  # before that scale; higher rates destroy the pretrained features
MAX_FROZEN_STRIDE_PX = 4  # the layers up to this stride are never trained; their gradients cost the most


class ViewBatch(NamedTuple):
    inputs: Tensor
    """Normalized pixels, shape (views, 3, side, side)."""
    targets: Targets


class ViewLoader:
    """Draws batches of augmented square views, each with about the area of an input of `network`."""

    def __init__(
        self,
        network: CompactNetwork,
        labeled: Sequence[PixelSample],
        pseudo_labeled: Sequence[PixelSample],
        rng: random.Random,
    ) -> None:
        self._network = network
        self._samples = [*labeled, *pseudo_labeled]
        labeled_fraction = max(LABELED_FRACTION, len(labeled) / len(self._samples))
        weights = [labeled_fraction / len(labeled) for _ in labeled]
        weights += [(1 - labeled_fraction) / len(pseudo_labeled) for _ in pseudo_labeled]
        self.rng = rng
        self.sampler = BalancedSampler([sample.boxes for sample in self._samples], weights)
        self.loss_class_weights = torch.from_numpy(self.sampler.class_weights).to(network.device_config.device)
        cell_px = MAP_STRIDES_PX[-1]
        self.side_px = round(math.sqrt(math.prod(network.backbone_input_size)) / cell_px) * cell_px

    def draw_batch(self, view_count: int) -> ViewBatch:
        samples = [self._samples[index] for index in self.sampler.draw_indices(view_count, self.rng)]
        views = [sample_view(sample, self.side_px, self.sampler.class_weights, self.rng) for sample in samples]
        pixels = upload_images([np.asarray(view.pixels) for view in views], self._network.device_config)
        targets = Targets([view.boxes for view in views], [sample.example.unannotated_classes for sample in samples])
        return ViewBatch(self._network.normalize(pixels), targets)


def train_head(network: CompactNetwork, loader: ViewLoader, steps: range, report_progress: ProgressCallback) -> None:
    """Train the head on windows of the frozen backbone's maps, and leave `network` in evaluation mode.

    `steps` ends at the length of the schedule, and starts above 0 in a resumed training.
    """
    network.eval().requires_grad_(False)
    head = network.model.head.train().requires_grad_()
    optimizer = DenseOptimizer(head, steps.stop, 1, network.device_config)
    side_px = min(select_window_side(loader.sampler.all_boxes), MAX_WINDOW_SIDE_PX, loader.side_px)
    buffer = ReplayBuffer()

    def add_views() -> None:
        views = loader.draw_batch(BUFFER_BATCH_SIZE)
        with network.device_config.autocast():
            buffer.add_views(MapBatch(network.model.compute_maps(views.inputs), views.targets))

    while len(buffer) < min(MIN_BUFFERED_VIEWS, len(steps)):
        add_views()
    for step in _track_steps(steps, Stage.TRAINING, report_progress):
        if step % STEPS_PER_BUFFER_BATCH == 0:
            add_views()
        maps, targets = buffer.draw_windows(WINDOWS_PER_STEP, side_px, loader.sampler.class_weights, loader.rng)
        with network.device_config.autocast():
            output = head(*maps)
        loss = compute_dense_loss(output, targets.boxes, loader.loss_class_weights, targets.unannotated_classes)
        optimizer.minimize_loss(loss, step)
    network.eval()


def fine_tune_network(
    network: CompactNetwork, loader: ViewLoader, steps: range, report_progress: ProgressCallback
) -> None:
    """Train the backbone and the trained head together, on whole views.

    `network` stays in evaluation mode, because the batches are too small for batch normalization's statistics.
    """
    network.eval().requires_grad_(False)
    head = network.model.head.requires_grad_()
    optimizer = DenseOptimizer(head, steps.stop, FINE_TUNING_LEARNING_RATE_SCALE, network.device_config)
    optimizer.add_parameters(_unfreeze_backbone(network), BACKBONE_LEARNING_RATE)
    for step in _track_steps(steps, FINE_TUNING_STAGE, report_progress):
        views = loader.draw_batch(FINE_TUNING_BATCH_SIZE)
        targets = [
            Target(torch.from_numpy(boxes.xyxy_px), torch.from_numpy(boxes.class_scores), unannotated_classes)
            for boxes, unannotated_classes in zip(*views.targets, strict=True)
        ]
        optimizer.minimize_loss(network.compute_loss(views.inputs, targets, loader.loss_class_weights), step)


def _track_steps(steps: range, stage: str, report_progress: ProgressCallback) -> Iterator[int]:
    return track_progress(steps, stage, lambda _, done, __: report_progress(stage, steps.start + done, steps.stop))


def _unfreeze_backbone(network: CompactNetwork) -> list[nn.Parameter]:
    """Enable the gradients of the parameters that follow the map at `MAX_FROZEN_STRIDE_PX`, and return them."""
    backbone = network.model.backbone
    modules = list(backbone.modules())
    first_index = 0
    for feature in backbone.feature_info.get_dicts():
        if feature["reduction"] <= MAX_FROZEN_STRIDE_PX:
            *_, last_frozen_module = backbone.get_submodule(feature["module"]).modules()
            first_index = modules.index(last_frozen_module) + 1
    return [
        parameter.requires_grad_() for module in modules[first_index:] for parameter in module.parameters(recurse=False)
    ]
