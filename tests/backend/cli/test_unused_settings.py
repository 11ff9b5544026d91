"""Warnings about settings that have no effect on a command."""

from boxloop.cli.unused_settings import check_prediction_settings, check_training_settings
from boxloop.settings import read_settings


def test_unused_settings_are_reported(monkeypatch):
    monkeypatch.delenv("BOXLOOP_OPEN_VOCABULARY")

    def list_names(warnings):
        return {warning.partition("=")[0].removeprefix("BOXLOOP_") for warning in warnings}

    assert check_training_settings(read_settings(), 10, ["default"]) == []
    assert check_prediction_settings(read_settings(), applies_threshold=False) == []
    options = {"detector": "retinanet", "checkpoint": "a", "image_size": 320, "encoder": "b", "threshold": 0.3}
    settings = read_settings(**options, cald_beta=1, device="cpu")
    assert list_names(check_training_settings(settings, 10)) == {"ENCODER", "THRESHOLD"}
    assert list_names(check_training_settings(settings, 10, ["cald"])) == {"ENCODER", "THRESHOLD"}
    assert list_names(check_training_settings(settings, 10, has_teacher=True)) == {"THRESHOLD"}
    assert list_names(check_training_settings(settings, 10, ["random"])) == {"ENCODER", "THRESHOLD", "CALD_BETA"}
    assert list_names(check_prediction_settings(settings, False)) == {name.upper() for name in options}
    assert "THRESHOLD" not in list_names(check_prediction_settings(settings, True))
