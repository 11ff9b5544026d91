"""`--shape` on files: `train`, `predict`, `evaluate` and `load`, with the real segmenter."""

import json
from pathlib import Path

import numpy as np
import pytest
from typer.testing import CliRunner

import boxloop_model
from boxloop.cli import app
from boxloop.cli.demo.project import create_label_config
from boxloop.cli.demo.samples import SAMPLE_SIZE, SHAPES
from boxloop.cli.labeled_files import LabeledFiles
from boxloop.label_studio.label_config import parse_config
from boxloop.label_studio.results.regions import write_regions
from boxloop_model.data.coco import to_coco_file
from boxloop_model.data.outlined_boxes import OutlinedBoxes, list_outlines
from boxloop_model.data.outlines import Mask, compute_mask_iou
from boxloop_model.data.shapes import Shape
from boxloop_model.utils.progress import ignore_progress
from support.images import SHAPE_LABELS, create_shapes_png
from support.outlines import create_outlined_shapes, select_low_threshold
from support.processes import invoke_boxloop
from support.regions import IMAGE_SOURCE


def write_images(seeds):
    Path("images").mkdir()
    for seed in seeds:
        Path(f"images/{seed}.png").write_bytes(create_shapes_png(seed))


def read_files(path, shape):
    return LabeledFiles(Path(path), Path("images"), shape=shape).read((), ignore_progress)


def test_a_polygon_model_is_trained_saved_scored_and_loaded(model_dir, low_step_trainer, monkeypatch):
    monkeypatch.setenv("BOXLOOP_EFFORT", "0.05")
    write_images([0, 1])
    fields = {"width": SAMPLE_SIZE[0], "height": SAMPLE_SIZE[1]}
    entries = [(fields | {"file_name": f"{seed}.png"}, create_outlined_shapes(seed)) for seed in (0, 1)]
    coco = to_coco_file("", SHAPE_LABELS, entries)
    coco["annotations"].append(coco["annotations"][-1] | {"segmentation": [[1, 1, 9, 9]]})
    Path("labels.json").write_text(json.dumps(coco))
    labels = ["labels.json", "--images", "images"]

    output = invoke_boxloop("train", *labels, "--out", "model", "--shape", "polygon")
    assert "Left out 1 regions whose outline is malformed" in output
    assert "again in image 2." in output

    threshold = select_low_threshold(low_step_trainer.load(Path("model")), 1)
    monkeypatch.setenv("BOXLOOP_THRESHOLD", str(threshold))
    invoke_boxloop("predict", "model", "images", "--out", "predicted.json", "--preview", "preview")
    written = read_files("predicted.json", Shape.POLYGON).examples[1].boxes
    detection = boxloop_model.load("model").predict("images/1.png", threshold)[0]
    assert list_outlines(written)[0].to_pixels(SAMPLE_SIZE) == pytest.approx(np.array(detection.points_px), abs=0.01)
    mask = Mask.from_bitmap(detection.to_mask(), SAMPLE_SIZE)
    assert max(compute_mask_iou(mask, each) for each in list_outlines(entries[1][1])) > 0.85

    Path("labels.json").write_text(json.dumps(to_coco_file("", SHAPE_LABELS, entries[1:])))
    report = json.loads(CliRunner().invoke(app, ["evaluate", "model", *labels, "--json"]).stdout)
    assert report["segmentation"]["ap50"] >= 0.9 * report["ap50"] > 50

    low_step_trainer.train(SHAPE_LABELS, []).save(Path("model"))
    assert sorted(path.name for path in Path("model").iterdir()) == ["model.json", "weights.safetensors"]
    assert "shape" not in json.loads(Path("model/model.json").read_text())["labels"][0]


def test_a_label_studio_export_gives_its_masks_and_names_the_task_of_a_malformed_one():
    write_images([1])
    boxes = create_outlined_shapes(1)
    config = parse_config(create_label_config(SHAPES, Shape.MASK))
    results = write_regions(boxes, config.bindings, IMAGE_SOURCE, SAMPLE_SIZE, "a")
    results.append(results[0] | {"id": "b", "original_width": 9})
    task = {"id": 7, "data": {"image": "/data/upload/1/1.png"}, "annotations": [{"result": results}]}
    Path("export.json").write_text(json.dumps([task]))
    dataset = read_files("export.json", Shape.MASK)
    assert list_outlines(dataset.examples[0].boxes) == list_outlines(boxes)
    assert dataset.exclusions.format_lines()[-1] == "Draw the unreadable regions again in task 7."
    rotated = read_files("export.json", Shape.ROTATED).examples[0].boxes
    assert isinstance(rotated, OutlinedBoxes)
    assert {outline.shape for outline in list_outlines(rotated)} == {Shape.ROTATED}
