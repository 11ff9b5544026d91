import json
import subprocess
import sys
from pathlib import Path

import pytest

import boxloop_model
from boxloop_model.errors import BoxloopError
from support.fake_project import create_project_directory
from support.processes import invoke_boxloop
from support.ultralytics_graphs import draw_rectangles, write_color_detector


def test_train_starts_from_an_onnx_file_and_then_from_its_own_output(model_dir):
    draw_rectangles(0)[0].save("photo.png")
    Path("labels.json").write_text(
        json.dumps({"images": [], "annotations": [], "categories": [{"id": 1, "name": "blue"}]})
    )
    command = ["train", "labels.json", "--images", ".", "--out", "model", "--init"]
    for source in (write_color_detector(Path("best.onnx")), "model"):
        assert "The initial model detects 'blue'." in invoke_boxloop(*command, source)
        assert [detection.label for detection in boxloop_model.load("model").predict("photo.png")] == ["blue"]

    assert "takes boxes from its initial model" in invoke_boxloop("export", "model", "--out", "export")
    assert [detection.label for detection in boxloop_model.load("export").predict("photo.png")] == ["blue"]
    with pytest.raises(BoxloopError, match="only to the detectors auto and quick"):
        invoke_boxloop(*command, "best.onnx", "--detector", "ssd")


def test_a_pickle_is_refused_without_importing_torch():
    create_project_directory(1, task_count=1)
    command = [sys.executable, "-X", "importtime", "-m", "boxloop", "set", "1", "--init", "best.pt"]
    error_output = subprocess.run(command, capture_output=True, text=True).stderr
    assert "yolo export model=best.pt format=onnx" in error_output
    assert " torch\n" not in error_output
