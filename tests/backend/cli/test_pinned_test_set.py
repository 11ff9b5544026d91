import json
from pathlib import Path

import pytest

from boxloop.cli.demo.project import create_label_config
from boxloop.cli.demo.samples import SHAPES
from boxloop.services.status import read_status
from boxloop.settings import read_settings
from boxloop.storage.data_directory import DataDirectory
from boxloop.storage.initial_model import InitialModelStore
from boxloop.storage.pinned_test_set import PinnedTestSetStore
from boxloop_model.data.dataset import Label
from boxloop_model.errors import BoxloopError
from support.fake_project import create_project_directory
from support.images import create_shapes_coco
from support.processes import invoke_boxloop
from support.ultralytics_graphs import COLOR_NAMES, write_color_detector


def pin_tasks(task_ranges):
    invoke_boxloop("set", 1, f"--test-tasks={task_ranges}")


def test_ranges_select_the_tasks_of_the_project_and_none_clears_them():
    store = PinnedTestSetStore(create_project_directory(1, task_count=9))
    pin_tasks("2, 4-5 5 8-999999999999")
    assert store.read().task_ids == [2, 4, 5, 8, 9]
    pin_tasks("none")
    assert store.read().task_ids == []


@pytest.mark.parametrize("task_ranges", ["", "5-2", "1-", "x", "-1", "3,10", "20-30", "9" * 30])
def test_wrong_ranges_keep_the_previous_test_set(task_ranges):
    store = PinnedTestSetStore(create_project_directory(1, task_count=9))
    pin_tasks("1")
    with pytest.raises(BoxloopError, match=r"Give task ids|has no task"):
        pin_tasks(task_ranges)
    assert store.read().task_ids == [1]


@pytest.mark.parametrize(
    ("wrong_option", "message"),
    [
        ("--threshold=7", "cannot be set"),
        ("--strategy=unknown", "unknown"),
        ("--test-tasks=99", "has no task"),
        ("--init=best.pt", "is a pickle"),
    ],
)
def test_one_wrong_option_of_set_stores_none_of_the_others(wrong_option, message):
    directory = create_project_directory(1, task_count=9, label_config=create_label_config(COLOR_NAMES))
    source = write_color_detector(Path("best.onnx"))
    with pytest.raises(BoxloopError, match=message):
        invoke_boxloop("set", 1, "--init", source, "--test-tasks", "1", "--pause", wrong_option)
    assert InitialModelStore(directory).read_pointer() is None
    assert PinnedTestSetStore(directory).read().task_ids == []
    assert not directory.read_settings().paused


def test_status_counts_pinned_images_without_reading_their_boxes():
    directory = create_project_directory(1, task_count=1, label_config=create_label_config(SHAPES))
    store = PinnedTestSetStore(directory)
    labels = [Label(name) for name in SHAPES]
    for seeds in ([0], [1, 2]):
        Path("test.json").write_text(json.dumps(create_shapes_coco(seeds, Path("images"))))
        invoke_boxloop("set", 1, "--test-file", "test.json", "--images", "images")
        assert len(store.read_examples(store.read(), labels)) == len(seeds)
    [annotation_path] = directory.path.glob("test-images/*.json")
    annotation_path.unlink()

    assert read_status(DataDirectory(read_settings()), 1).projects[0].test_set_size == 2
    with pytest.raises(BoxloopError, match="Pin the test set again"):
        store.read_examples(store.read(), labels)
