"""The plain training and CALD loops that the speed benchmarks compare with."""

import time
from dataclasses import replace
from typing import NamedTuple

import torch
from torchvision.transforms.functional import to_tensor

from boxloop_model.data.boxes import Boxes
from boxloop_model.detectors.full.architectures import TORCHVISION_NETWORKS
from boxloop_model.detectors.full.checkpoints import load_checkpoint
from boxloop_model.detectors.full.training import ADAMW_WEIGHT_DECAY, compute_learning_rate_factor
from boxloop_model.strategies.cald import Cald
from boxloop_model.strategies.cald.consistency import MAX_CONSISTENCY_REFERENCE_BOXES
from boxloop_model.strategies.interface import predict_detections
from support.reference_cald import compute_reference_metric

WARM_UP_STEP_COUNT = 5
LOADER_PROCESS_COUNT = 4


class PlainTrainingResult(NamedTuple):
    network: torch.nn.Module
    seconds: float
    """Wall time, without the warm-up steps."""


def read_synchronized_time():
    """Return the wall time in seconds, once the GPU has finished its queued work."""
    if torch.cuda.is_available():
        torch.cuda.synchronize()
    return time.perf_counter()


def compute_plain_cald_metric(model, image):
    """Score one image with five separate passes, augmentations rendered by Pillow, and a loop over boxes."""
    references = predict_detections(model, image)[:MAX_CONSISTENCY_REFERENCE_BOXES]
    augmentations = Cald().create_augmentations(image, references)
    augmented_images = [replace(each.apply(image), origin=None) for each in augmentations]
    return compute_reference_metric(image, references, [predict_detections(model, each) for each in augmented_images])


def create_sample(example):
    pixels = to_tensor(example.image.read())
    xyxy_px = torch.from_numpy(example.boxes.xyxy_px).clone()
    if torch.rand(()) < 0.5:
        pixels = pixels.flip(2)
        xyxy_px[:, [0, 2]] = pixels.shape[2] - xyxy_px[:, [2, 0]]
    return pixels, {"boxes": xyxy_px, "labels": torch.from_numpy(example.boxes.classes) + 1}


def collate_examples(examples):
    return list(zip(*map(create_sample, examples), strict=True))


def create_optimizer(network, config):
    backbone_parameters = []
    head_parameters = []
    for name, parameter in network.named_parameters():
        if parameter.requires_grad:
            is_backbone = name.startswith(("backbone.body", "backbone.features"))
            (backbone_parameters if is_backbone else head_parameters).append(parameter)
    groups = [{"params": backbone_parameters, "lr": config.backbone_learning_rate}, {"params": head_parameters}]
    return torch.optim.AdamW(groups, config.learning_rate, weight_decay=ADAMW_WEIGHT_DECAY)


def train_plain(model, checkpoint, step_count, examples):
    """Train through torchvision's own forward pass in float32, with the optimizer and the input size of `model`."""
    config = model.network.training_config
    device = model.network.device_config.device
    network = TORCHVISION_NETWORKS[model.name].build_model(len(model.labels) + 1)
    network.load_state_dict(load_checkpoint(model.name, checkpoint).tensors, strict=False)
    network.transform.fixed_size = model.metadata.size
    network.to(device).train()
    optimizer = create_optimizer(network, config)
    schedule = torch.optim.lr_scheduler.LambdaLR(optimizer, lambda step: compute_learning_rate_factor(step, step_count))
    sampler = torch.utils.data.RandomSampler(examples, num_samples=step_count * config.batch_size)
    loader = torch.utils.data.DataLoader(
        examples,
        config.batch_size,
        sampler=sampler,
        num_workers=LOADER_PROCESS_COUNT,
        collate_fn=collate_examples,
        multiprocessing_context="fork",  # a LazyImage of a file cannot be pickled
    )
    for step, (images, targets) in enumerate(loader):
        if step == WARM_UP_STEP_COUNT:
            start_time = read_synchronized_time()
        device_targets = [{key: value.to(device) for key, value in target.items()} for target in targets]
        losses = network([image.to(device) for image in images], device_targets)
        optimizer.zero_grad()
        sum(losses.values()).backward()
        torch.nn.utils.clip_grad_norm_(network.parameters(), config.max_gradient_norm)
        optimizer.step()
        schedule.step()
    return PlainTrainingResult(network.eval(), read_synchronized_time() - start_time)


@torch.no_grad()
def predict_plain(network, image, class_count):
    (output,) = network([to_tensor(image.read()).to(next(network.parameters()).device)])
    arrays = {key: value.cpu().numpy() for key, value in output.items()}
    boxes = Boxes.from_classes(arrays["boxes"], arrays["labels"] - 1, class_count)
    return boxes.scale_scores(arrays["scores"][:, None])
