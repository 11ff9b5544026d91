"""Training and prediction with the real frozen networks. The tests share one trained model, which is slow to train."""

import random
from dataclasses import replace

import numpy as np
import pytest
import torch
from PIL import Image, ImageDraw
from transformers import Dinov2Config, Dinov2Model

from boxloop_model.data.boxes import Boxes, compute_iou_matrix
from boxloop_model.data.dataset import Label, LabeledImage
from boxloop_model.data.images import LazyImage
from boxloop_model.data.postprocess import filter_detections
from boxloop_model.detectors import create_trainer
from boxloop_model.detectors.quick.heads import dense_training, refiner
from boxloop_model.detectors.quick.network import QuickNetwork
from boxloop_model.detectors.quick.samples import create_training_samples
from boxloop_model.detectors.settings import DetectorSettings
from boxloop_model.errors import ImageError
from boxloop_model.evaluation.average_precision import compute_ap
from boxloop_model.features.batches import stack_features
from boxloop_model.features.types import VIT_LAST
from boxloop_model.runtime.device import DeviceConfig
from boxloop_model.utils.cache import Cache
from boxloop_model.utils.progress import Stage, ignore_progress
from support.images import SHAPE_LABELS, create_shapes_example, to_lazy_image

TRAIN_EXAMPLES = [create_shapes_example(seed) for seed in range(8)]
TEST_EXAMPLES = [create_shapes_example(seed) for seed in range(100, 106)]
TEST_IMAGE = TEST_EXAMPLES[0].image


def detect_objects(model, image):
    return filter_detections(model.predict(image), model.thresholds)


def compute_test_ap(model):
    detections = [detect_objects(model, example.image) for example in TEST_EXAMPLES]
    return compute_ap([example.boxes for example in TEST_EXAMPLES], detections)


def compute_worst_iou(expected, actual):
    """Return the lowest IoU that a box of `expected` has with its best match in `actual`."""
    return compute_iou_matrix(expected, actual).max(axis=1).min()


