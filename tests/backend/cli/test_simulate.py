import json
from pathlib import Path

import pytest

from boxloop.cli.simulate import parse_budgets
from boxloop_model.errors import BoxloopError
from support.images import create_shapes_coco, create_shapes_example
from support.processes import run_boxloop


def write_dataset(directory):
    pool = create_shapes_coco(range(6), directory / "images")
    test_set = create_shapes_coco(range(100, 102), directory / "images")
    test_set["categories"].reverse()
    (directory / "pool.json").write_text(json.dumps(pool))
    (directory / "test.json").write_text(json.dumps(test_set))


def test_simulate_writes_curves_and_a_second_run_reuses_the_rounds(model_dir, monkeypatch):
    monkeypatch.setenv("BOXLOOP_EFFORT", "0.05")
    assert "lacks pool.json" in run_boxloop("simulate", ".", "--out", "out", expected_exit_code=1)
    write_dataset(Path("set"))
    assert "has 6 images" in run_boxloop("simulate", "set", "--out", "out", expected_exit_code=1)

    command = ["simulate", "set", "--strategy", "default", "--strategy", "random", "--budgets", "2,4", "--out", "out"]
    assert "training" in run_boxloop(*command, "--seeds", "1")
    rows = json.loads(Path("out/curves.json").read_text())
    assert [(row["strategy"], row["seed"], row["images"]) for row in rows] == [
        (strategy, 0, image_count) for strategy in ("default", "random") for image_count in (2, 4)
    ]
    for first, second in (rows[:2], rows[2:]):
        selected_indices = first["picked"] + second["picked"]
        assert len(set(selected_indices)) == 4
        assert 0 <= second["ap"] <= second["ap50"] <= 100
        assert second["boxes"] == sum(len(create_shapes_example(index).boxes) for index in selected_indices)
        assert second["boxes"] == second["accepted"] + second["mended"] + second["drawn"] == second["unaided_seconds"]
        assert first["actions"] == first["unaided_actions"] == 2 * first["boxes"]  # the first round has no model
    assert Path("out/curves.png").read_bytes().startswith(b"\x89PNG")

    assert "training" not in run_boxloop(*command, "--seeds", "1")
    assert json.loads(Path("out/curves.json").read_text()) == rows


@pytest.mark.parametrize("text", ["", "10,", "0,10", "20,10", "10,10", "ten", "1.5"])
def test_budgets_must_be_increasing_positive_integers(text):
    assert parse_budgets("10, 20,45") == [10, 20, 45]
    with pytest.raises(BoxloopError, match="--budgets must be"):
        parse_budgets(text)
