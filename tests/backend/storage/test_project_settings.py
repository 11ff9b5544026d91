"""Settings are checked when they are set, and are never fatal or silently ignored when they are read."""

from pathlib import Path

import pytest

from boxloop.services.status import read_status
from boxloop.settings import read_settings
from boxloop.storage.data_directory import DataDirectory
from boxloop_model.errors import BoxloopError
from support.fake_project import create_project_directory
from support.processes import run_boxloop

TINY_DETECTOR = Path(__file__).parents[2] / "fixtures" / "release-0.2.2" / "full-model"


@pytest.fixture
def data():
    create_project_directory(1, task_count=1)
    return DataDirectory(read_settings())


def test_a_detector_directory_is_stored_absolute_and_is_never_fatal_when_read(data, tmp_path):
    (directory := Path("mymodel")).mkdir()
    (directory / "config.json").write_text('{"model_type": "detr"}')
    (directory / "model.safetensors").symlink_to(TINY_DETECTOR / "weights.safetensors")
    data.get_project(1).update_settings(detector="mymodel")
    directory.rename("moved")
    assert read_status(data, None).projects[0].detector == str(tmp_path / "mymodel")

    data.get_project(1).settings_path.write_text('{"detector": "mymodel", "strategy": "uninstalled:Plugin"}')
    assert read_status(data, None).projects[0].strategy == "uninstalled:Plugin"
    assert "detector auto" in run_boxloop("set", 1, "--reset")


@pytest.mark.parametrize(
    ("changes", "cause"),
    [
        ({"detector": "model.onnx"}, "no detector 'model.onnx'"),
        ({"detector": "./missing/model"}, "no detector"),
        ({"detector": "no/such-model"}, "could not be downloaded"),
        ({"detector": "facebook/dinov2-small"}, "is a dinov2 model"),
        ({"detector": "."}, "lacks config.json"),
        ({"strategy": "best"}, "no strategy 'best'"),
    ],
)
def test_an_unusable_value_is_refused_when_it_is_set(data, changes, cause):
    Path("model.onnx").touch()
    with pytest.raises(BoxloopError, match=cause):
        data.get_project(1).update_settings(**changes)
    assert not data.get_project(1).settings_path.exists()


def test_a_setting_without_effect_is_named(data, monkeypatch):
    monkeypatch.setenv("BOXLOOP_TRESHOLD", "0.5")
    monkeypatch.setenv("BOXLOOP_IMAGE_SIZE", "320")
    output = run_boxloop("set", 1, "--detector", "quick")
    assert (
        "BOXLOOP_TRESHOLD is no setting of boxloop and has no effect. The nearest name is BOXLOOP_THRESHOLD" in output
    )
    assert "BOXLOOP_IMAGE_SIZE has no effect on the detector quick" in output
