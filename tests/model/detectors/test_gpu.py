"""Compares the GPU with the CPU. The images and weights are generated, so `pytest -m gpu` needs no network access."""

import numpy as np
import pytest
import torch

from boxloop_model.data.boxes import compute_iou_matrix
from boxloop_model.detectors import create_trainer
from boxloop_model.detectors.settings import DetectorSettings
from boxloop_model.evaluation.comparison import Evaluator
from boxloop_model.interfaces import predict_all
from boxloop_model.strategies.cald import Cald
from boxloop_model.utils.cache import Cache
from boxloop_model.utils.progress import Stage
from support.images import SHAPE_LABELS
from support.random_weights import write_random_backbone, write_random_detr, write_random_dinov2, write_shape_images

pytestmark = [pytest.mark.gpu, pytest.mark.skipif(not torch.cuda.is_available(), reason="no CUDA device")]


@pytest.fixture(scope="module")
def examples(tmp_path_factory):
    return write_shape_images(range(70), tmp_path_factory.mktemp("shapes"))


def create_random_weight_settings(detector_name, directory):
    """Write random weights into `directory`, and return the DetectorSettings fields that select them."""
    if detector_name == "quick":
        return {
            "encoder": write_random_dinov2(directory / "encoder"),
            "proposer": write_random_detr(directory / "detr"),
            "effort": 0.15,
            "open_vocabulary": False,
        }
    if detector_name == "detr":
        return {"detector": write_random_detr(directory / "detr"), "effort": 0.05, "image_size": 320}
    return {
        "detector": detector_name,
        "checkpoint": write_random_backbone(detector_name, directory / "backbone.safetensors"),
        "image_size": 320,
    }


def compute_cald_metrics(model, images):
    return np.array([features["metric"].item() for features in Cald().assess_batch(model, images)])


def count_out_of_memory_errors():
    return torch.cuda.memory_stats().get("num_ooms", 0)


@pytest.mark.parametrize("detector_name", ["quick", "faster-rcnn", "retinanet", "ssd", "detr"])
def test_model_trained_on_the_gpu_gives_the_same_boxes_and_scores_on_the_cpu(detector_name, examples, tmp_path):
    settings = create_random_weight_settings(detector_name, tmp_path)
    gpu_trainer = create_trainer(DetectorSettings(device="cuda", **settings), Cache(tmp_path / "cuda"))
    cpu_trainer = create_trainer(DetectorSettings(device="cpu", **settings), Cache(tmp_path / "cpu"))
    gpu_model = gpu_trainer.train(SHAPE_LABELS, examples[:-6])
    gpu_model.save(tmp_path / "model")
    cpu_model = cpu_trainer.load(tmp_path / "model")
    if detector_name != "detr":  # from random weights, DETR needs far more steps
        assert Evaluator(examples[-6:]).compute_ap(gpu_model).ap50 > 25

    images = [example.image for example in examples[-3:]]
    for image, gpu_boxes in zip(images, predict_all(gpu_model, images, Stage.PREDICTING), strict=True):
        top_boxes = gpu_boxes[:2]
        cpu_boxes = cpu_model.predict(image)
        has_similar_scores = np.abs(top_boxes.class_scores[:, None] - cpu_boxes.class_scores).max(axis=2) < 0.08
        assert (compute_iou_matrix(top_boxes, cpu_boxes) * has_similar_scores).max(axis=1).min() > 0.8
    metric_differences = compute_cald_metrics(gpu_model, images) - compute_cald_metrics(cpu_model, images)
    assert np.abs(metric_differences).mean() < 0.06


def test_batch_size_decreases_when_the_gpu_runs_out_of_memory(examples, tmp_path):
    settings = create_random_weight_settings("retinanet", tmp_path) | {"image_size": 1024, "effort": 0.05}
    torch.cuda.empty_cache()
    limit_bytes = torch.cuda.memory_reserved() + 2.0e9
    torch.cuda.set_per_process_memory_fraction(limit_bytes / torch.cuda.get_device_properties(0).total_memory)
    try:
        initial_error_count = count_out_of_memory_errors()
        model = create_trainer(DetectorSettings(**settings), Cache(tmp_path)).train(SHAPE_LABELS, examples)
        error_count_after_training = count_out_of_memory_errors()
        assert error_count_after_training > initial_error_count
        assert len(predict_all(model, [example.image for example in examples], Stage.PREDICTING)) == len(examples)
        assert count_out_of_memory_errors() > error_count_after_training
    finally:
        torch.cuda.set_per_process_memory_fraction(1.0)
