"""The open-vocabulary detector with its real weights."""

import json
import shutil
from dataclasses import replace

import numpy as np
import onnxruntime
import pytest
import torch
from torch._subclasses.fake_tensor import FakeTensorMode
from transformers import CLIPTokenizer, Owlv2Config, Owlv2ForObjectDetection, OwlViTImageProcessor

import boxloop_model
from boxloop_model.data.boxes import Boxes, compute_iou_matrix
from boxloop_model.data.coco import read_coco_dataset
from boxloop_model.data.dataset import Label
from boxloop_model.data.images import LazyImage
from boxloop_model.data.postprocess import filter_detections
from boxloop_model.detectors import create_trainer
from boxloop_model.detectors.settings import DetectorSettings
from boxloop_model.errors import WeightsError
from boxloop_model.evaluation.average_precision import compute_ap
from boxloop_model.export.onnx_writer import write_onnx
from boxloop_model.features.open_vocabulary import TOKENIZER_FILES
from boxloop_model.utils.cache import NoCache
from support.images import SHAPE_LABELS, create_shapes_example

PORTRAIT_LABELS = [Label("giraffe"), Label("Face"), Label("headwear", ("helmet", "hat"))]
TRIANGLE = 2


@pytest.fixture
def trainer(get_cached_trainer):
    return get_cached_trainer(detector="open-vocabulary", device="cpu")


@pytest.fixture
def portrait(portrait_path):
    return LazyImage.from_file(portrait_path)


def detect(model, image):
    return filter_detections(model.predict(image), model.thresholds)


def compute_ap50(model, examples):
    return compute_ap([each.boxes for each in examples], [model.predict(each.image) for each in examples]).ap50


def test_labels_are_detected_by_their_names_without_any_example(trainer, portrait):
    boxes = detect(trainer.train(PORTRAIT_LABELS, []), portrait)
    assert sorted(boxes.classes) == [1, 2]
    face_and_hat = Boxes.from_classes([(170, 125, 355, 335), (145, 20, 380, 190)], [1, 2], 3)
    assert compute_iou_matrix(face_and_hat, boxes[np.argsort(boxes.classes)]).diagonal().min() > 0.6


def test_cached_features_give_the_logits_and_boxes_of_the_transformers_model(trainer, portrait):
    store = trainer.train(PORTRAIT_LABELS, []).patch_store
    phrases = ("a photo of a face", "a photo of a large blue flag")
    tokens = CLIPTokenizer.from_pretrained(store.weights.directory)(list(phrases), padding=True, return_tensors="pt")
    pixels = OwlViTImageProcessor()(portrait.get_pixels(), return_tensors="pt")
    expected = store.encoder.network(**tokens, **pixels)
    patches = store.get_features(portrait)
    probabilities = patches.compute_logits(store.encode_phrases(phrases)).sigmoid()
    assert probabilities.numpy() == pytest.approx(expected.logits[0].sigmoid().numpy(), abs=0.03)
    best_index = probabilities[:, 0].argmax()
    expected_center = expected.pred_boxes[0, best_index, :2].numpy()
    assert patches.xyxy_normalized[best_index].view(2, 2).mean(0).numpy() == pytest.approx(expected_center, abs=0.01)


def test_two_images_teach_classes_whose_names_mean_nothing(trainer, shared_data):
    dataset = read_coco_dataset(shared_data / "bccd" / "pool-10.json", shared_data / "bccd" / "images")
    train_examples = dataset.examples[:2]
    test_examples = dataset.examples[2:5]
    zero_shot_ap50 = compute_ap50(trainer.train(dataset.labels, []), test_examples)
    model = trainer.train(dataset.labels, train_examples)
    assert compute_ap50(model, test_examples) > max(2 * zero_shot_ap50, 25)
    ground_truths, predictions = model.get_prequential_predictions()
    assert (len(ground_truths), len(predictions)) == (2, 2)


def test_images_without_boxes_suppress_a_class_unless_it_is_unannotated(trainer):
    examples = [create_shapes_example(seed) for seed in range(4)]
    partial_examples = [replace(each, boxes=each.boxes.drop_classes({TRIANGLE})) for each in examples]
    masked_examples = [replace(each, unannotated_classes=frozenset({TRIANGLE})) for each in partial_examples]

    def count_shown_triangles(train_examples):
        model = trainer.train(SHAPE_LABELS, train_examples)
        ious = [
            compute_iou_matrix(each.boxes[each.boxes.classes == TRIANGLE], detect(model, each.image))
            for each in examples
        ]
        return sum((iou.max(axis=1, initial=0) > 0.5).sum() for iou in ious)

    assert count_shown_triangles(partial_examples) == 0
    triangle_count = sum((each.boxes.classes == TRIANGLE).sum() for each in examples)
    assert count_shown_triangles(masked_examples) > triangle_count / 2
    empty_examples = [replace(each, boxes=each.boxes[:0]) for each in examples]
    assert count_shown_triangles(empty_examples) == 0


