"""Find similar: how much sooner a class comes up from one example, and how one box finds others in its image."""

import argparse
import io
import time

import numpy as np

from boxloop.demo.samples import sample_picture
from boxloop_model.boxes import pairwise_iou
from boxloop_model.detectors import DetectorSettings, create_detector
from boxloop_model.images import Picture
from boxloop_model.similarity import Seeker, similar_boxes
from common import DATA_SETS, FEATURES, split

RARE_SHARE = 0.2  # in a larger share of the pool, no order can be five times sooner
TRIES = 15
DEMO_SEEDS = range(38)


def across_images(data_set, detector):
    """Places needed for half of the class's other images. The example is the largest box of a random image."""
    pool, chance = split(data_set, "pool"), np.random.default_rng(0)
    frames = [detector.frame(example.picture) for example in pool.examples]
    for number, label in enumerate(pool.labels):
        has = np.array([number in example.boxes.classes for example in pool.examples])
        if not 0 < has.mean() <= RARE_SHARE:
            continue
        ratios = []
        for index in chance.choice(np.flatnonzero(has), TRIES, replace=False):
            example = pool.examples[index]
            box = example.boxes.xyxy_px[(example.boxes.areas_px * (example.boxes.classes == number)).argmax()]
            background = [frames[each] for each in chance.choice(len(frames), 24)]
            seeker = Seeker([(frames[index], box / np.tile(example.picture.size, 2))], background)
            order = [each for each in np.argsort([-seeker.score(frame) for frame in frames]) if each != index]
            half = (has.sum() - 1) // 2
            ratios.append(half * len(frames) / has.sum() / (np.flatnonzero(has[order])[half - 1] + 1))
        print(
            f"| {data_set} | {label.name} | {has.mean():.0%} | {np.median(ratios):.1f}× | {1 / has.mean():.1f}× |",
            flush=True,
        )


def measure_within_images(name, queries, detector):
    """Print recall and precision at IoU 0.5. Each of `queries` is an image, its boxes and the example's index."""
    correct_count, suggested_count, expected_count, seconds = 0, 0, 0, []
    for image, boxes, index in queries:
        expected = boxes[(boxes.classes == boxes.classes[index]) & (np.arange(len(boxes)) != index)]
        start_time = time.perf_counter()
        suggested = similar_boxes(detector.frame(image), image.size, boxes[[index]])
        seconds.append(time.perf_counter() - start_time)
        correct_count += int((pairwise_iou(expected, suggested).max(axis=1, initial=0) >= 0.5).sum())
        suggested_count += len(suggested)
        expected_count += len(expected)
    recall, precision = correct_count / expected_count, correct_count / suggested_count
    print(f"{name}: recall {recall:.0%}, precision {precision:.0%}, median {np.median(seconds):.2f} s", flush=True)


def generate_demo_queries():
    for seed in DEMO_SEEDS:
        image, boxes = sample_picture(seed)
        image.save(content := io.BytesIO(), "PNG")
        picture = Picture.from_bytes(content.getvalue())
        yield from ((picture, boxes, index) for index in range(len(boxes)))


def main():
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("data_sets", nargs="*", default=DATA_SETS)
    detector = create_detector(DetectorSettings(), FEATURES).quick
    print("| Data set | Class | Share of the pool | Sooner than random | At best |")
    for data_set in parser.parse_args().data_sets:
        across_images(data_set, detector)
        examples = [example for example in split(data_set, "pool-100").examples if len(example.boxes)]
        measure_within_images(data_set, [(example.picture, example.boxes, 0) for example in examples], detector)
    measure_within_images("demo", generate_demo_queries(), detector)


if __name__ == "__main__":
    main()
