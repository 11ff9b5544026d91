"""The compact detector from training to ONNX. One model is trained for all tests of this file."""

import json
import re
import subprocess
import sys
from dataclasses import replace
from pathlib import Path

import numpy as np
import pytest
from typer.testing import CliRunner

import boxloop_model
from boxloop.cli import app
from boxloop.cli.train import train_on_files
from boxloop.settings import read_settings
from boxloop_model.data.boxes import Boxes, compute_iou_matrix
from boxloop_model.data.images import LazyImage
from boxloop_model.detectors.compact import backbone, geometry, trainer
from boxloop_model.detectors.compact.pseudo_labels import create_pseudo_labels
from boxloop_model.detectors.settings import DetectorSettings
from boxloop_model.errors import BoxloopError
from boxloop_model.evaluation.comparison import Evaluator
from boxloop_model.features.tile_grid import MAX_MERGED_BOXES
from boxloop_model.features.tiling import TilingConfig
from support.images import SHAPE_LABELS, create_shapes_coco, create_shapes_example, create_shapes_png
from support.processes import invoke_boxloop

EXAMPLE_PROGRAM = """
import json, sys
for name in ("torch", "boxloop", "boxloop_model"):
    sys.modules[name] = None
{onnx_example}
result = [boxes.tolist(), scores.tolist(), classes.tolist()]
{plain_example}
print(json.dumps([*result, float(scores.max())]))
"""


def create_compact_trainer(effort):
    return trainer.CompactTrainer(DetectorSettings(image_size=222, effort=effort, device="cpu"))


@pytest.fixture(scope="module")
def examples():
    return [create_shapes_example(seed) for seed in range(8)]


@pytest.fixture(scope="module")
def model(examples):
    return create_compact_trainer(effort=0.05).train(SHAPE_LABELS, examples)


def test_it_finds_objects_in_new_images(model):
    assert Evaluator([create_shapes_example(seed) for seed in range(100, 106)]).compute_ap(model).ap50 > 60


def test_a_saved_model_loads_without_the_pretrained_weights(model, examples, monkeypatch):
    model.save(Path("model"))
    monkeypatch.delattr(backbone, "find_weights")
    loaded = create_compact_trainer(effort=1).load(Path("model"))
    [boxes] = loaded.predict_batch([examples[0].image]).to_box_list()
    np.testing.assert_allclose(boxes.xyxy_px, model.predict(examples[0].image).xyxy_px, atol=0.01)
    for loaded_boxes, original_boxes in zip(
        loaded.get_prequential_predictions(), model.get_prequential_predictions(), strict=True
    ):
        assert np.array_equal(Boxes.join(loaded_boxes).xyxy_px, Boxes.join(original_boxes).xyxy_px)


def test_training_continues_from_a_previous_model_with_pseudo_labels(model, examples, monkeypatch):
    compact_trainer = create_compact_trainer(effort=0.05)
    assert compact_trainer.train(SHAPE_LABELS, examples, [model]) is model

    monkeypatch.setattr(trainer, "MAX_STEP_COUNT", 1)
    monkeypatch.setattr(trainer, "MIN_STEP_COUNT", 2)
    truncated_image = LazyImage.from_bytes(create_shapes_png(21)[:2000])
    pseudo_labels = create_pseudo_labels(model, [create_shapes_example(20).image, truncated_image])
    assert (len(pseudo_labels.examples), len(pseudo_labels.image_errors)) == (1, 1)
    more_examples = [*examples, create_shapes_example(8)]
    continued = compact_trainer.train(SHAPE_LABELS, more_examples, [model], pseudo_labeled=pseudo_labels.examples)
    assert continued.prequential_samples[:-1] == model.prequential_samples
    assert Evaluator(examples).compute_ap(continued).ap50 > 40

    edited_examples = [replace(examples[0], boxes=examples[0].boxes[1:]), *examples[1:]]
    restarted = compact_trainer.train(SHAPE_LABELS, edited_examples, [model])
    assert set(restarted.prequential_samples).isdisjoint(model.prequential_samples)


