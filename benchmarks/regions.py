"""Mask AP, clicks and preparation time of models that were trained on 30 images with outlines.

python benchmarks/regions.py [DATA_SET ...] [--images 70] [--scored-on test|validation] [--detector-effort 1]

The detector follows the BOXLOOP_ variables. Trained models are kept in the cache directory, by their settings.
"""

import argparse
import random
from dataclasses import replace

import numpy as np
import platformdirs

from boxloop.cli.labeled_files import LabeledFiles
from boxloop.settings import read_settings
from boxloop_model.data.boxes import Boxes
from boxloop_model.data.dataset import Dataset, LabeledImage
from boxloop_model.data.outlined_boxes import rasterize_object
from boxloop_model.data.outlines import compute_mask_iou
from boxloop_model.data.shapes import Shape
from boxloop_model.detectors import create_trainer
from boxloop_model.detectors.segmentation.clicks import ClickSegmenter
from boxloop_model.detectors.segmentation.convention import Convention
from boxloop_model.detectors.segmentation.model import RegionModel
from boxloop_model.detectors.segmentation.outliner import Outliner
from boxloop_model.detectors.segmentation.training import find_inner_point
from boxloop_model.detectors.settings import DetectorSettings
from boxloop_model.evaluation.average_precision import compute_ap
from boxloop_model.features.segmenter import Segmenter
from boxloop_model.utils.cache import NoCache
from boxloop_model.utils.hashing import compute_hash
from boxloop_model.utils.progress import ignore_progress
from common import DATA_DIRECTORY, FEATURE_CACHE, CpuTimer, exclude_examples, load_split, print_row

SHAPES = {"nuclei": Shape.MASK, "animals": Shape.POLYGON, "hit_uav": Shape.ROTATED}
VEHICLES = ("Car", "OtherVehicle")
OBJECTS_PER_IMAGE = 5
FULL_SIDE_PX = 1024
FULL_SIDE_IMAGE_COUNT = 6
MODEL_DIRECTORY = platformdirs.user_cache_path("boxloop") / "benchmark-region-models"


def load_outlines(data_set: str, name: str) -> Dataset:
    """Return the images of a split of `load_split`, with outlines."""
    shape = SHAPES[data_set]
    file_name = ("test" if name.startswith("test") else "pool") + ("-rotated" if shape == Shape.ROTATED else "")
    directory = DATA_DIRECTORY / data_set
    dataset = LabeledFiles(directory / f"{file_name}.json", directory / "images", shape=shape).read((), ignore_progress)
    others = exclude_examples(dataset.examples, load_split(data_set, name).examples)
    return replace(dataset, examples=exclude_examples(dataset.examples, others))


def train_model(data_set: str, detector_effort: float) -> RegionModel:
    settings = DetectorSettings.model_validate(read_settings().model_dump())
    registry = create_trainer(settings, FEATURE_CACHE)
    directory = MODEL_DIRECTORY / compute_hash(data_set, settings.model_dump(), detector_effort)
    if not directory.exists():
        dataset = load_outlines(data_set, "pool-30")
        detector_trainer = create_trainer(settings.model_copy(update={"effort": detector_effort}), FEATURE_CACHE)
        detector = detector_trainer.train(dataset.labels, dataset.examples)
        registry.region_trainer.train(detector, dataset.examples).save(directory)
    return registry.load(directory)


def print_ap(model: RegionModel, examples: list[LabeledImage], candidates: list[Boxes]) -> None:
    ground_truths = [example.boxes for example in examples]
    classes = range(len(model.labels))
    if Shape.ROTATED in model.outliner.shapes:
        other_classes = [index for index in classes if model.labels[index].name not in VEHICLES]
        ground_truths = [boxes.drop_classes(other_classes) for boxes in ground_truths]
    scores = {"boxes": compute_ap(ground_truths, candidates)}
    for name, convention in (("frozen outlines", Convention()), ("outlines", model.outliner.convention)):
        outliner = replace(model.outliner, convention=convention)
        pairs = zip(examples, candidates, strict=True)
        scores[name] = compute_ap(ground_truths, [outliner.add_outlines(e.image, boxes) for e, boxes in pairs], classes)
    for name, each in scores.items():
        print_row(f"AP, AP50 of {name}", f"{each.ap:.1f}", f"{each.ap50:.1f}")


