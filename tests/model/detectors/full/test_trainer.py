"""Training and inference of the full detectors on the CPU, with real weights where the model hub has them.

benchmarks/full.py measures their accuracy.
"""

from dataclasses import replace
from types import SimpleNamespace

import numpy as np
import pytest
import torch

from boxloop_model.data import transforms
from boxloop_model.data.box_batch import BoxBatch
from boxloop_model.data.boxes import Boxes, compute_iou_matrix
from boxloop_model.data.dataset import Label, LabeledImage
from boxloop_model.data.images import LazyImage
from boxloop_model.data.postprocess import filter_detections
from boxloop_model.detectors import create_trainer
from boxloop_model.detectors.full import augmentation, training
from boxloop_model.detectors.full.architectures import TORCHVISION_NETWORKS
from boxloop_model.detectors.settings import DetectorSettings
from boxloop_model.errors import BoxloopError
from boxloop_model.strategies import create_strategy
from boxloop_model.strategies.interface import StrategySettings
from boxloop_model.utils.cache import NoCache
from support.images import SHAPE_LABELS, create_shapes_example
from support.random_weights import write_random_backbone

RESNET = "timm/resnet50.a1_in1k"
DETR = "facebook/detr-resnet-50"
EXAMPLE = create_shapes_example(0)
LABELS = [*SHAPE_LABELS, Label("never drawn")]
UNANNOTATED_CLASS = 2
ABSENT_CLASS = 3


def create_cpu_trainer(**settings):
    return create_trainer(DetectorSettings(device="cpu", **settings), NoCache())


def configure_steps_on_fixed_batch(detector_name, monkeypatch):
    """Make training take a few steps on one constant batch, and return the list that receives their losses."""
    losses = []
    compute_gradients = training._compute_gradients

    def record_loss(network, *arguments):
        torch.manual_seed(0)  # the same dropout and the same sampled anchors in each step
        loss = compute_gradients(network, *arguments)
        losses.append(loss.item())
        if detector_name in TORCHVISION_NETWORKS:
            bias_gradients = network.model.get_parameter(network.class_bias_name).grad
            class_gradients = bias_gradients.view(-1, 1 + len(LABELS))[:, 1:]  # the background is first
            assert not class_gradients[:, UNANNOTATED_CLASS].any()
            assert class_gradients[:, ABSENT_CLASS].any()
        return loss

    monkeypatch.setattr(training, "_compute_gradients", record_loss)
    monkeypatch.setattr(torch.cpu, "get_capabilities", dict)  # bfloat16 would round away small changes of the loss
    monkeypatch.setattr(augmentation, "SATURATION_RANGE", (1, 1))
    monkeypatch.setattr(augmentation, "create_random_crop", lambda size, *_: transforms.create_flip(size))
    monkeypatch.setattr(training, "MAX_SAMPLE_COUNT", 1)
    monkeypatch.setattr(
        training, "MIN_TRAINING_STEP_COUNT", 2 if detector_name == "ssd" else 4
    )  # SSD's input is always 300 px
    if detector_name == DETR:
        # On so small an input, the first steps at the usual learning rate overshoot. At this one, the scores stay low.
        monkeypatch.setattr(training, "compute_learning_rate_factor", lambda step, step_count: 0.001 * (step + 1))
        monkeypatch.setattr("boxloop_model.detectors.full.network.MIN_OUTPUT_CONFIDENCE", 0)
    return losses


def assert_cald_matches_single_predictions(model, image):
    """CALD uses `predict_batch`. The expected features are computed from the results of `predict`."""
    cald = create_strategy("cald", StrategySettings(cald_augmentations="flip"))
    single_model = SimpleNamespace(predict_batch=lambda images: BoxBatch.from_boxes(list(map(model.predict, images))))
    expected = cald.assess(single_model, image)
    actual = cald.assess(model, image)
    assert actual["metric"] == pytest.approx(expected["metric"], abs=1e-3)
    assert actual["peaks"] == pytest.approx(expected["peaks"], abs=1e-3)


