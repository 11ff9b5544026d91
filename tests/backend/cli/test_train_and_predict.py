"""The `train` and `predict` commands."""

import json
from pathlib import Path

import pytest
from typer.testing import CliRunner

from boxloop.cli import app
from boxloop.cli.demo.samples import SHAPES
from boxloop.cli.predict import predict_on_files
from boxloop.cli.train import train_on_files
from boxloop.settings import read_settings
from boxloop_model.data.coco import read_coco_dataset
from boxloop_model.errors import BoxloopError
from support.coco_files import create_coco_with_root_category_and_truncated_image
from support.image_files import write_image
from support.images import (
    SHAPE_LABELS,
    create_shapes_coco,
)
from support.processes import run_boxloop
from support.regions import GEOMETRY, IMAGE_SIZE, IMAGE_TAG, RECTANGLE_TAG, create_result


def test_train_and_predict_on_coco_files(model_dir, monkeypatch):
    monkeypatch.setenv("BOXLOOP_EFFORT", "0.25")
    coco = create_shapes_coco(range(3), Path("images"))
    Path("labels.json").write_text(json.dumps(coco))
    assert "is not a model" in run_boxloop(
        "train", "labels.json", "--images", "images", "--out", "images", expected_exit_code=1
    )
    assert "Trained on 3 images" in run_boxloop("train", "labels.json", "--images", "images", "--out", "model")

    coco["categories"].reverse()
    Path("labels.json").write_text(json.dumps(coco))
    run_boxloop("predict", "model", "labels.json", "--images", "images", "--out", "results.json")
    results = json.loads(Path("results.json").read_text())
    for annotation in coco["annotations"]:
        predicted_bboxes = [
            result["bbox"]
            for result in results
            if result["image_id"] == annotation["image_id"] and result["category_id"] == annotation["category_id"]
        ]
        assert pytest.approx(annotation["bbox"], abs=15) in predicted_bboxes

    Path("images/broken.jpg").write_bytes(b"no image")
    assert "broken.jpg" in run_boxloop("predict", "model", "images", "--out", "all.json", expected_exit_code=1)
    dataset = read_coco_dataset(Path("all.json"), Path("images"))
    assert [label.name for label in dataset.labels] == list(SHAPES)
    assert len(dataset.examples) == 3
    assert all(len(example.boxes) for example in dataset.examples)


def test_train_and_predict_exclude_a_truncated_image_and_the_root_category(model_dir):
    coco = create_coco_with_root_category_and_truncated_image()
    names = [label.name for label in SHAPE_LABELS]
    Path("model").mkdir()
    Path("model/model.json").write_text('{"detector": "quick"}')
    Path("model/README.md").write_text("My notes")
    labels_file = Path("model/labels.json")
    labels_file.write_text(json.dumps(coco))
    settings = read_settings(effort=0.05)
    lines = []

    train_on_files(settings, labels_file, Path("images"), Path("model"), lines.append)
    assert "1.png: the image is damaged" in lines[0]
    assert lines[2].startswith("Trained on 2 images")
    assert lines[1] == f"Classes ({len(names)}): {', '.join(map(repr, names))}"
    assert [label["name"] for label in json.loads(Path("model/model.json").read_text())["labels"]] == names
    assert Path("model/README.md").read_text() == "My notes"

    error_count = predict_on_files(settings, Path("model"), labels_file, Path("images"), Path("results.json"), print)
    assert error_count == 1
    assert {row["image_id"] for row in json.loads(Path("results.json").read_text())} == {"image 0", "image 2"}
    assert predict_on_files(settings, Path("model"), Path("images"), None, Path("all.json"), print) == 1
    assert [image["file_name"] for image in json.loads(Path("all.json").read_text())["images"]] == ["0.png", "2.png"]


