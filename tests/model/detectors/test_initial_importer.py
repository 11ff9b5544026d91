import shutil
from pathlib import Path

import pytest

from boxloop_model.data.boxes import Boxes
from boxloop_model.data.dataset import Label, LabeledImage
from boxloop_model.data.images import LazyImage
from boxloop_model.data.postprocess import filter_detections
from boxloop_model.detectors.initial_importer import import_initial_model
from boxloop_model.errors import WeightsError
from support.images import to_lazy_image
from support.ultralytics_graphs import COLOR_NAMES, draw_rectangles, write_color_detector

LABELS = [Label(name) for name in COLOR_NAMES]


def create_trainer(registry, source, labels, name="initial"):
    Path(name).mkdir()
    import_initial_model(str(source), "theirs", labels, Path(name), registry)
    return registry.copy_with_initial_model(Path(name))


def detect_names(model, image):
    boxes = filter_detections(model.predict(image), model.thresholds)
    return sorted(model.labels[index].name for index in boxes.classes)


def test_classes_match_by_name_or_predicted_values_and_a_saved_model_needs_no_source(low_step_trainer):
    labels = [Label("water", ("blue",)), Label("Red"), Label("other")]
    image = to_lazy_image(draw_rectangles(0)[0])
    create_trainer(low_step_trainer, write_color_detector(Path("best.onnx")), labels).train(labels, []).save(Path("a"))
    Path("best.onnx").unlink()
    shutil.rmtree("initial")
    assert detect_names(low_step_trainer.load(Path("a")), image) == ["Red", "water"]

    labels = [Label("water")]
    model = create_trainer(low_step_trainer, "a", labels).train(labels, [])
    assert detect_names(model, image) == ["water"]


def test_a_transformers_model_gives_its_boxes(low_step_trainer, portrait_path):
    labels = [Label("officer", ("person",))]
    model = create_trainer(low_step_trainer, "facebook/detr-resnet-50", labels).train(labels, [])
    assert model.needs_initial_model
    assert detect_names(model, LazyImage.from_file(portrait_path)) == ["officer"]


def test_only_the_class_that_the_annotations_contradict_is_replaced(low_step_trainer):
    """Here the model's blue rectangles are no objects."""
    trainer = create_trainer(low_step_trainer, write_color_detector(Path("best.onnx")), LABELS)
    examples = [LabeledImage(to_lazy_image(image), boxes[:1]) for image, boxes in map(draw_rectangles, range(4))]
    image = to_lazy_image(draw_rectangles(9)[0])
    model = trainer.quick_trainer.update(LABELS, examples[:1])
    assert detect_names(model, image) == ["blue", "red"]
    model = trainer.quick_trainer.update(LABELS, examples, [model])
    assert detect_names(model, image) == ["red"]
    assert model.ensemble_weights.pretrained_weights.tolist() == [1, 1, 0]

    negatives = [LabeledImage(example.image, Boxes.empty(1)) for example in examples]
    trainer.train(LABELS[:1], negatives).save(Path("model"))
    assert not Path("model/initial").exists()


def test_boxes_of_an_unmatched_class_are_proposals_for_another_label(low_step_trainer):
    labels = [Label("red"), Label("green"), Label("pond")]  # the model knows a pond as "blue"
    trainer = create_trainer(low_step_trainer, write_color_detector(Path("best.onnx")), labels).quick_trainer
    examples = [LabeledImage(to_lazy_image(image), boxes) for image, boxes in map(draw_rectangles, (0, 1, 2, 9))]
    model = trainer.update(labels, examples[:3], [trainer.update(labels, examples[:1])])
    assert model.ensemble_weights.proposal_weight
    image = examples[3].image
    initial_boxes = model.initial_model.predict(image)
    proposals = model.predict_heads(image).proposals.sort_by_confidence()
    assert proposals[proposals.classes == 2].xyxy_px[0] == pytest.approx(
        initial_boxes[initial_boxes.classes == 2].xyxy_px[0]
    )
    assert detect_names(model, image) == ["pond", "red"]


@pytest.mark.parametrize(
    ("source", "expected_message"),
    [
        ("my model.pt", "`yolo export model='my model.pt' format=onnx`"),
        ("runs/missing.onnx", "does not exist"),
        (".", "neither model.json nor config.json"),
        ("notes.txt", "no readable ONNX file"),
        ("best.onnx", "It has 'red', 'green', 'blue'; the labels are 'cat'"),
    ],
)
def test_an_unusable_source_is_refused_with_the_remedy(low_step_trainer, source, expected_message):
    write_color_detector(Path("best.onnx"))
    Path("notes.txt").write_text("text")
    with pytest.raises(WeightsError, match=expected_message):
        create_trainer(low_step_trainer, source, [Label("cat")])
