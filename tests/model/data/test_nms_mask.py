import numpy as np
import pytest
from torchvision.ops import nms

from boxloop_model.data.box_batch import BoxBatch, compute_ious, compute_nms_mask
from support.images import create_random_boxes


@pytest.mark.parametrize("seed", range(5))
def test_nms_mask_equals_the_result_of_torchvision(seed):
    boxes = BoxBatch.from_boxes([create_random_boxes(np.random.default_rng(seed), 300)])
    (is_kept,) = compute_nms_mask(compute_ious(boxes.xyxy_px, boxes.xyxy_px) > 0.4)
    assert is_kept.nonzero()[:, 0].tolist() == nms(boxes.xyxy_px[0], boxes.confidences[0], 0.4).tolist()
