"""The pool and the test set that `simulate` reads."""

import json
from pathlib import Path

import pytest

from boxloop.cli.simulate import run_simulation
from boxloop.cli.simulation_data import read_simulation_data
from boxloop.settings import read_settings
from boxloop_model.errors import BoxloopError
from boxloop_model.utils.progress import ignore_progress
from support.coco_files import create_coco_with_root_category_and_truncated_image
from support.dataset_files import write_files
from support.images import (
    SHAPE_LABELS,
)


def test_simulate_excludes_a_truncated_image_and_the_root_category():
    coco = create_coco_with_root_category_and_truncated_image()
    for name in ("pool.json", "test.json"):
        Path(name).write_text(json.dumps(coco))
    data = read_simulation_data(Path(), ignore_progress)
    assert data.pool.labels == data.test.labels == SHAPE_LABELS
    lines = []
    with pytest.raises(BoxloopError, match="has 2 images"):
        run_simulation(read_settings(), Path(), ["random"], "3", 1, Path("out"), lines.append)
    assert [line.partition(": images/1.png")[0] for line in lines] == [
        f"{name}: Left out: image image 1" for name in ("pool.json", "test.json")
    ]


def test_a_single_file_is_split_with_copies_on_one_side():
    write_files(dict.fromkeys(f"{index}.png" for index in range(10)))
    coco = {
        "images": [{"id": index, "file_name": f"{index // 2}.png"} for index in range(20)],
        "categories": [{"id": 1, "name": "cat"}],
        "annotations": [{"image_id": index, "category_id": 1, "bbox": [1, 1, 9, 9]} for index in range(20)],
    }
    Path("labels.json").write_text(json.dumps(coco))
    data = read_simulation_data(Path("labels.json"), ignore_progress, Path("set"))
    assert data.messages == ["Split into a pool of 16 images and a test set of 4."]
    assert {example.name for example in data.pool.examples}.isdisjoint(example.name for example in data.test.examples)


@pytest.mark.parametrize(
    ("splits", "expected_sizes"),
    [("train: a\nval: b", [7, 3]), ("train: [a, b]", [8, 2]), ("train: [a, b]\nval: b", [8, 2])],
)
def test_the_splits_of_a_directory_are_used_if_they_are_disjoint(splits, expected_sizes):
    stems = [f"{'a' if index < 7 else 'b'}/{index}" for index in range(10)]
    labels = {f"{stem}.txt": "0 0.5 0.5 0.2 0.2" for stem in stems}
    write_files(dict.fromkeys(f"{stem}.png" for stem in stems) | labels | {"data.yaml": f"{splits}\nnames: [cat]"})
    data = read_simulation_data(Path("set"), ignore_progress)
    assert [len(data.pool.examples), len(data.test.examples)] == expected_sizes