@pytest.mark.parametrize("detector_name", ["faster-rcnn", "retinanet", "ssd", DETR])
def test_detector_trains_saves_loads_and_supports_the_strategies(detector_name, tmp_path, monkeypatch):
    losses = configure_steps_on_fixed_batch(detector_name, monkeypatch)
    checkpoint = write_random_backbone("ssd", tmp_path / "vgg.safetensors") if detector_name == "ssd" else RESNET
    trainer = create_cpu_trainer(detector=detector_name, checkpoint=checkpoint, image_size=96)
    annotated = EXAMPLE.boxes[EXAMPLE.boxes.classes != UNANNOTATED_CLASS]
    ground_truth = Boxes.from_classes(annotated.xyxy_px, annotated.classes, len(LABELS))
    model = trainer.train(LABELS, [LabeledImage(EXAMPLE.image, ground_truth, frozenset({UNANNOTATED_CLASS}))])
    assert losses == sorted(losses, reverse=True)
    assert losses[-1] < 0.99 * losses[0]

    predictions = model.predict(EXAMPLE.image)
    assert len(predictions)
    assert not predictions.class_scores[:, ABSENT_CLASS].any()
    assert (predictions.class_scores[:, np.unique(ground_truth.classes)] > 0).all()  # not only the top class's score

    model.save(tmp_path / "model")
    loaded = create_cpu_trainer().load(tmp_path / "model")
    assert np.array_equal(loaded.predict(EXAMPLE.image).class_scores, predictions.class_scores)

    labeled_features = create_strategy("default").recall(loaded, replace(EXAMPLE, boxes=predictions[:2]))
    assert len(labeled_features["objects"]) == 2
    assert_cald_matches_single_predictions(loaded, EXAMPLE.image)
    if detector_name == "faster-rcnn":
        own_proposals = loaded.find_own_proposals(EXAMPLE.image, predictions)
        assert (compute_iou_matrix(own_proposals, loaded.propose_boxes(EXAMPLE.image)).max(axis=1) > 0.999).all()
        assert np.median(compute_iou_matrix(predictions, own_proposals).diagonal()) > 0.5
    else:
        with pytest.raises(BoxloopError, match="needs proposals"):
            create_strategy("lt/c").assess(loaded, EXAMPLE.image)


def test_detr_detects_its_pretrained_classes_without_training(portrait_path):
    trainer = create_cpu_trainer(detector=DETR, image_size=384)
    labels = [Label("blob"), Label("Tie"), Label("people")]
    assert trainer.has_pretrained_class(labels)
    assert not trainer.has_pretrained_class(SHAPE_LABELS)
    predictions = trainer.train(labels, []).predict(LazyImage.from_file(portrait_path))
    assert set(filter_detections(predictions, 0.9).classes) == {1, 2}


def test_detr_disables_a_pretrained_class_that_empty_annotations_reject(portrait_path):
    photo = LazyImage.from_file(portrait_path)
    examples = [LabeledImage(replace(photo, key=str(index)), Boxes.empty(2)) for index in range(4)]
    model = create_cpu_trainer(detector=DETR, image_size=192).train([Label("person"), Label("dog")], examples)
    assert model.metadata.enabled_classes == [False, True]
    assert not len(filter_detections(model.predict(photo), model.thresholds))


def test_batch_with_transformed_images_matches_single_predictions(portrait_path):
    model = create_cpu_trainer(detector=DETR, image_size=256).train([Label("person")], [])
    photo = LazyImage.from_file(portrait_path)
    flipped = transforms.create_flip(photo.size).apply(photo)
    downscaled = transforms.create_downscale(photo.size, 0.8).apply(photo)
    images = [photo, flipped, EXAMPLE.image, downscaled]
    model._batcher.batch_size = 3
    batch_predictions = model.predict_batch(images).to_box_list()
    for index in (0, 1, 3):  # the images with a person
        expected = model.predict(replace(images[index], origin=None))  # without `origin`, Pillow applies the transform
        assert compute_iou_matrix(expected[:1], batch_predictions[index][:3]).max() > 0.9