def create_dots_example(image_size, diameter_px, corners_px):
    """Return an image of red dots on a smooth random background."""
    width, height = image_size
    background = np.random.default_rng(len(corners_px)).normal(128, 15, (height // 100, width // 100))
    image = Image.fromarray(background.astype(np.uint8)).resize(image_size).convert("RGB")
    for left, top in corners_px:
        ImageDraw.Draw(image).ellipse((left, top, left + diameter_px - 1, top + diameter_px - 1), "red")
    xyxy_px = [(left, top, left + diameter_px, top + diameter_px) for left, top in corners_px]
    boxes = Boxes.from_classes(xyxy_px, [0] * len(corners_px), 1)
    return LabeledImage(LazyImage(f"dots {image_size} {corners_px}", image_size, lambda: image), boxes)


@pytest.fixture(scope="module")
def trainer(get_cached_trainer):
    return get_cached_trainer(effort=0.5)


@pytest.fixture(scope="module")
def model(trainer):
    return trainer.train(SHAPE_LABELS, TRAIN_EXAMPLES[:6])


def test_six_examples_give_accurate_boxes_and_few_false_positives(model):
    scores = compute_test_ap(model)
    assert scores.ap50 > 85
    assert scores.ap75 > 70
    detection_count = sum(len(detect_objects(model, example.image)) for example in TEST_EXAMPLES)
    assert detection_count <= sum(len(example.boxes) for example in TEST_EXAMPLES) + 2
    empty_image = to_lazy_image(Image.new("RGB", (640, 480), (200, 210, 190)))
    assert len(detect_objects(model, empty_image)) == 0


def test_saved_model_gives_the_same_boxes_with_an_empty_cache(model, tmp_path):
    model.save(tmp_path / "model")
    loaded_model = create_trainer(DetectorSettings(), Cache(tmp_path / "cache")).load(tmp_path / "model")
    expected = detect_objects(model, TEST_IMAGE)
    actual = detect_objects(loaded_model, TEST_IMAGE)
    assert np.array_equal(expected.xyxy_px, actual.xyxy_px)
    assert np.array_equal(expected.class_scores, actual.class_scores)
    assert loaded_model.trained_fingerprints == model.trained_fingerprints
    assert len(loaded_model.prequential_samples) == len(model.prequential_samples)
    assert sum(path.stat().st_size for path in (tmp_path / "cache").glob("*/*")) <= 400_000


def test_warm_start_is_short_and_skips_a_model_of_an_edited_annotation(trainer, model):
    totals_by_stage = {}

    def record_total(stage, done, total):
        totals_by_stage[stage] = total

    original_boxes = model.predict(TEST_IMAGE)
    newer_model = trainer.train(SHAPE_LABELS, TRAIN_EXAMPLES[:7], [model], record_total)
    assert totals_by_stage[Stage.TRAINING] <= 25
    assert compute_test_ap(newer_model).ap50 > 85
    assert np.array_equal(model.predict(TEST_IMAGE).xyxy_px, original_boxes.xyxy_px)

    edited_examples = [*TRAIN_EXAMPLES[:6], replace(TRAIN_EXAMPLES[6], boxes=TRAIN_EXAMPLES[6].boxes[:1])]
    actual = trainer.train(SHAPE_LABELS, edited_examples, [newer_model, model]).predict(TEST_IMAGE)
    expected = trainer.train(SHAPE_LABELS, edited_examples, [model]).predict(TEST_IMAGE)
    assert np.array_equal(actual.class_scores, expected.class_scores)


def test_deleting_an_example_causes_training_from_scratch(low_step_trainer):
    previous_model = low_step_trainer.train(SHAPE_LABELS, TRAIN_EXAMPLES[:3])
    actual = low_step_trainer.train(SHAPE_LABELS, TRAIN_EXAMPLES[1:3], [previous_model]).predict(TEST_IMAGE)
    expected = low_step_trainer.train(SHAPE_LABELS, TRAIN_EXAMPLES[1:3]).predict(TEST_IMAGE)
    assert np.array_equal(actual.class_scores, expected.class_scores)


def test_pretrained_classes_are_detected_zero_shot_and_after_training_other_classes(trainer, portrait_path):
    labels = [*SHAPE_LABELS, Label("Human"), Label("Krawatte", ("tie",))]
    photo = LazyImage.from_file(portrait_path)
    assert trainer.has_pretrained_class(labels)
    assert not trainer.has_pretrained_class(SHAPE_LABELS)
    zero_shot_detections = detect_objects(trainer.train(labels, []), photo)
    assert sorted(zero_shot_detections.classes) == [3, 4]

    examples = [
        LabeledImage(example.image, Boxes.from_classes(example.boxes.xyxy_px, example.boxes.classes, len(labels)))
        for example in TRAIN_EXAMPLES[:3]
    ]
    trained_model = trainer.train(labels, examples)
    detections = detect_objects(trained_model, photo)
    assert np.array_equal(detections[detections.classes >= 3].xyxy_px, zero_shot_detections.xyxy_px)
    assert compute_iou_matrix(TEST_EXAMPLES[0].boxes, detect_objects(trained_model, TEST_IMAGE)).max() > 0.7


def test_tiny_objects_in_a_large_image_get_one_box_each_even_on_a_tile_border(trainer):
    rng = random.Random(0)
    image_size = (2000, 1500)
    train_corners_px = [(rng.randrange(1000), rng.randrange(700)) for _ in range(40)]
    model = trainer.train([Label("dot")], [create_dots_example(image_size, 12, train_corners_px)])
    border_x, border_y = model.tiling.create_tiles(image_size)[0].size
    test_corners_px = [(border_x - 6, 200), (border_x - 6, border_y - 6), (1250, 850), (1900, 1400)]
    test_example = create_dots_example(image_size, 12, test_corners_px)
    detections = detect_objects(model, test_example.image)
    assert len(detections) == 4
    assert compute_worst_iou(test_example.boxes, detections) > 0.5


@pytest.mark.parametrize("image_size", [(1, 1), (3000, 20), (31, 900)])
def test_empty_image_of_an_extreme_size_is_trained_on_and_predicted(low_step_trainer, image_size):
    example = LabeledImage(to_lazy_image(Image.new("RGB", image_size, "grey")), Boxes.empty(3))
    boxes = low_step_trainer.train(SHAPE_LABELS, [TRAIN_EXAMPLES[0], example]).predict(example.image)
    assert np.isfinite(boxes.class_scores).all()
    assert (boxes.xyxy_px <= np.tile(image_size, 2)).all()


def test_another_encoder_reuses_neither_cached_features_nor_a_warm_start(model, feature_directory, tmp_path):
    config = Dinov2Config(hidden_size=192, num_hidden_layers=2, num_attention_heads=3, patch_size=14)
    Dinov2Model(config).save_pretrained(tmp_path / "encoder")
    settings = DetectorSettings(encoder=str(tmp_path / "encoder"), effort=0.05, open_vocabulary=False)
    # Only the encoder's fingerprint rules this model out as a warm start.
    previous_model = replace(
        model, trained_fingerprints=frozenset([TRAIN_EXAMPLES[0].fingerprint]), training_scale=0.05
    )
    other_trainer = create_trainer(settings, Cache(feature_directory))
    other_model = other_trainer.train(SHAPE_LABELS, TRAIN_EXAMPLES[:1], [previous_model])
    assert other_model.network.channel_counts[VIT_LAST] == 192
    assert model.network.channel_counts[VIT_LAST] == 384


def test_network_in_bfloat16_agrees_with_float32_and_trains(model, monkeypatch):
    """Both precisions are forced, on cached features and with minimal batches, since a CPU may emulate bfloat16."""

    def copy_network(dtype):
        device_config = DeviceConfig(torch.device("cpu"), dtype)
        network = QuickNetwork(model.network.channel_counts, len(SHAPE_LABELS), device_config)
        network.load_state_dict(model.network.state_dict())
        return network

    input_size = model.tiling.compute_input_size(TEST_IMAGE.size)
    features = model.feature_store.get_features(TEST_IMAGE, input_size, with_proposals=True)
    features = stack_features([features], model.feature_store.device_config)
    network = copy_network(torch.bfloat16)
    expected, actual = (
        filter_detections(each.copy_for_inference()(features).dense.to_box_list()[0], 0.3)
        for each in (copy_network(torch.float32), network)
    )
    assert len(expected)
    assert compute_worst_iou(expected, actual) > 0.9
    assert not np.array_equal(expected.class_scores, actual.class_scores)

    monkeypatch.setattr(dense_training, "PIXELS_PER_STEP", 1)
    monkeypatch.setattr(refiner, "BATCH_SIZE", 4)
    samples = create_training_samples(TRAIN_EXAMPLES[:1], model.tiling, model.feature_store, 0.05)
    network.fit([], samples, 1, random.Random(0), ignore_progress)
    assert all(parameter.isfinite().all() for parameter in network.parameters())
    assert not torch.equal(network.dense.narrow.weight, model.network.dense.narrow.weight)


def test_model_with_another_effort_or_seed_is_not_a_warm_start(model, trainer, get_cached_trainer, tmp_path):
    def interrupt_training(stage, done, total):
        if stage == Stage.TRAINING:
            raise InterruptedError

    examples = TRAIN_EXAMPLES[:6]
    model.save(tmp_path / "model")
    loaded_model = trainer.load(tmp_path / "model")
    assert (loaded_model.training_scale, loaded_model.seed) == (0.5, 0)
    assert trainer.train(SHAPE_LABELS, examples, [loaded_model]) is loaded_model

    legacy_model = replace(model, training_scale=None, seed=None)  # as release 0.2.2 saved it
    for other_trainer in (get_cached_trainer(effort=0.05), get_cached_trainer(effort=0.5, seed=1)):
        assert other_trainer.train(SHAPE_LABELS, examples, [legacy_model]) is legacy_model
        with pytest.raises(InterruptedError):
            other_trainer.train(SHAPE_LABELS, examples, [loaded_model, legacy_model], interrupt_training)
    continued_model = get_cached_trainer(effort=0.05).train(SHAPE_LABELS, TRAIN_EXAMPLES[:7], [legacy_model])
    assert (continued_model.training_scale, continued_model.seed) == (0.05, 0)
    assert continued_model.prequential_samples[0] is model.prequential_samples[0]


def test_encoding_in_batches_as_on_a_gpu_gives_the_same_boxes(model, tmp_path, monkeypatch):
    def raise_image_error():
        raise ImageError("the image is missing")

    monkeypatch.setattr(torch.cpu, "get_capabilities", dict)
    monkeypatch.setattr(DeviceConfig, "is_gpu", True)
    monkeypatch.setattr(DeviceConfig, "upload", lambda _, tensor: tensor)
    model.save(tmp_path / "model")
    batched_model = create_trainer(DetectorSettings(device="cpu"), Cache(tmp_path / "cache")).load(tmp_path / "model")
    empty_images = [to_lazy_image(Image.new("RGB", (640, 480), "grey")), to_lazy_image(Image.new("RGB", (90, 200)))]
    batched_model.prefetch([LazyImage("unreadable", (640, 480), raise_image_error), TEST_IMAGE, *empty_images])
    monkeypatch.setattr(batched_model.feature_store, "_run_networks", None)  # a cache miss would now fail
    assert compute_worst_iou(detect_objects(model, TEST_IMAGE), detect_objects(batched_model, TEST_IMAGE)) > 0.9
    assert [len(detect_objects(batched_model, image)) for image in empty_images] == [0, 0]


@pytest.mark.gpu
@pytest.mark.skipif(not torch.cuda.is_available(), reason="no CUDA device")
def test_gpu_gives_nearly_the_same_boxes_as_the_cpu_and_trains(get_cached_trainer, tmp_path):
    cpu_model = get_cached_trainer(effort=0.5, device="cpu").train(SHAPE_LABELS, TRAIN_EXAMPLES[:6])
    cpu_model.save(tmp_path / "model")
    gpu_trainer = create_trainer(
        DetectorSettings(device="cuda", effort=0.05, open_vocabulary=False), Cache(tmp_path / "cache")
    )
    gpu_model = gpu_trainer.load(tmp_path / "model")
    assert compute_worst_iou(detect_objects(cpu_model, TEST_IMAGE), detect_objects(gpu_model, TEST_IMAGE)) > 0.9
    assert np.isfinite(gpu_trainer.train(SHAPE_LABELS, TRAIN_EXAMPLES[:1]).predict(TEST_IMAGE).class_scores).all()
