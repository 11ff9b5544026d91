"""LT/C: ranks first the image with a confident box far from its own proposal, or an unconfident box close to it.

Kao et al., "Localization-Aware Active Learning for Object Detection", as in Yu et al.'s comparison with CALD.
"""

from typing import cast

import numpy as np

from boxloop_model.data.boxes import compute_iou_matrix
from boxloop_model.data.images import LazyImage
from boxloop_model.errors import BoxloopError
from boxloop_model.interfaces import DetectionModel, TwoStageModel
from boxloop_model.strategies.interface import ScoringStrategy, predict_detections


class Tightness(ScoringStrategy):
    reason = "A box's confidence and its fit disagree"
    measure = "disagreement"
    offset = 1.0

    def score(self, model: DetectionModel, image: LazyImage) -> float:
        if not model.has_proposals:
            raise BoxloopError(f"lt/c needs proposals, and {model.name} produces none. Choose another strategy.")
        boxes = predict_detections(model, image)
        if not len(boxes):
            return -1.0
        proposals = cast(TwoStageModel, model).find_own_proposals(image, boxes)
        tightness = compute_iou_matrix(boxes, proposals).diagonal()
        agreements = np.abs(tightness + boxes.confidences - 1)
        return -float(agreements.min())
