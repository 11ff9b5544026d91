"""AP against CPU seconds: the quick detector, and a plain fine-tuning of the same DETR on the same 30 images.

Both timers start with the weights loaded and no image read, and stop while a model is evaluated.
"""

import argparse
import random
import tempfile
from itertools import batched
from pathlib import Path
from typing import NamedTuple

import torch
from matplotlib.figure import Figure
from torchvision.ops import box_convert
from torchvision.transforms.functional import normalize, to_tensor
from transformers import AutoModelForObjectDetection

from boxloop_model.data import transforms
from boxloop_model.data.boxes import Boxes
from boxloop_model.detectors import create_trainer
from boxloop_model.detectors.settings import DetectorSettings
from boxloop_model.features.tiling import TilingConfig
from boxloop_model.runtime.normalization import IMAGENET_MEAN, IMAGENET_STD
from boxloop_model.runtime.weights import find_weights
from boxloop_model.utils.cache import Cache
from common import DATA_SETS, FEATURE_CACHE, CpuTimer, evaluate_model, load_split

TRAINING_SCALES = (0.05, 0.1, 0.25, 0.5, 1.0)
EVALUATION_COUNT = 8
BATCH_SIZE = 2
TARGET_SPEEDUP = 20


class CurvePoint(NamedTuple):
    cpu_seconds: float
    ap: float


class FineTunedDetr:
    """DETR's published optimizer settings, with flips, at the quick detector's input size."""

    def __init__(self, class_count):
        directory = find_weights(DetectorSettings().proposer, ("detr",)).directory
        self.network = AutoModelForObjectDetection.from_pretrained(
            directory, num_labels=class_count, ignore_mismatched_sizes=True
        )
        parameters = {name: value for name, value in self.network.named_parameters() if value.requires_grad}
        groups = [
            {"params": [value for name, value in parameters.items() if "backbone" in name], "lr": 1e-5},
            {"params": [value for name, value in parameters.items() if "backbone" not in name], "lr": 1e-4},
        ]
        self.optimizer = torch.optim.AdamW(groups, weight_decay=1e-4)

    def train_step(self, examples):
        self.network.train()
        for example in examples:  # one at a time, because padding to a common size would waste CPU time
            image = example.image
            boxes = example.boxes
            if random.random() < 0.5:
                flip = transforms.create_flip(image.size)
                image = flip.apply(image)
                boxes = flip.map_boxes(boxes)
            xyxy_normalized = torch.from_numpy(boxes.resize(image.size, (1, 1)).xyxy_px)
            target = {
                "class_labels": torch.from_numpy(boxes.classes),
                "boxes": box_convert(xyxy_normalized, "xyxy", "cxcywh"),
            }
            loss = self.network(pixel_values=create_input(image), labels=[target]).loss
            (loss / len(examples)).backward()
        torch.nn.utils.clip_grad_norm_(self.network.parameters(), 0.1)
        self.optimizer.step()
        self.optimizer.zero_grad()

    @torch.no_grad()
    def predict(self, image):
        output = self.network.eval()(pixel_values=create_input(image))
        xyxy_normalized = box_convert(output.pred_boxes[0], "cxcywh", "xyxy").numpy()
        class_scores = output.logits[0].softmax(-1)[:, :-1].numpy()
        return Boxes(xyxy_normalized, class_scores).resize((1, 1), image.size)


def create_input(image):
    """Return normalized pixels, shape (1, 3, height, width)."""
    resized = image.get_pixels().resize(TilingConfig().compute_input_size(image.size))
    return normalize(to_tensor(resized), IMAGENET_MEAN, IMAGENET_STD)[None]


def iterate_batches(examples):
    while True:
        yield from batched(random.sample(examples, len(examples)), BATCH_SIZE, strict=False)


def measure_fine_tuning(train_set, test_set, cpu_seconds):
    model = FineTunedDetr(len(train_set.labels))
    batches = iterate_batches(train_set.examples)
    timer = CpuTimer()
    for evaluation_number in range(1, EVALUATION_COUNT + 1):
        while timer.seconds < cpu_seconds * evaluation_number / EVALUATION_COUNT:
            with timer.measure():
                model.train_step(next(batches))
        yield CurvePoint(timer.seconds, evaluate_model(model, test_set.examples).ap)


def measure_quick_detector(train_set, test_set):
    for training_scale in TRAINING_SCALES:
        settings = DetectorSettings(effort=training_scale, device="cpu")
        with tempfile.TemporaryDirectory() as name:
            directory = Path(name)
            trainer = create_trainer(settings, Cache(directory / "empty cache"))
            trainer.warm_up()
            with CpuTimer().measure() as timer:
                model = trainer.train(train_set.labels, train_set.examples)
            model.save(directory)
            model_with_cache = create_trainer(settings, FEATURE_CACHE).load(directory)
            yield CurvePoint(timer.seconds, evaluate_model(model_with_cache, test_set.examples).ap)


def collect_curve(name, points):
    curve = []
    for point in points:
        print(f"{name}: {point.ap:.1f} AP after {point.cpu_seconds:.0f} s", flush=True)
        curve.append(point)
    return curve


def plot_curves(curves, title, path):
    figure = Figure(figsize=(6.4, 3.6), layout="constrained")
    axes = figure.subplots()
    for name, curve in curves.items():
        axes.plot([point.cpu_seconds for point in curve], [point.ap for point in curve], marker="o", label=name)
    axes.set(xscale="log", xlabel="CPU seconds, encoding included", ylabel="AP", ylim=(0, None), title=title)
    axes.grid(alpha=0.3, which="both")
    axes.legend()
    figure.savefig(path, dpi=110)


def main():
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--data-set", choices=DATA_SETS, default="aquarium")
    parser.add_argument("--minutes", type=float, default=20)
    parser.add_argument("--plot", type=Path, default=Path("docs/images/against-fine-tuning.png"))
    options = parser.parse_args()
    random.seed(0)
    torch.manual_seed(0)
    train_set = load_split(options.data_set, "pool-30")
    test_set = load_split(options.data_set, "test-70")
    baseline_curve = collect_curve("DETR", measure_fine_tuning(train_set, test_set, options.minutes * 60))
    quick_curve = collect_curve("quick", measure_quick_detector(train_set, test_set))
    curves = {"DETR, fine-tuned": baseline_curve, "quick detector": quick_curve}
    plot_curves(curves, f"{options.data_set}, 30 labeled images", options.plot)
    best = max(baseline_curve, key=lambda point: point.ap)
    quick_seconds = next((point.cpu_seconds for point in quick_curve if point.ap >= best.ap), float("inf"))
    speedup = best.cpu_seconds / quick_seconds
    print(f"The baseline's best, {best.ap:.1f} AP, is reached {speedup:.1f}× sooner (target: {TARGET_SPEEDUP}×).")


if __name__ == "__main__":
    main()
