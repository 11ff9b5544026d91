"""The training loop that all full detectors share."""

import math
import random
from collections.abc import Iterator, Sequence
from functools import lru_cache, partial
from itertools import islice

import torch
from torch import Tensor, nn

from boxloop_model.data.boxes import Size
from boxloop_model.data.dataset import LabeledImage
from boxloop_model.detectors.full.augmentation import DecodedExample, TrainingBatch, create_augmented_batch
from boxloop_model.detectors.full.network import Network, TrainingConfig
from boxloop_model.detectors.full.preprocessing import read_resized_pixels
from boxloop_model.errors import TrainingError
from boxloop_model.runtime.batching import AdaptiveBatcher, map_with_prefetch
from boxloop_model.utils.progress import ProgressCallback, Stage, track_progress

MIN_TRAINING_STEP_COUNT = 200  # a small data set needs more than the configured epochs
MAX_SAMPLE_COUNT = 200_000  # images over all epochs; a large data set needs fewer epochs
DECODED_IMAGE_CACHE_BYTES = 2 * 10**9
PREFETCH_BATCH_COUNT = 4
ADAMW_WEIGHT_DECAY = 1e-4
MIN_LOSS_WINDOW_STEPS = 10  # the loss is averaged over an epoch, or over this many steps if that is more


def compute_step_count(config: TrainingConfig, example_count: int, training_scale: float) -> int:
    sample_count = min(config.epochs * example_count, MAX_SAMPLE_COUNT)
    unscaled_step_count = max(MIN_TRAINING_STEP_COUNT, sample_count / config.batch_size)
    return max(1, round(unscaled_step_count * training_scale))


def compute_learning_rate_factor(step: int, step_count: int) -> float:
    """Return the schedule's value: linear warm-up, a plateau at 1, and linear decay to 0 over the second half."""
    warmup_step_count = min(100, 20 + step_count / 20)
    warmup_factor = (step + 1) / warmup_step_count
    decay_factor = 2 * (1 - step / step_count)
    return min(warmup_factor, 1, decay_factor)


def train_network(
    network: Network,
    examples: Sequence[LabeledImage],
    step_count: int,
    rng: random.Random,
    report_progress: ProgressCallback,
) -> None:
    """Train `network` in place, and leave it in evaluation mode."""
    config = network.training_config
    batch_size = min(config.batch_size, len(examples))
    samples = islice(_iterate_shuffled_epochs(examples, rng), step_count * batch_size)
    decoded_samples = _decode_samples(samples, network.config.size, PREFETCH_BATCH_COUNT * batch_size)
    parameters = {name: parameter for name, parameter in network.model.named_parameters() if parameter.requires_grad}
    optimizer = _create_optimizer(parameters, config)
    schedule = partial(compute_learning_rate_factor, step_count=step_count)
    scheduler = torch.optim.lr_scheduler.LambdaLR(optimizer, schedule)
    batcher = AdaptiveBatcher(batch_size)

    window_step_count = max(MIN_LOSS_WINDOW_STEPS, len(examples) // batch_size)
    window_losses: list[Tensor] = []
    lowest_loss = math.inf
    best_parameters: dict[str, Tensor] = {}
    network.train()
    for step in track_progress(range(step_count), Stage.TRAINING, report_progress):
        batch = create_augmented_batch(network, list(islice(decoded_samples, batch_size)), rng)
        window_losses.append(batcher.retry_on_out_of_memory(partial(_compute_gradients, network, batch, batcher)))
        nn.utils.clip_grad_norm_(parameters.values(), config.max_gradient_norm, foreach=True)
        optimizer.step()
        scheduler.step()

        is_window_complete = len(window_losses) == window_step_count
        if not is_window_complete and step < step_count - 1:
            continue
        mean_loss = torch.stack(window_losses).mean().item()
        window_losses.clear()
        if not math.isfinite(mean_loss):
            raise TrainingError(f"The loss was not finite by step {step}. Train again with another seed.")
        # The mean of a shorter last window is not comparable, so it counts only if there is no other.
        if config.restores_lowest_loss and mean_loss < lowest_loss and (is_window_complete or not best_parameters):
            lowest_loss = mean_loss
            best_parameters = {name: parameter.detach().clone() for name, parameter in parameters.items()}

    if best_parameters:
        network.model.load_state_dict(best_parameters, strict=False)
    network.eval()
    network.zero_grad()


def _iterate_shuffled_epochs(examples: Sequence[LabeledImage], rng: random.Random) -> Iterator[LabeledImage]:
    while True:
        yield from rng.sample(examples, len(examples))


def _decode_samples(samples: Iterator[LabeledImage], size: Size, buffer_size: int) -> Iterator[DecodedExample]:
    cached_image_count = DECODED_IMAGE_CACHE_BYTES // (3 * math.prod(size))
    read_cached_pixels = lru_cache(cached_image_count)(read_resized_pixels)

    def decode_example(example: LabeledImage) -> DecodedExample:
        return DecodedExample(example, read_cached_pixels(example.image, size))

    return map_with_prefetch(decode_example, samples, buffer_size)


def _create_optimizer(parameters: dict[str, nn.Parameter], config: TrainingConfig) -> torch.optim.Optimizer:
    backbone_parameters = [parameter for name, parameter in parameters.items() if _is_backbone_parameter(name)]
    other_parameters = [parameter for name, parameter in parameters.items() if not _is_backbone_parameter(name)]
    groups = [
        {"params": backbone_parameters, "lr": config.backbone_learning_rate},
        {"params": other_parameters, "lr": config.learning_rate},
    ]
    return torch.optim.AdamW(groups, weight_decay=ADAMW_WEIGHT_DECAY, fused=True)


def _is_backbone_parameter(name: str) -> bool:
    """The feature pyramid and SSD's extra layers are inside torchvision's `backbone`, but train like the heads."""
    return "backbone" in name and ".fpn." not in name and ".extra." not in name


def _compute_gradients(network: Network, batch: TrainingBatch, batcher: AdaptiveBatcher) -> Tensor:
    """Accumulate the gradients of `batch` over micro-batches of `batcher.batch_size`, and return the loss."""
    network.zero_grad()
    total_loss = batch.inputs.new_zeros(())
    for start in range(0, len(batch.targets), batcher.batch_size):
        inputs = batch.inputs[start : start + batcher.batch_size]
        targets = batch.targets[start : start + batcher.batch_size]
        loss = network.compute_loss(inputs, targets) * len(targets) / len(batch.targets)
        loss.backward()
        total_loss += loss.detach()
    return total_loss
