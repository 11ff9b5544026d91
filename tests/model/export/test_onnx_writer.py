"""Exported full detectors give boxloop's boxes in ONNX Runtime. An integration test exports a quick model."""

import numpy as np
import onnxruntime
import pytest
import torch

from boxloop_model.data.boxes import Boxes, compute_iou_matrix
from boxloop_model.data.dataset import Label
from boxloop_model.data.images import LazyImage
from boxloop_model.data.postprocess import filter_detections
from boxloop_model.detectors import create_trainer
from boxloop_model.detectors.settings import DetectorSettings
from boxloop_model.export.onnx_writer import write_onnx
from boxloop_model.utils.cache import NoCache
from support.images import to_lazy_image
from support.random_weights import write_random_backbone


@pytest.mark.parametrize("detector_name", ["faster-rcnn", "ssd", "facebook/detr-resnet-50"])
def test_onnx_runtime_gives_the_same_detections(detector_name, tmp_path, portrait_path, monkeypatch, capfd):
    # Force float32: untrained heads give near ties, whose order bfloat16 would change.
    monkeypatch.setattr(torch.cpu, "get_capabilities", dict)
    is_detr = "detr" in detector_name
    checkpoint = write_random_backbone(detector_name, tmp_path / "checkpoint")
    settings = DetectorSettings(detector=detector_name, checkpoint=checkpoint, image_size=224, device="cpu")
    model = create_trainer(settings, NoCache()).train([Label("person"), Label("tie")], [])
    model.class_mask[:] = 1
    model.thresholds[:] = 0.6 if is_detr else 0.2
    onnx_path = tmp_path / "model.onnx"
    write_onnx(model, (640, 480), onnx_path)
    session = onnxruntime.InferenceSession(onnx_path)
    photo = LazyImage.from_file(portrait_path)

    # Only DETR is pretrained on these labels, so only its best box is stable under rounding differences in resizing.
    if is_detr:
        xyxy_px, _, _ = session.run(None, {"image": np.asarray(photo.get_pixels())})
        assert xyxy_px[0] == pytest.approx(model.predict(photo).xyxy_px[0], abs=2)

    resized_photo = to_lazy_image(photo.get_pixels().resize(model.metadata.size))
    xyxy_px, scores, classes = session.run(None, {"image": np.asarray(resized_photo.get_pixels())})
    expected = filter_detections(model.predict(resized_photo), model.thresholds)
    assert len(expected) == len(xyxy_px) > 0
    assert compute_iou_matrix(expected, Boxes.from_classes(xyxy_px, classes, 2)).max(axis=1).min() > 0.97
    assert scores == pytest.approx(expected.confidences, abs=0.02)
    assert list(classes[:3]) == list(expected.classes[:3])
    assert "[W:onnxruntime" not in capfd.readouterr().err
    assert b"site-packages" not in onnx_path.read_bytes()
