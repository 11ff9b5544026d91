import pytest

from boxloop_model.data.boxes import compute_iou_matrix
from support.images import create_boxes


def test_iou_of_known_boxes():
    boxes = create_boxes((0, 0, 10, 10, 1), (5, 0, 15, 10, 1), (10, 10, 20, 20, 1), (2, 2, 7, 7, 1))
    assert compute_iou_matrix(boxes[:1], boxes)[0] == pytest.approx([1, 1 / 3, 0, 0.25])


@pytest.mark.parametrize(
    ("box", "expected"),
    [
        ((-5, 2, 8, 9), [[0, 2, 8, 9]]),
        ((90, 40, 120, 70), [[90, 40, 100, 50]]),
        ((100, 0, 110, 9), []),
        ((5, 5, 5, 9), []),
    ],
)
def test_clip_to_cuts_boxes_and_drops_empty_ones(box, expected):
    assert create_boxes((*box, 1)).clip_to((100, 50)).xyxy_px.tolist() == expected


def test_drop_classes_removes_boxes_and_scores():
    boxes = create_boxes((0, 0, 9, 9, 0.5, 0.25), (5, 5, 9, 9, 0.25, 0.5)).drop_classes({1})
    assert boxes.xyxy_px.tolist() == [[0, 0, 9, 9]]
    assert boxes.class_scores.tolist() == [[0.5, 0]]