def sample_objects(example: LabeledImage) -> list[int]:
    return random.Random(0).sample(range(len(example.boxes)), min(len(example.boxes), OBJECTS_PER_IMAGE))


def compute_iou(example: LabeledImage, index: int, predicted: Boxes) -> float:
    size = example.image.size
    if not len(predicted):
        return 0.0
    return compute_mask_iou(rasterize_object(example.boxes, index, size), rasterize_object(predicted, 0, size))


def print_clicks(model: RegionModel, examples: list[LabeledImage], candidates: list[Boxes]) -> None:
    """Click once on the innermost point of each sampled object, with no label selected."""
    frozen = replace(model.outliner, convention=Convention())
    for name, outliner in (("before any label", frozen), ("after 30 labels", model.outliner)):
        ious = []
        timer = CpuTimer()
        for example, boxes in zip(examples, candidates, strict=True):
            outliner.segmenter.prepare(example.image)
            segmenter = ClickSegmenter(
                outliner, example.image, boxes[:0] if outliner is frozen else boxes, model.thresholds
            )
            for index in sample_objects(example):
                point_px = find_inner_point(rasterize_object(example.boxes, index, example.image.size))
                with timer.measure():
                    ious.append(compute_iou(example, index, segmenter.segment(point_px[None], np.ones(1, bool), None)))
        print_row(
            f"IoU, CPU s of {len(ious)} clicks {name}", f"{np.mean(ious):.3f}", f"{timer.seconds / len(ious):.3f}"
        )


def print_preparation(model: RegionModel, examples: list[LabeledImage]) -> None:
    """Time the encoding without a cache, and prompt with the true boxes."""
    source = model.outliner.segmenter.weights.source
    shapes = model.outliner.shapes
    outliners = {
        f"frozen at {FULL_SIDE_PX} px": Outliner(Segmenter(source, "cpu", NoCache(), FULL_SIDE_PX), shapes),
        "frozen": Outliner(Segmenter(source, "cpu", NoCache()), shapes),
        "learned": Outliner(Segmenter(source, "cpu", NoCache()), shapes, model.outliner.convention),
    }
    for name, outliner in outliners.items():
        ious = []
        timer = CpuTimer()
        for image_index, example in enumerate(examples):
            with timer.measure(is_warm_up=not image_index):
                outliner.segmenter.prepare(example.image)
            predicted = outliner.add_outlines(example.image, example.boxes)
            ious += [compute_iou(example, index, predicted[[index]]) for index in sample_objects(example)]
        seconds = timer.seconds / (len(examples) - 1)
        print_row(f"IoU of {len(ious)} true boxes, CPU s to encode, {name}", f"{np.mean(ious):.3f}", f"{seconds:.2f}")


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("data_sets", nargs="*", default=list(SHAPES))
    parser.add_argument("--images", type=int, default=70)
    parser.add_argument("--scored-on", choices=["test", "validation"], default="test")
    parser.add_argument("--detector-effort", type=float, default=1.0)
    arguments = parser.parse_args()
    for data_set in arguments.data_sets:
        with CpuTimer().measure() as timer:
            model = train_model(data_set, arguments.detector_effort)
        convention = model.outliner.convention
        print_row(f"**{data_set}**, ready in {timer.seconds:.0f} CPU s", "", "")
        print_row("Held-out IoU, frozen and learned", convention.frozen_iou, convention.learned_iou)
        split = "test-70" if arguments.scored_on == "test" else "validation"
        examples = random.Random(0).sample(load_outlines(data_set, split).examples, arguments.images)
        candidates = [model.detector.predict(example.image) for example in examples]
        print_ap(model, examples, candidates)
        print_clicks(model, examples, candidates)
        if SHAPES[data_set] != Shape.ROTATED:
            print_preparation(model, examples[:FULL_SIDE_IMAGE_COUNT])


if __name__ == "__main__":
    main()
