"""When the compact model trains. tests/integration/test_compact_export.py runs the training."""

import threading
from datetime import UTC, datetime
from unittest.mock import Mock

import pytest
from filelock import FileLock

from boxloop.pipeline.challenger import promote_challenger
from boxloop.pipeline.compact import idle_job
from boxloop.pipeline.compact.training import CompactTraining, compute_config_hash
from boxloop.pipeline.dataset import split_dataset
from boxloop.pipeline.preemption import PreemptedError
from boxloop.services.validation import compute_model_score
from boxloop.storage.compact_store import CompactPlan, CompactRecord, CompactStore, CompactSummary, ModelMeasurements
from boxloop.storage.job_state import BackgroundJob, Trigger
from boxloop_model.utils.progress import ignore_progress
from support.fake_model import NoisyModel
from support.fake_project import create_dataset, create_project_directory


@pytest.fixture
def project(fake_project):
    fake_project.promote(NoisyModel(0.9), task_count=50)
    return fake_project


def is_requested(project):
    idle_job.request_compact_if_due(project.context)
    return bool(project.context.directory.get_background_state(BackgroundJob.COMPACT).take_triggers())


def store_compact_model(project, student_recall=0.5, validation_examples=()):
    teacher = project.versions.get_current()
    store = CompactStore(project.context.directory)
    plan = CompactPlan(
        teacher=teacher,
        config_hash=compute_config_hash(project.context),
        task_ids=teacher.task_ids,
        annotation_hash="",
        box_count=1,
        unlabeled_task_ids=[],
    )
    store.start_plan(plan)
    student = NoisyModel(student_recall, name="compact")
    store.save_result(student)

    def measure(model):
        score = compute_model_score(model, validation_examples, ignore_progress, False, compares_masks=False)
        return ModelMeasurements(score=score, megabytes=1, latency_ms=1)

    summary = CompactSummary(
        teacher_version=teacher.number,
        trained_at=datetime.now(UTC),
        labels_used=1,
        unlabeled_images=0,
        student=measure(student),
        teacher=measure(project.models.load_version(project.versions, teacher.number)),
    )
    store.finish_plan(CompactRecord(plan=plan, summary=summary))
    return store.read_record()


@pytest.mark.parametrize(
    ("student_recall", "detector", "expected_detector"),
    [(1.0, "auto", "compact"), (0.3, "auto", "quick"), (1.0, "quick", "quick")],
)
def test_auto_serves_a_compact_model_that_beats_its_teacher(
    fake_project, student_recall, detector, expected_detector, monkeypatch
):
    project = fake_project
    project.promote(NoisyModel(0.6))
    project.update_settings(detector=detector)
    project.models.registry.region_trainer = Mock(train=lambda model, *_: model)
    dataset = create_dataset(300)
    validation_examples = split_dataset(dataset, project.versions).validation_set.examples
    monkeypatch.setattr(idle_job, "load_dataset", lambda *_: dataset)
    monkeypatch.setattr(
        CompactTraining, "start", lambda *_: store_compact_model(project, student_recall, validation_examples)
    )
    idle_job.train_compact_when_idle(project.context, Mock(), project.models)
    promote_challenger(project.context, project.models, dataset)
    assert project.versions.get_current().detector == expected_detector


@pytest.mark.parametrize(
    "prevent",
    [
        lambda project: project.update_settings(compact_training=False),
        lambda project: project.update_settings(compact_min_labels=51),
        lambda project: project.context.directory.update_settings(paused=True),
        lambda project: project.versions.pin(1),
        lambda project: create_project_directory(2, 1).job_state.record_activity(),
        lambda project: create_project_directory(2, 1).job_state.add_trigger(Trigger.EVENT),
        lambda project: project.context.directory.get_background_state(BackgroundJob.AUDIT).add_trigger(Trigger.EVENT),
        lambda project: project.context.directory.get_background_state(BackgroundJob.COMPACT).finish("failed", 1),
    ],
    ids=["off", "few labels", "paused", "pinned", "annotator", "other cycle", "audit", "failure"],
)
def test_what_prevents_the_training(project, prevent):
    assert is_requested(project)
    prevent(project)
    assert not is_requested(project)


def test_a_stored_model_outlives_its_teacher_and_is_renewed_after_a_fifth_more_tasks(project):
    store_compact_model(project)
    for task_count in range(51, 60):
        project.promote(NoisyModel(0.9), task_count)
        assert not is_requested(project)
    assert project.versions.get(1) is None
    project.promote(NoisyModel(0.9), 60)
    assert is_requested(project)
    store_compact_model(project)
    assert [path.name for path in project.context.directory.path.glob("versions/*-compact")] == ["11-compact"]
    assert not is_requested(project)


def test_the_job_sleeps_during_a_cycle_and_ends_for_a_long_one_or_an_export(project, monkeypatch):
    job_state = project.context.directory.job_state

    def report_progress():
        idle_job._IdleProgress(project.context)("training", 0, 1)

    job_state.add_trigger(Trigger.EVENT)
    threading.Timer(0.3, job_state.take_triggers).start()
    report_progress()
    assert not job_state.get_triggers()

    with FileLock(CompactStore(project.context.directory).export_lock_path), pytest.raises(PreemptedError):
        report_progress()
    monkeypatch.setattr(idle_job, "MAX_PAUSE_SECONDS", 0.1)
    job_state.add_trigger(Trigger.EVENT)
    with pytest.raises(PreemptedError):
        report_progress()
