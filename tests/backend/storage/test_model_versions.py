import pytest

from boxloop.services.status import read_status
from boxloop.storage import model_versions
from boxloop.storage.data_directory import DataDirectory
from boxloop_model.errors import BoxloopError
from support.fake_model import NoisyModel


def test_a_pinned_version_stays_current_and_is_never_pruned(fake_project, monkeypatch):
    monkeypatch.setattr(model_versions, "MAX_HISTORY_LENGTH", 6)
    monkeypatch.setattr(model_versions, "RECENT_HISTORY_LENGTH", 2)
    store = fake_project.versions
    fake_project.promote(NoisyModel(0.9), 20)
    with pytest.raises(BoxloopError, match=r"no earlier version\. Kept: 1"):
        store.pin(None)
    fake_project.promote(NoisyModel(0.9), 21)
    store.pin(None)
    for task_count in range(22, 30):
        fake_project.promote(NoisyModel(0.9), task_count)
    assert (store.get_current_number(), store.list_numbers()) == (1, [1, 8, 9, 10])
    history = [entry.number for entry in store.read_history()]
    assert (len(history), history[0], history[-2:]) == (6, 1, [9, 10])
    store.unpin()
    assert store.get_current_number() == 1
    assert fake_project.promote(NoisyModel(0.9), 30).number == store.get_current_number()


def test_a_damaged_record_or_pointer_costs_no_other_version(fake_project):
    store = fake_project.versions
    for task_count in (20, 21):
        fake_project.promote(NoisyModel(0.9), task_count)
    (store.get_directory(1) / "version.json").write_text('{"format": 1, "numb')
    (fake_project.context.directory.path / "current").write_text("")
    (fake_project.context.directory.path / "history.json").write_text("{")
    assert store.get_current_number() == 2
    assert fake_project.promote(NoisyModel(0.9), 22).number == store.get_current_number() == 3
    assert store.list_numbers() == [1, 2, 3]
    assert [entry.number for entry in store.read_history()] == [2, 3]
    (status,) = read_status(DataDirectory(fake_project.context.settings), 1).projects
    assert not status.failing
    assert status.warnings[0].startswith("Version 1 is skipped")
