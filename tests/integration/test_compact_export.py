"""A real project's compact model: in idle time, and in an export. tests/backend/cli/test_compact.py tests ONNX."""

import json
from pathlib import Path
from unittest.mock import Mock

import pytest

from boxloop.cli import export
from boxloop.cli.formatting import format_status
from boxloop.services.status import read_status
from boxloop.storage.job_state import JobStateStore
from boxloop_model.analysis import model_cost
from boxloop_model.detectors.compact import trainer
from boxloop_model.export import onnx_writer
from boxloop_model.export.onnx_conversion import ExportError
from boxloop_model.utils.progress import Stage


@pytest.fixture(autouse=True)
def shorten_training(monkeypatch):
    monkeypatch.setattr(trainer, "MAX_STEP_COUNT", 1)
    monkeypatch.setattr(trainer, "MIN_STEP_COUNT", 4)
    monkeypatch.setattr(model_cost, "TIMED_RUN_COUNT", 1)
    monkeypatch.setattr(onnx_writer, "write_onnx", Mock(side_effect=ExportError("skipped")))


def export_compact(backend, project, name):
    lines = []
    export.export_project(backend.services, project.id, Path(name), False, lines.append, is_compact=True)
    return lines


def test_an_annotator_interrupts_the_idle_training_and_an_export_finishes_and_then_reuses_it(
    backend, project, monkeypatch
):
    directory = backend.get_directory(project)
    backend.run_until_idle(project)
    version_number = directory.versions.get_current_number()
    assert backend.run_until_idle(project).side_jobs == {}  # it has too few labeled tasks
    backend.update_settings(compact_min_labels=2)
    assert backend.run_until_idle(project).side_jobs["compact"].stage == "waiting"

    report_progress = JobStateStore.report_progress

    def annotate_during_training(job_state, stage, done, total):
        report_progress(job_state, stage, done, total)
        if (stage, done) == (Stage.TRAINING, 2):
            directory.job_state.record_activity()

    with monkeypatch.context() as patch:
        patch.setattr(JobStateStore, "report_progress", annotate_during_training)
        patch.setattr("boxloop.pipeline.compact.idle_job.CHECK_SECONDS", 0)
        backend.run_background_jobs()
    status = backend.run_until_idle(project)
    assert (status.side_jobs, status.compact, status.stage) == ({}, None, "idle")

    train_head = Mock(wraps=trainer.train_head)
    monkeypatch.setattr(trainer, "train_head", train_head)
    assert [line.split(" ")[0] for line in export_compact(backend, project, "out")] == ["There", "Wrote"]
    assert train_head.call_args.args[2] == range(2, 3)
    assert json.loads(Path("out/model.json").read_text())["detector"] == "compact"
    assert len(json.loads(Path("out/annotations.json").read_text())["images"]) == 2
    assert f"4 images model-labelled by version {version_number}" in Path("out/README.md").read_text()
    assert directory.versions.get_current_number() == version_number

    compact = backend.get_status(project).compact
    assert compact.student.megabytes < 15 < compact.teacher.megabytes
    assert f"Teacher     version {version_number}: " in "\n".join(format_status(read_status(backend.data, project.id)))
    stored_weights = (directory.path / f"versions/{version_number}-compact/weights.safetensors").read_bytes()
    export_compact(backend, project, "again")
    assert Path("again/weights.safetensors").read_bytes() == stored_weights
    assert backend.get_status(project).compact == compact
    assert not (directory.path / "compact-training").exists()