def test_a_saved_model_and_its_onnx_graph_give_the_same_detections(trainer, tmp_path):
    model = trainer.train(SHAPE_LABELS, [create_shapes_example(seed) for seed in range(3)])
    image = create_shapes_example(3).image
    expected = detect(model, image)
    assert len(expected)

    model.save(tmp_path)
    image.get_pixels().save("image.png")
    detections = boxloop_model.load(tmp_path, device="cpu").predict("image.png")
    assert np.array([each.xyxy_px for each in detections]) == pytest.approx(expected.xyxy_px, abs=0.01)

    write_onnx(model, image.size, tmp_path / "model.onnx")
    session = onnxruntime.InferenceSession(tmp_path / "model.onnx")
    xyxy_px, scores, classes = session.run(None, {"image": np.asarray(image.get_pixels())})
    order = compute_iou_matrix(expected, Boxes.from_classes(xyxy_px, classes, 3)).argmax(axis=1)
    assert len(xyxy_px) == len(expected)
    assert xyxy_px[order] == pytest.approx(expected.xyxy_px, abs=2)
    assert scores[order] == pytest.approx(expected.confidences, abs=0.05)
    assert list(classes[order]) == list(expected.classes)


def test_owlv2_gives_the_logits_of_the_transformers_model(trainer, portrait, tmp_path):
    layers = {"hidden_size": 32, "intermediate_size": 32, "num_hidden_layers": 1, "num_attention_heads": 2}
    config = Owlv2Config(text_config=layers, vision_config=layers | {"image_size": 64}, projection_dim=32)
    torch.manual_seed(0)
    network = Owlv2ForObjectDetection(config).eval()
    network.save_pretrained(tmp_path)
    for name in TOKENIZER_FILES:
        shutil.copy(trainer.train(PORTRAIT_LABELS, []).patch_store.weights.directory / name, tmp_path)
    settings = DetectorSettings(detector="open-vocabulary", open_vocabulary_model=str(tmp_path), device="cpu")
    store = create_trainer(settings, NoCache()).train(PORTRAIT_LABELS, []).patch_store
    pixels = OwlViTImageProcessor(size={"height": 64, "width": 64})(portrait.get_pixels(), return_tensors="pt")
    expected = network(**CLIPTokenizer.from_pretrained(tmp_path)(["a face"], return_tensors="pt"), **pixels).logits[0]
    logits = store.get_features(portrait).compute_logits(store.encode_phrases(("a face",)))
    assert (logits - expected).abs().max() < 0.1 * expected.abs().max()


def test_the_heads_neither_mix_devices_nor_wait_for_a_gpu(trainer, portrait):
    model = trainer.train(PORTRAIT_LABELS, [])
    patches = model.patch_store.get_features(portrait)
    with FakeTensorMode():
        buffers = {name: torch.empty(tensor.shape, device="cuda") for name, tensor in model.heads.named_buffers()}
        batch = type(patches)(*(torch.empty(2, *tensor.shape, device="cuda") for tensor in patches))
        boxes = torch.func.functional_call(model.heads, buffers, (batch,))
    assert (boxes.class_scores.device.type, len(boxes.class_scores)) == ("cuda", 2)


def test_other_weights_and_a_missing_tokenizer_are_named(trainer, tmp_path):
    model = trainer.train(PORTRAIT_LABELS, [])
    model.save(tmp_path)
    metadata = json.loads((tmp_path / "model.json").read_text())
    (tmp_path / "model.json").write_text(json.dumps(metadata | {"feature_fingerprint": "1-0"}))
    with pytest.raises(WeightsError, match="trained on other weights"):
        trainer.load(tmp_path)

    directory = tmp_path / "weights"
    directory.mkdir()
    for name in ("config.json", "model.safetensors"):
        (directory / name).symlink_to(model.patch_store.weights.directory / name)
    settings = DetectorSettings(detector="open-vocabulary", open_vocabulary_model=str(directory))
    with pytest.raises(WeightsError, match=r"vocab\.json is missing"):
        create_trainer(settings, NoCache()).train(PORTRAIT_LABELS, [])
