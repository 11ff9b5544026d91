"""COCO AP with default settings, trained on pool-N, as the mean over seeds."""

import argparse
from pathlib import Path

import numpy as np
from PIL import Image, ImageDraw, ImageOps

from boxloop_model.data.postprocess import filter_detections
from boxloop_model.detectors import create_trainer
from boxloop_model.detectors.settings import DetectorSettings
from boxloop_model.evaluation.corrections import DRAW_ACTIONS, compute_saved_actions
from common import DATA_SETS, FEATURE_CACHE, evaluate_model, load_split, print_row

COLORS = ("#ff3b30", "#00e676", "#ffea00", "#00e5ff", "#ff4dff", "#ff9100", "#ffffff")
PREVIEW_COUNT = 3
PREVIEW_SIZE = (400, 300)
PREVIEW_TRAIN_COUNT = 30


def predict_preannotations(model, image):
    return filter_detections(model.predict(image), model.thresholds)


def compute_saved_percentage(model, examples):
    """Return the actions that the pre-annotations save, as a percentage of drawing every box."""
    saved_count = 0
    for example in examples:
        saved_count += compute_saved_actions(predict_preannotations(model, example.image), example.boxes).sum()
    return 100 * saved_count / (DRAW_ACTIONS * sum(len(example.boxes) for example in examples))


def draw_previews(model, examples):
    """Return the first images side by side, with their pre-annotations."""
    width, height = PREVIEW_SIZE
    canvas = Image.new("RGB", (width * PREVIEW_COUNT, height), "white")
    for index, example in enumerate(examples[:PREVIEW_COUNT]):
        preview = ImageOps.contain(example.image.get_pixels(), PREVIEW_SIZE)
        boxes = predict_preannotations(model, example.image).resize(example.image.size, preview.size)
        for xyxy_px, class_index in zip(boxes.xyxy_px.tolist(), boxes.classes, strict=True):
            ImageDraw.Draw(preview).rectangle(xyxy_px, outline=COLORS[class_index % len(COLORS)], width=2)
        canvas.paste(preview, (index * width + (width - preview.width) // 2, 0))
    return canvas


def measure_accuracy(data_set, train_count, options):
    train_set = load_split(data_set, f"pool-{train_count}")
    test_examples = load_split(data_set, options.scored_on).examples
    scores = []
    saved_percentages = []
    for seed in range(options.seeds):
        model = create_trainer(DetectorSettings(seed=seed), FEATURE_CACHE).train(train_set.labels, train_set.examples)
        scores.append(evaluate_model(model, test_examples))
        saved_percentages.append(compute_saved_percentage(model, test_examples))
        if options.previews and train_count == PREVIEW_TRAIN_COUNT and seed == 0:
            draw_previews(model, test_examples).save(options.previews / f"{data_set}.jpg", quality=80)
    aps = [score.ap for score in scores]
    print_row(
        data_set,
        train_count,
        f"{np.mean(aps):.1f}",
        f"{min(aps):.1f} to {max(aps):.1f}",
        f"{np.mean([score.ap50 for score in scores]):.1f}",
        f"{np.mean([score.ap75 for score in scores]):.1f}",
        f"{np.mean(saved_percentages):.0f} %",
    )


def main():
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("data_sets", nargs="*", default=DATA_SETS)
    parser.add_argument("--labels", type=int, nargs="+", default=[10, 30, 100])
    parser.add_argument("--seeds", type=int, default=3)
    parser.add_argument("--scored-on", choices=["test-70", "validation"], default="test-70")
    parser.add_argument("--previews", type=Path, help="a directory for images with sample predictions")
    options = parser.parse_args()
    print_row("Data set", "Labeled images", "AP", "Lowest to highest", "AP50", "AP75", "Actions saved")
    for train_count in options.labels:
        for data_set in options.data_sets:
            measure_accuracy(data_set, train_count, options)


if __name__ == "__main__":
    main()
