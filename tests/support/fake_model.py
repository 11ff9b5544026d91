"""A fake model with adjustable recall, for tests that need more cycles than real training has time for."""

import json
from collections.abc import Sequence
from dataclasses import asdict, dataclass

import numpy as np

from boxloop_model.data.boxes import Boxes
from boxloop_model.data.dataset import Label, LabeledImage
from boxloop_model.data.images import LazyImage
from support.images import create_random_boxes

LABELS = [Label(name) for name in "abc"]


def create_example(seed):
    """Return an image without pixels, with 1 to 6 random boxes. Its key is `seed`."""
    rng = np.random.default_rng(seed)
    boxes = create_random_boxes(rng, rng.integers(1, 7))
    ground_truth = Boxes.from_classes(boxes.xyxy_px, boxes.classes, len(LABELS))
    return LabeledImage(LazyImage(str(seed), (200, 100), None), ground_truth)


@dataclass(eq=False)
class NoisyModel:
    """Detects each box of `create_example` with the probability `recall`, with jitter. It adds two false positives."""

    recall: float
    seed: int = 0
    name: str = "quick"
    labels: Sequence[Label] = tuple(LABELS)
    batch_size = 1
    can_detect = True

    def prefetch(self, images):
        pass

    def predict(self, image):
        rng = np.random.default_rng([self.seed, int(image.key)])
        ground_truth = create_example(int(image.key)).boxes
        box_count = len(ground_truth)
        jitter_px = rng.normal(0, 0.05, (box_count, 4)) * np.tile(ground_truth.wh_px, 2)
        detections = ground_truth.with_coordinates(ground_truth.xyxy_px + jitter_px)
        detections = detections.scale_scores(rng.uniform(0.5, 1, (box_count, 1)))
        is_detected = rng.random(box_count) < self.recall
        false_positives = create_random_boxes(rng, 2).scale_scores(0.6)
        return Boxes.join([detections[is_detected], false_positives]).sort_by_confidence()

    def get_prequential_predictions(self):
        return [], []

    def save(self, directory):
        metadata = {
            "recall": self.recall,
            "seed": self.seed,
            "name": self.name,
            "labels": list(map(asdict, self.labels)),
        }
        directory.mkdir(parents=True)
        (directory / "model.json").write_text(json.dumps(metadata))
