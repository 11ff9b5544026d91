"""`train`, `predict` and `evaluate` with each format, on one real model."""

import json
from pathlib import Path

import numpy as np
import pytest
from faster_coco_eval import COCO, COCOeval_faster
from PIL import Image
from typer.testing import CliRunner

from boxloop.cli import app
from boxloop.cli.demo.samples import SHAPES
from boxloop.cli.labeled_files import LabeledFiles
from boxloop_model.data.coco import read_coco_dataset
from boxloop_model.data.formats.writer import OutputImage, write_yolo_dataset
from boxloop_model.errors import BoxloopError
from boxloop_model.utils.progress import ignore_progress
from support.dataset_files import write_files
from support.images import create_shapes_coco
from support.processes import invoke_boxloop


@pytest.fixture
def shared_trainer(low_step_trainer, monkeypatch):
    """Makes the commands reuse the weights that this process has loaded."""
    monkeypatch.setattr("boxloop.cli.trainer_factory.create_trainer", lambda *_: low_step_trainer)
    monkeypatch.setattr("boxloop.logs.configure_logging", lambda _: None)


def evaluate_as_json(*arguments):
    result = CliRunner().invoke(app, ["evaluate", "model", *arguments, "--json"], catch_exceptions=False)
    return json.loads(result.stdout)


def test_train_on_yolo_then_evaluate_and_predict_in_each_format(shared_trainer, monkeypatch):
    coco = create_shapes_coco(range(3), Path("images"))
    Path("labels.json").write_text(json.dumps(coco))
    dataset = read_coco_dataset(Path("labels.json"), Path("images"))
    images = [OutputImage(each.name, each, Path("images", each.name).read_bytes) for each in dataset.examples]
    write_yolo_dataset(Path("set"), dataset.labels, images)
    assert "Trained on 2 images" in invoke_boxloop("train", "set", "--out", "model")
    monkeypatch.setenv("BOXLOOP_THRESHOLD", "0.02")  # a model with few training steps gives low scores
    check_evaluation_agrees_with_the_coco_evaluator(coco)
    check_each_format_has_the_same_predictions()


def check_evaluation_agrees_with_the_coco_evaluator(coco):
    assert evaluate_as_json("set")["images"] == 1
    report = evaluate_as_json("labels.json", "--images", "images")
    assert list(report["by_class"]) == list(SHAPES)
    assert {entry["threshold"] for entry in report["by_class"].values()} == {0.02}
    assert evaluate_as_json("set/data.yaml", "--split", "all")["ap50"] == pytest.approx(report["ap50"], abs=0.1)

    for image in coco["images"]:
        image["id"] = int(image["id"].split()[1])
    for index, annotation in enumerate(coco["annotations"], 1):
        annotation |= {"id": index, "image_id": int(annotation["image_id"].split()[1]), "area": 1, "iscrowd": 0}
    Path("labels.json").write_text(json.dumps(coco))
    invoke_boxloop("predict", "model", "labels.json", "--images", "images", "--out", "results.json")
    ground_truth = COCO("labels.json")
    evaluator = COCOeval_faster(ground_truth, ground_truth.loadRes("results.json"), "bbox")
    evaluator.run()
    assert report["ap"] > 0
    assert [report["ap"], report["ap50"]] == pytest.approx(100 * evaluator.stats[:2], abs=0.01)

    text = invoke_boxloop("evaluate", "model", "labels.json", "--images", "images", "--out", "report")
    assert "on 3 images with" in text
    assert "True \\ detected" in text
    assert json.loads(Path("report/report.json").read_text()) == report
    assert {path.name[3:] for path in Path("report/worst").iterdir()} <= {"0.jpg", "1.jpg", "2.jpg"}
    assert len(list(Path("report").glob("*.png"))) == 3

    Path("set/data.yaml").write_text("val: images/val\nnames: [a, b, c, d, e]")
    with pytest.raises(BoxloopError, match="Classes are matched by name"):
        evaluate_as_json("set")


def check_each_format_has_the_same_predictions():
    invoke_boxloop("predict", "model", "images", "--out", "coco.json", "--preview", "previews")
    dataset = read_coco_dataset(Path("coco.json"), Path("images"))
    assert dataset.exclusions.notices[0].startswith("3 images are model-labelled")
    expected = {example.name: example.boxes for example in dataset.examples}
    assert all(map(len, expected.values()))
    assert [Image.open(f"previews/{index}.jpg").size for index in range(3)] == [(800, 600)] * 3
    for dataset_format in ("yolo", "voc"):
        invoke_boxloop("predict", "model", "images", "--out", dataset_format, "--format", dataset_format)
        examples = LabeledFiles(Path(dataset_format)).read((), ignore_progress).examples
        assert {example.name for example in examples} == expected.keys()
        for example in examples:
            assert np.array_equal(example.boxes.classes, expected[example.name].classes)
            assert example.boxes.xyxy_px == pytest.approx(expected[example.name].xyxy_px, abs=1)

    options = ["--format", "label-studio", "--image-url", "s3://bucket/photos", "--label-config", "config.xml"]
    labels = "".join(f'<Label value="{name}"/>' for name in SHAPES)
    config = f'<View><Image name="pic" value="$photo"/><RectangleLabels name="bbox" toName="pic">{labels}'
    Path("config.xml").write_text(config + "</RectangleLabels></View>")
    invoke_boxloop("predict", "model", "images", "--out", "tasks.json", *options)
    for task, (name, boxes) in zip(json.loads(Path("tasks.json").read_text()), expected.items(), strict=True):
        assert task["data"] == {"photo": f"s3://bucket/photos/{name}"}
        (prediction,) = task["predictions"]
        assert [(result["from_name"], *result["value"]["rectanglelabels"]) for result in prediction["result"]] == [
            ("bbox", SHAPES[index]) for index in boxes.classes
        ]


@pytest.mark.parametrize(
    ("command", "cause"),
    [
        ("predict set set --out set --format yolo", "set exists and is not empty"),
        ("predict set set --out a.json --preview set", "a new directory as --preview"),
        ("predict set set --out out --format voc --preview out", "Give each its own path"),
        ("predict set set --out a.json --image-url /a", "only to --format label-studio"),
        ("evaluate set set --out set", "set exists and is not empty"),
        ("evaluate set set/a.json", "as --images"),
        ("evaluate set set", "has no boxes to score against"),
        ("train set/a.json --images set --split val --out out", "--split applies only to YOLO and VOC"),
    ],
)
def test_wrong_usage_is_refused_before_any_model_is_loaded(command, cause):
    write_files({"a.png": None, "a.txt": "", "classes.txt": "cat", "a.json": "{}"})
    with pytest.raises(BoxloopError, match=cause):
        invoke_boxloop(*command.split())


@pytest.mark.parametrize("command", ["set", "set set --version 1", "1 --images set", "missing set"])
def test_evaluate_refuses_arguments_that_do_not_fit_its_model(command):
    Path("set").mkdir()
    assert CliRunner().invoke(app, ["evaluate", *command.split()]).exit_code == 2