@pytest.mark.parametrize(
    ("options", "cause"),
    [
        ({"checkpoint": "missing.safetensors"}, "applies only to faster-rcnn"),
        ({"checkpoint": "a", "full_from": 2, "device": "cpu"}, "trains quick only"),
        ({"checkpoint": "a", "detector": "owner/model"}, "trains owner/model"),
        ({"image_size": 320, "detector": "quick"}, "BOXLOOP_IMAGE_SIZE=320"),
        ({"image_size": 320, "detector": "ssd"}, "BOXLOOP_IMAGE_SIZE=320"),
    ],
)
def test_train_refuses_an_unused_checkpoint_or_image_size(options, cause):
    Path("labels.json").write_text(json.dumps(create_shapes_coco(range(2), Path("images"))))
    with pytest.raises(BoxloopError, match=cause):
        train_on_files(read_settings(**options), Path("labels.json"), Path("images"), Path("model"), print)
    assert not Path("model").exists()


@pytest.mark.parametrize(
    ("name", "text", "cause"),
    [
        ("model.onnx", "", "model.onnx would not match"),
        ("version.json", "{}", "version.json would not match"),
        ("labels.json", '["cat"]', "labels.json would not match"),
        ("README.md", "# Box detector, version 3\n", "README.md would not match"),
        ("model.json", '{"format": "layers-model"}', "is not a model"),
    ],
)
def test_train_leaves_an_export_a_version_or_a_foreign_model_unchanged(name, text, cause):
    files = {"model.json": '{"detector": "quick"}', name: text}
    Path("out").mkdir()
    for file_name, content in files.items():
        Path("out", file_name).write_text(content)
    with pytest.raises(BoxloopError, match=cause):
        train_on_files(read_settings(), Path("unread.json"), Path(), Path("out"), print)
    assert {path.name: path.read_text() for path in Path("out").iterdir()} == files


def test_predict_refuses_images_with_a_directory():
    with pytest.raises(BoxloopError, match="Remove --images"):
        predict_on_files(read_settings(), Path(), Path(), Path(), Path("out.json"), print)


def write_export_with_two_choices_controls():
    """Write an export in which either of the controls "kind" and "occluded" could hold the class."""
    write_image("images/a.png", IMAGE_SIZE)
    results = [
        create_result("box", "rectangle", GEOMETRY),
        create_result("kind", "choices", {"choices": ["crate"]}),
        create_result("occluded", "choices", {"choices": ["partly"]}),
    ]
    Path("export.json").write_text(json.dumps([{"data": {"image": "a.png"}, "annotations": [{"result": results}]}]))


def test_train_reads_an_export_with_the_given_label_config(monkeypatch):
    monkeypatch.setattr("boxloop.logs.configure_logging", lambda _: None)
    write_export_with_two_choices_controls()
    choices_tag = '<Choices name="kind" toName="image" perRegion="true"><Choice value="crate"/></Choices>'
    Path("config.xml").write_text(f"<View>{IMAGE_TAG}{RECTANGLE_TAG}{choices_tag}</View>", "utf-8-sig")
    # An unused checkpoint ends the command after the data set is read and before any training.
    command = ["train", "export.json", "--images", "images", "--out", "model", "--detector", "quick"]
    command += ["--checkpoint", "unused"]
    assert "as --label-config" in str(CliRunner().invoke(app, command).exception)
    result = CliRunner().invoke(app, [*command, "--label-config", "config.xml"])
    assert "The checkpoint 'unused' applies only to" in str(result.exception)


@pytest.mark.parametrize(
    ("annotation_json", "config_content", "cause"),
    [
        ("{}", b"<View/>", "applies only to a Label Studio JSON export"),
        ("[]", "<View/>".encode("utf-16"), "config.xml is not UTF-8"),
        ("[]", b"<View>", "not valid XML"),
    ],
)
def test_train_refuses_an_unusable_label_config(annotation_json, config_content, cause):
    Path("labels.json").write_text(annotation_json)
    Path("config.xml").write_bytes(config_content)
    with pytest.raises(BoxloopError, match=cause):
        train_on_files(read_settings(), Path("labels.json"), Path(), Path("model"), print, Path("config.xml"))
