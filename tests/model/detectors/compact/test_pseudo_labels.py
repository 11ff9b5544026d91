"""A teacher's predictions as soft targets."""

import numpy as np
import pytest
import torch

from boxloop_model.detectors.compact.pseudo_labels import to_soft_targets
from boxloop_model.detectors.quick.heads.dense import DenseOutput
from boxloop_model.detectors.quick.heads.dense_loss import compute_dense_loss
from support.images import create_boxes


def test_scores_are_rescaled_by_the_threshold_of_their_class():
    candidates = create_boxes([0, 0, 9, 9, 0, 0.56], [20, 0, 29, 9, 0.42, 0.14], [40, 0, 49, 9, 0, 0.3])
    targets = to_soft_targets(candidates, np.array([0.2, 0.8]))
    assert targets.objectness == pytest.approx([0.5, 81 / 82])
    assert targets.class_scores[1, 0] == pytest.approx(3 * targets.class_scores[1, 1])


@pytest.mark.parametrize(("objectness", "raises_quality"), [(0.3, False), (0.7, True)])
def test_the_loss_moves_the_quality_toward_the_objectness(objectness, raises_quality):
    logits = torch.zeros(1, 1, requires_grad=True)
    output = DenseOutput(torch.tensor([[[0.0, 0, 8, 8]]]), logits, torch.zeros(1, 1, 1), torch.tensor([[4.0, 4]]))
    compute_dense_loss(output, [create_boxes([0, 0, 8, 8, objectness])], torch.ones(1)).backward()
    assert (logits.grad.item() < 0) == raises_quality
