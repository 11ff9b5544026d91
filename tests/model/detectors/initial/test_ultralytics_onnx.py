import numpy as np
import pytest

from boxloop_model.detectors.initial.ultralytics_onnx import UltralyticsDetector
from boxloop_model.errors import WeightsError
from support.images import to_lazy_image
from support.ultralytics_graphs import COLOR_NAMES, INPUT_HEIGHT, SCORE, draw_rectangles, write_color_detector


@pytest.mark.parametrize("layout", ["raw", "segment", "end2end", "nms", "rt-detr"])
def test_each_layout_gives_the_drawn_boxes_at_any_aspect_ratio(tmp_path, layout):
    detector = UltralyticsDetector(write_color_detector(tmp_path / "best.onnx", layout))
    assert tuple(label.name for label in detector.labels) == COLOR_NAMES
    for seed, size in enumerate(np.random.default_rng(0).integers(80, 700, (8, 2)).tolist()):
        image, expected = draw_rectangles(seed, tuple(size))
        boxes = detector.predict(to_lazy_image(image))
        boxes = boxes[np.argsort(boxes.classes)]
        assert boxes.class_scores == pytest.approx(SCORE * expected.class_scores)
        assert boxes.xyxy_px == pytest.approx(expected.xyxy_px, abs=max(1, max(size) / INPUT_HEIGHT))


@pytest.mark.parametrize(
    ("metadata", "expected_message"),
    [
        ({"names": None}, "names: Field required"),
        ({"names": "__import__('os')"}, "names"),
        ({"names": "[" * 10_000}, "names: is not a Python literal"),
        ({"names": {0: "red", 5: "blue"}}, "class indices"),
        ({"names": {0: "red", 1: "blue"}}, "expected 6 rows"),
        ({"task": "classify"}, "task"),
        ({"imgsz": [100_000, 100_000]}, "imgsz"),
        ({"imgsz": [64, 64]}, "input or output"),
    ],
)
def test_another_graph_is_refused_with_the_cause(tmp_path, metadata, expected_message):
    path = write_color_detector(tmp_path / "best.onnx", **metadata)
    with pytest.raises(WeightsError, match=expected_message):
        UltralyticsDetector(path).predict(to_lazy_image(draw_rectangles(0)[0]))
