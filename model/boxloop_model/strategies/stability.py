"""LS+C: ranks first the image whose boxes move most under noise and whose weakest box has the lowest confidence.

Kao et al., "Localization-Aware Active Learning for Object Detection", with the parameters of Yu et al.'s comparison
with CALD.
"""

import numpy as np

from boxloop_model.data import transforms
from boxloop_model.data.boxes import compute_iou_matrix
from boxloop_model.data.images import LazyImage
from boxloop_model.interfaces import DetectionModel
from boxloop_model.strategies.interface import ScoringStrategy, predict_detections

NOISE_STANDARD_DEVIATIONS = (8, 16, 24, 32, 40, 48)  # for pixel values from 0 to 255
MAX_STABILITY_REFERENCE_BOXES = 30


class Stability(ScoringStrategy):
    reason = "Its boxes move under noise"
    measure = "instability"
    offset = 1.0

    def score(self, model: DetectionModel, image: LazyImage) -> float:
        references = predict_detections(model, image)[:MAX_STABILITY_REFERENCE_BOXES]
        if not len(references):
            return -1.0
        ious_by_noise_level = []
        for standard_deviation in NOISE_STANDARD_DEVIATIONS:
            noisy_detections = predict_detections(model, transforms.add_noise(image, standard_deviation))
            ious_by_noise_level.append(compute_iou_matrix(references, noisy_detections).max(axis=1, initial=0.0))
        box_stabilities = np.mean(ious_by_noise_level, axis=0)
        image_stability = np.average(box_stabilities, weights=references.confidences)
        class_uncertainty = 1 - references.confidences.min()
        return float(class_uncertainty - image_stability)