def test_tiny_objects_are_trained_on_and_predicted_in_tiles(monkeypatch):
    monkeypatch.setattr(trainer, "MAX_STEP_COUNT", 1)
    monkeypatch.setattr(trainer, "MIN_STEP_COUNT", 2)
    monkeypatch.setattr(geometry, "select_tiling", lambda _: TilingConfig(input_side_px=128, tile_scale=2))
    example = create_shapes_example(0)
    tiled_model = trainer.CompactTrainer(DetectorSettings(device="cpu")).train(SHAPE_LABELS, [example])
    assert tiled_model.network.tile_grid is not None
    assert tiled_model.predict_batch([example.image] * 2).xyxy_px.shape == (2, MAX_MERGED_BOXES, 4)


def test_a_model_without_boxes_detects_nothing(examples):
    untrained_model = create_compact_trainer(effort=1).train(SHAPE_LABELS, [])
    assert (untrained_model.can_detect, len(untrained_model.predict(examples[0].image))) == (False, 0)


def test_the_examples_of_the_model_card_run_in_onnx_runtime_alone(model):
    model.save(Path("model"))
    invoke_boxloop("export", "model", "--out", "export")
    card = Path("export/README.md").read_text()
    assert re.search(r"640×480 pixels took \d+ ms", card)
    Path("export/image.jpg").write_bytes(create_shapes_png(100))
    _, onnx_example, plain_example = re.findall(r"```python(.*?)```", card, re.S)
    command = [sys.executable, "-c", EXAMPLE_PROGRAM.format(onnx_example=onnx_example, plain_example=plain_example)]
    output = subprocess.run(command, cwd="export", capture_output=True, check=True).stdout
    xyxy_px, scores, classes, top_plain_score = json.loads(output)

    labels, expected_scores, expected_xyxy_px = zip(
        *boxloop_model.load("export").predict("export/image.jpg"), strict=True
    )
    assert scores == pytest.approx(expected_scores, abs=0.03)
    assert top_plain_score == pytest.approx(expected_scores[0], abs=0.1)
    ious = compute_iou_matrix(*(Boxes.from_classes(each, classes, 3) for each in (expected_xyxy_px, xyxy_px)))
    assert ious.max(axis=1).min() > 0.95
    assert tuple(SHAPE_LABELS[classes[index]].name for index in ious.argmax(axis=1)) == labels


@pytest.mark.parametrize(
    ("arguments", "message"),
    [(["missing"], "neither"), (["0"], "neither"), ([".", "--compact"], "only"), ([".", "--images"], "only")],
)
def test_export_rejects_wrong_arguments(arguments, message):
    result = CliRunner().invoke(app, ["export", *arguments, "--out", "export"])
    assert (result.exit_code, message in result.output, Path("export").exists()) == (2, True, False)


@pytest.mark.parametrize(("detector", "message"), [("quick", "Add --detector compact"), ("compact", "besides the")])
def test_train_rejects_unlabeled_images_that_it_cannot_use(detector, message):
    Path("labels.json").write_text(json.dumps(create_shapes_coco([0], Path("images"))))
    settings = read_settings(detector=detector)
    with pytest.raises(BoxloopError, match=message):
        train_on_files(settings, Path("labels.json"), Path("images"), Path("model"), print, None, Path("images"))


def test_train_uses_a_teacher_on_the_unlabeled_images(model_dir, monkeypatch):
    monkeypatch.setenv("BOXLOOP_EFFORT", "0.05")
    monkeypatch.setattr(trainer, "MAX_STEP_COUNT", 1)
    monkeypatch.setattr(trainer, "MIN_STEP_COUNT", 2)
    Path("labels.json").write_text(json.dumps(create_shapes_coco([0], Path("images"))))
    Path("images/1.png").write_bytes(create_shapes_png(1))
    Path("images/broken.jpg").write_bytes(b"no image")
    options = ["--images", "images", "--out", "model", "--detector", "compact", "--unlabeled", "images"]
    assert "broken.jpg" in invoke_boxloop("train", "labels.json", *options)
    metadata = json.loads(Path("model/model.json").read_text())
    assert (metadata["detector"], metadata["pseudo_labeled_count"]) == ("compact", 1)
