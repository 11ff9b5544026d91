"""Turns a detector's objectness into the probability that a box shows an object, by logistic regression.

It is Platt scaling with two more inputs, which describe a box among the others in its image.
"""

from collections.abc import Sequence
from dataclasses import astuple, dataclass

import numpy as np
import torch
from pydantic import FiniteFloat
from torch import Tensor
from torch.nn import functional

from boxloop_model.data.box_batch import BoxBatch, compute_areas, compute_intersections, create_constant
from boxloop_model.data.boxes import Boxes
from boxloop_model.evaluation.corrections import compute_saved_actions

PIVOT_OBJECTNESS = 0.25  # before any evidence, about half of the boxes with this raw objectness are correct
OBJECTNESS_EPSILON = 1e-4  # keeps the logarithms finite
ENCLOSURE_SCALE = 3  # gives that input about the spread of the others
MIN_SLOPE = 0.5  # a higher raw score stays better, even if few samples contradict it
PRIOR_STRENGTHS = np.array([12.0, 5.0, 12.0, 12.0])  # per weight; a few empty images must be able to move the bias
RECENCY_DECAY = 0.93  # per image, because the older predictions are from a weaker model
CLASS_EXPONENT = 2  # sharpens the class probabilities, which averaging the sources has flattened
MIN_FITTED_CONFIDENCE = 0.03
MAX_FITTED_BOXES = 100  # per image
NEWTON_ITERATION_COUNT = 20


@dataclass(frozen=True)
class Calibration:
    """The weights of the inputs, in the order of `_compute_inputs`. The defaults are the prior for trained heads."""

    slope: FiniteFloat = 1.2
    """Of the objectness logit, relative to that of `PIVOT_OBJECTNESS`."""
    bias: FiniteFloat = 0.2
    enclosure_weight: FiniteFloat = -2.4
    """Of how far the box encloses a stronger one of its class. Such a box usually surrounds a group of objects."""
    relative_weight: FiniteFloat = 0.6
    """Of the log objectness relative to the image's highest. In an unfamiliar scene, the true boxes score low too."""

    def apply(self, boxes: BoxBatch) -> BoxBatch:
        """Rescale each box's class scores so that they sum to its probability. Padding stays padding."""
        weights = create_constant(astuple(self), boxes.xyxy_px.device)
        probabilities = (_compute_inputs(boxes) * weights).sum(-1).sigmoid()
        sharpened = BoxBatch(boxes.xyxy_px, boxes.class_scores**CLASS_EXPONENT)
        return sharpened.scale_scores((probabilities / sharpened.objectness.clamp(min=1e-12))[..., None])


def fit_calibration(predictions: Sequence[Boxes], ground_truths: Sequence[Boxes], prior: Calibration) -> Calibration:
    """Fit to `predictions` on images that were not trained on, oldest first. Few boxes leave it near `prior`."""
    detections = [
        boxes[boxes.confidences >= MIN_FITTED_CONFIDENCE].sort_by_confidence()[:MAX_FITTED_BOXES]
        for boxes in predictions
    ]
    if not any(map(len, detections)):
        return prior
    pairs = zip(detections, ground_truths, strict=True)
    is_matched = np.concatenate([compute_saved_actions(*pair) >= 0 for pair in pairs])
    image_weights = RECENCY_DECAY ** np.arange(len(detections))[::-1]
    weights = np.repeat(image_weights, [len(boxes) for boxes in detections])
    batch = BoxBatch.from_boxes(detections)
    inputs = _compute_inputs(batch)[batch.objectness > 0].numpy()

    prior_parameters = np.array(astuple(prior))
    parameters = prior_parameters.copy()
    for _ in range(NEWTON_ITERATION_COUNT):
        probabilities = 1 / (1 + np.exp(-inputs @ parameters))
        prior_gradient = PRIOR_STRENGTHS * (parameters - prior_parameters)
        gradient = inputs.T @ (weights * (probabilities - is_matched)) + prior_gradient
        curvatures = weights * probabilities * (1 - probabilities)
        hessian = inputs.T @ (inputs * curvatures[:, None]) + np.diag(PRIOR_STRENGTHS)
        step = np.linalg.solve(hessian, gradient)
        parameters -= step / max(1, np.abs(step).max())  # a full step can overshoot
    slope, bias, enclosure_weight, relative_weight = parameters.tolist()
    return Calibration(max(slope, MIN_SLOPE), bias, enclosure_weight, relative_weight)


def _compute_inputs(boxes: BoxBatch) -> Tensor:
    """Return the input for each field of `Calibration`, shape (images, boxes, 4)."""
    objectness = boxes.objectness.clamp(OBJECTNESS_EPSILON, 1 - OBJECTNESS_EPSILON)
    logits = (objectness / (1 - objectness) * ((1 - PIVOT_OBJECTNESS) / PIVOT_OBJECTNESS)).log()
    relative_log_objectness = (objectness / objectness.amax(-1, keepdim=True)).log()
    enclosures = ENCLOSURE_SCALE * _compute_enclosures(boxes)
    return torch.stack([logits, torch.ones_like(logits), enclosures, relative_log_objectness], dim=-1)


def _compute_enclosures(boxes: BoxBatch) -> Tensor:
    """Return for each box the maximum, over the stronger boxes, of their objectness times their fraction inside it.

    Another box counts as far as its class scores are similar, so a person may enclose a helmet.
    """
    objectness = boxes.objectness
    areas = compute_areas(boxes.xyxy_px).clamp(min=1e-9)
    enclosed_fractions = compute_intersections(boxes.xyxy_px, boxes.xyxy_px) / areas[:, None]
    class_directions = functional.normalize(boxes.class_scores, dim=-1)
    class_similarities = class_directions @ class_directions.mT
    is_stronger = objectness[:, None] > objectness[..., None]
    return (enclosed_fractions * class_similarities * is_stronger * objectness[:, None]).amax(-1)
