"""CALD: selects images whose boxes are only partly consistent under augmentation, and then balances the classes.

Yu, Zhu, Yang and Chen, "Consistency-based Active Learning for Object Detection", section 3.3. Equation numbers are
the paper's. The manual lists the choices for details that the paper does not specify.

Stage one (`consistency.py`) needs torch and stage two (`class_balance.py`) needs SciPy, so both are imported on use.
"""

from collections.abc import Iterator, Sequence

import numpy as np

from boxloop_model.data import transforms
from boxloop_model.data.boxes import Boxes
from boxloop_model.data.dataset import Label, LabeledImage
from boxloop_model.data.images import LazyImage
from boxloop_model.interfaces import DetectionModel
from boxloop_model.strategies.cald.cutouts import create_object_cutout
from boxloop_model.strategies.interface import AcquisitionFeatures, Reason, Strategy

DOWNSIZE_FACTOR = 0.8
ROTATION_DEGREES = 5


class Cald(Strategy):
    """The features of an unlabeled image are "metric", shape (1,), and "peaks", shape (classes,): see StageOneResult.

    A labeled image has "counts", its number of boxes per class.
    """

    reason = "Its boxes are only partly consistent under augmentation"

    def assess(self, model: DetectionModel, image: LazyImage) -> AcquisitionFeatures:
        return self.assess_batch(model, [image])[0]

    def assess_batch(self, model: DetectionModel, images: Sequence[LazyImage]) -> list[AcquisitionFeatures]:
        from boxloop_model.strategies.cald.consistency import compute_stage_one, select_references

        originals = model.predict_batch(images)
        references = select_references(originals).to_box_list()
        augmentations_by_image = list(map(self.create_augmentations, images, references, strict=True))
        augmented_images = [
            augmentation.apply(image)
            for image, augmentations in zip(images, augmentations_by_image, strict=True)
            for augmentation in augmentations
        ]
        augmented = model.predict_batch(augmented_images)
        result = compute_stage_one(originals, augmented, augmentations_by_image, self.settings.cald_beta)
        metrics = result.metrics.double().cpu().numpy()
        peak_scores = result.peak_scores.cpu().numpy()
        return [{"metric": metric[None], "peaks": peaks} for metric, peaks in zip(metrics, peak_scores, strict=True)]

    def recall(self, model: DetectionModel, example: LabeledImage) -> AcquisitionFeatures:
        return {"counts": example.boxes.class_scores.sum(axis=0)}

    def order(
        self, unlabeled: Sequence[AcquisitionFeatures], labeled: Sequence[AcquisitionFeatures], batch_size: int
    ) -> Iterator[int]:
        from boxloop_model.strategies.cald.class_balance import compute_class_divergences, select_batches

        indices_by_metric = np.argsort([features["metric"].item() for features in unlabeled], kind="stable").tolist()
        if not self.settings.cald_stage_two:
            return iter(indices_by_metric)
        peak_scores = np.array([features["peaks"] for features in unlabeled], np.float64)
        divergences = compute_class_divergences(peak_scores, [features["counts"] for features in labeled])
        candidate_count = round(batch_size * (1 + self.settings.cald_expansion))
        return select_batches(indices_by_metric, divergences, candidate_count, batch_size)

    def explain(
        self, features: AcquisitionFeatures, labeled: Sequence[AcquisitionFeatures], labels: Sequence[Label]
    ) -> Reason:
        return Reason(self.reason, "usefulness", 1 - features["metric"].item())

    def create_augmentations(self, image: LazyImage, detections: Boxes) -> list[transforms.ImageTransform]:
        """Return the transforms that the settings name. The default is the paper's combination FCDR."""
        transforms_by_name = {
            "flip": transforms.create_flip(image.size),
            "cutout": create_object_cutout(image, detections),
            "downsize": transforms.create_downscale(image.size, DOWNSIZE_FACTOR),
            "rotation": transforms.create_rotation(image.size, ROTATION_DEGREES),
        }
        return [transforms_by_name[name] for name in self.settings.cald_augmentations]
