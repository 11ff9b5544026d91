"""On one GPU: the quick detector's rates, and full training and CALD scoring beside plain loops.

It needs no network access and no data set, because the weights are random and the images are generated.
"""

import argparse
import tempfile
from itertools import batched
from pathlib import Path
from unittest.mock import patch

import numpy as np
import torch

from boxloop_model.detectors import create_trainer
from boxloop_model.detectors.full.architectures import TORCHVISION_NETWORKS
from boxloop_model.detectors.full.training import compute_step_count
from boxloop_model.detectors.settings import QUICK, DetectorSettings
from boxloop_model.evaluation.average_precision import compute_ap
from boxloop_model.interfaces import predict_all
from boxloop_model.runtime.device import DeviceConfig
from boxloop_model.strategies.cald import Cald
from boxloop_model.utils.cache import Cache, NoCache
from boxloop_model.utils.progress import Stage
from common import print_row
from reference_loops import (
    WARM_UP_STEP_COUNT,
    compute_plain_cald_metric,
    predict_plain,
    read_synchronized_time,
    train_plain,
)
from support.images import SHAPE_LABELS
from support.random_weights import write_random_backbone, write_random_detr, write_random_dinov2, write_shape_images

IMAGE_SIZE = (1024, 768)
NEW_LABEL_COUNT = 5


def print_rates(detector_name, job, plain_rate, rate, results):
    print_row(detector_name, job, f"{plain_rate:.1f}", f"{rate:.1f}", f"{rate / plain_rate:.1f}×", results)


def measure_training(settings, train_examples, test_examples):
    """Print the rates in images per second, and return the trained model."""
    times_by_step = {}

    def record_step_time(stage, done, total):
        if done in (WARM_UP_STEP_COUNT, total):
            times_by_step[done] = read_synchronized_time()

    model = create_trainer(settings, NoCache()).train(SHAPE_LABELS, train_examples, (), record_step_time)
    config = model.network.training_config
    step_count = compute_step_count(config, len(train_examples), settings.effort)
    seconds = times_by_step[step_count] - times_by_step[WARM_UP_STEP_COUNT]
    plain = train_plain(model, settings.checkpoint, step_count, train_examples)

    images = [example.image for example in test_examples]
    ground_truths = [example.boxes for example in test_examples]
    ap = compute_ap(ground_truths, predict_all(model, images, Stage.VALIDATING)).ap
    plain_ap = compute_ap(
        ground_truths, [predict_plain(plain.network, image, len(SHAPE_LABELS)) for image in images]
    ).ap
    image_count = (step_count - WARM_UP_STEP_COUNT) * config.batch_size
    results = f"AP {plain_ap:.1f} and {ap:.1f} after {step_count} steps"
    print_rates(model.name, "training", image_count / plain.seconds, image_count / seconds, results)
    return model


def load_float32_copy(model, settings, directory):
    model.save(directory)
    device_config = DeviceConfig(model.network.device_config.device, torch.float32)
    with patch.object(DeviceConfig, "select", return_value=device_config):
        return create_trainer(settings, NoCache()).load(directory)


def measure_cald(model, plain_model, images):
    plain_images = images[: len(images) // 5]
    for image in plain_images[:2]:  # warm-up, as is the next call
        compute_plain_cald_metric(plain_model, image)
    Cald().assess_batch(model, images[: model.batch_size])

    start_time = read_synchronized_time()
    plain_metrics = np.array([compute_plain_cald_metric(plain_model, image) for image in plain_images])
    plain_rate = len(plain_images) / (read_synchronized_time() - start_time)

    start_time = read_synchronized_time()
    metrics = []
    for batch in batched(images, model.batch_size, strict=False):
        metrics += [features["metric"].item() for features in Cald().assess_batch(model, batch)]
    rate = len(images) / (read_synchronized_time() - start_time)

    differences = np.abs(plain_metrics - metrics[: len(plain_images)])
    results = f"the metric differs by {differences.mean():.3f}, at most {differences.max():.3f}"
    print_rates(model.name, "CALD", plain_rate, rate, results)


def measure_quick(options, train_examples, test_examples, directory):
    settings = DetectorSettings(
        encoder=write_random_dinov2(directory / "encoder"),
        proposer=write_random_detr(directory / "proposer"),
        open_vocabulary=False,
        device=options.device,
        effort=options.effort,
    )
    trainer = create_trainer(settings, Cache(directory / "features")).quick_trainer
    model = trainer.update(SHAPE_LABELS, train_examples[:-NEW_LABEL_COUNT])
    model.predict_batch([example.image for example in train_examples[: model.batch_size]])  # warm-up

    images = [example.image for example in test_examples]
    for job in ("new images (target 300)", "cached features (target 2,000)"):
        start_time = read_synchronized_time()
        for batch in batched(images, model.batch_size, strict=False):
            model.predict_batch(batch).to_box_list()
        print_row(QUICK, job, "", f"{len(images) / (read_synchronized_time() - start_time):.1f}", "", "")

    start_time = read_synchronized_time()
    trainer.update(SHAPE_LABELS, train_examples, [model])
    seconds = read_synchronized_time() - start_time
    print_row(QUICK, f"{NEW_LABEL_COUNT} new labels (target 1 s)", "", "", "", f"{seconds:.1f} s")


def main():
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("detectors", nargs="*", default=[QUICK, *TORCHVISION_NETWORKS])
    parser.add_argument("--effort", type=float, default=1.0)
    parser.add_argument("--device", default="cuda")
    parser.add_argument("--images", type=int, default=160, help="for training, and as many again for scoring")
    options = parser.parse_args()
    device_config = DeviceConfig.select(options.device)
    device_name = torch.cuda.get_device_name(device_config.device) if device_config.is_gpu else "CPU"
    print(f"{device_name} with torch {torch.__version__}")
    print_row("Detector", "Job", "Plain, images/s", "boxloop", "Ratio", "Results")
    with tempfile.TemporaryDirectory() as directory_name:
        directory = Path(directory_name)
        examples = write_shape_images(range(2 * options.images), directory, IMAGE_SIZE)
        test_examples = examples[options.images :]
        for name in options.detectors:
            if name == QUICK:
                measure_quick(options, examples[: options.images], test_examples, directory)
                continue
            checkpoint = write_random_backbone(name, directory / "backbone.safetensors")
            settings = DetectorSettings(
                detector=name, checkpoint=checkpoint, device=options.device, effort=options.effort
            )
            model = measure_training(settings, examples[: options.images], test_examples)
            plain_model = load_float32_copy(model, settings, directory / name)
            measure_cald(model, plain_model, [example.image for example in test_examples])


if __name__ == "__main__":
    main()
