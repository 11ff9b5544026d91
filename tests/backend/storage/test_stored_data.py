"""What earlier releases stored still opens."""

import json
import shutil
import sqlite3
from contextlib import closing
from pathlib import Path

import pytest
from safetensors.numpy import load_file

import boxloop_model
from boxloop.pipeline.dataset import load_dataset, split_dataset
from boxloop.pipeline.snapshot import open_snapshot
from boxloop.pipeline.train import iterate_warm_starts
from boxloop.pipeline.training_plan import plan_training
from boxloop.services.container import Services
from boxloop.services.status import read_status
from boxloop.settings import read_settings
from boxloop.storage.audit_report import AuditReport
from boxloop.storage.data_directory import DataDirectory
from boxloop.storage.database import open_database
from boxloop.storage.database.checkpoints import QUERY_HASH
from boxloop.storage.input_hashes import compute_query_hashes
from boxloop_model.detectors import create_trainer
from boxloop_model.detectors.settings import DetectorSettings
from boxloop_model.errors import BoxloopError
from boxloop_model.utils.cache import NoCache
from boxloop_model.utils.progress import Stage, ignore_progress
from support.images import create_shapes_example

FIXTURES = Path(__file__).parents[2] / "fixtures"
RELEASE = FIXTURES / "release-0.2.2"
EXPECTED = json.loads((RELEASE / "expected.json").read_text())
VERSION = {"format": 1, "number": 3, "created_at": "2027-01-04T10:00:00Z", "stamp": "a", "task_ids": [1, 2]}
VERSION |= {"control_task_ids": [2], "boxes": 7, "dropped_boxes": 0, "training_seconds": 4.5}


def test_a_database_and_a_version_in_the_first_format():
    data = DataDirectory(read_settings())
    project_directory = data.get_project(1)
    project_directory.versions.get_directory(3).mkdir(parents=True)
    (project_directory.versions.get_directory(3) / "version.json").write_text(json.dumps(VERSION))
    (project_directory.path / "current").write_text("3")
    with closing(sqlite3.connect(project_directory.database_path)) as database, database:
        database.executescript((FIXTURES / "schema-1.sql").read_text())
        columns = "id, state, lot, row_id, generation, rank, control, sources"
        database.execute(f"INSERT INTO tasks ({columns}) VALUES (5, 'open', 1, 9, 2, 0, 1, '[]')")
    (status,) = read_status(data, 1).projects
    assert (status.labels_used, status.model_detector, status.held) == (2, "quick", False)
    assert [(task.task_id, task.control) for task in status.next_tasks] == [(5, True)]
    assert [(entry.number, entry.labeled_task_count) for entry in project_directory.versions.read_history()] == [(3, 2)]

    with closing(sqlite3.connect(project_directory.database_path)) as database:
        database.execute("PRAGMA user_version = 99")
    with pytest.raises(BoxloopError, match="newer boxloop"), open_database(project_directory.database_path):
        pass


def assert_contains(actual, expected):
    """Assert that `actual` has every key and value of `expected`. A later release may add keys."""
    if isinstance(expected, dict):
        for key, value in expected.items():
            assert_contains(actual[key], value)
    elif isinstance(expected, list):
        for actual_item, expected_item in zip(actual, expected, strict=True):
            assert_contains(actual_item, expected_item)
    else:
        assert actual == expected


@pytest.fixture
def released_data(model_dir, monkeypatch):
    shutil.copytree(RELEASE / "data", model_dir, dirs_exist_ok=True)
    monkeypatch.setenv("LABEL_STUDIO_API_KEY", "unused")
    return DataDirectory(read_settings(effort=0.25))


def test_status_history_settings_and_audit_of_release_0_2_2(released_data):
    project_directory = released_data.get_project(1)
    assert_contains(read_status(released_data, 1).model_dump(mode="json"), EXPECTED["status"])
    assert_contains(
        [entry.model_dump(mode="json") for entry in project_directory.versions.read_history()], EXPECTED["history"]
    )
    records = {
        "project.json": project_directory.read_record(),
        "choices.json": project_directory.read_settings(),
        "audit.json": AuditReport.read(project_directory.audit_path),
        "versions/2/version.json": project_directory.versions.get_current(),
    }
    for name, record in records.items():
        stored = json.loads((RELEASE / "data/projects/1" / name).read_text())
        assert_contains(record.model_dump(mode="json", by_alias=True), stored)
    assert released_data.password == json.loads((RELEASE / "data/installation.json").read_text())["password"]


def test_task_database_and_validation_split_of_release_0_2_2(released_data):
    with open_snapshot(Services(released_data.settings), 1, ignore_progress, sync_first=False) as (context, images):
        train_set, validation_set, _ = split_dataset(load_dataset(context, images), context.versions)
        assert train_set.task_ids == EXPECTED["train_task_ids"]
        assert validation_set.task_ids == EXPECTED["validation_task_ids"]
        assert [counts._asdict() for counts in context.database.tasks.list_corrections()] == EXPECTED["corrections"]
        assert {
            str(task_id): score for task_id, score in context.database.acquisition.get_similarities().items()
        } == EXPECTED["similarities"]
        queries = context.directory.read_settings().similarity_queries
        assert context.database.checkpoints.get(QUERY_HASH) in compute_query_hashes(queries)
        for task_id, sums in EXPECTED["assessment_sums"].items():
            (arrays,) = context.database.acquisition.get_features(int(task_id))
            assert {name: array.astype(float).sum() for name, array in arrays.items()} == pytest.approx(sums)


@pytest.mark.parametrize("directory", EXPECTED["predictions"])
def test_models_of_release_0_2_2_predict_the_same_boxes(directory, monkeypatch):
    monkeypatch.setattr("torch.cpu.get_capabilities", dict)  # the expected values are from float32
    model = boxloop_model.load(RELEASE / directory, device="cpu")
    detections = model.predict(RELEASE / "unseen.jpg", threshold=0 if directory == "full-model" else None)
    assert detections
    for detection, (label, score, xyxy_px) in zip(detections, EXPECTED["predictions"][directory], strict=True):
        assert detection.label == label
        assert detection.score == pytest.approx(score, abs=0.01)
        assert detection.xyxy_px == pytest.approx(xyxy_px, abs=0.5)


@pytest.mark.parametrize("directory", ["data/projects/1/versions/3", "full-model"])
def test_models_of_release_0_2_2_keep_every_stored_key_and_tensor(directory, tmp_path):
    create_trainer(DetectorSettings(), NoCache()).load(RELEASE / directory).save(tmp_path)
    stored_metadata = json.loads((RELEASE / directory / "model.json").read_text())
    assert_contains(json.loads((tmp_path / "model.json").read_text()), stored_metadata)
    saved_tensors = load_file(tmp_path / "weights.safetensors")
    for name, stored_tensor in load_file(RELEASE / directory / "weights.safetensors").items():
        assert (saved_tensors[name] == stored_tensor).all(), name


def test_an_upgrade_from_release_0_2_2_trains_nothing_and_a_new_annotation_is_a_warm_start(released_data):
    versions = released_data.get_project(1).versions
    versions.pin(3)
    versions.unpin()
    services = Services(released_data.settings)
    with open_snapshot(services, 1, ignore_progress, sync_first=False) as (context, images):
        dataset = load_dataset(context, images)
        assert plan_training(context, dataset, True, lambda: False, is_forced=False).runs == ()

        def stop_at_encoding(stage, done, total):
            raise InterruptedError(stage, total)

        train_set = split_dataset(dataset, versions).train_set
        warm_starts = iterate_warm_starts(versions, services.models)
        examples = [*train_set.examples, create_shapes_example(100)]
        with pytest.raises(InterruptedError) as interruption:
            services.models.registry.train(context.config.labels, examples, warm_starts, stop_at_encoding)
    assert interruption.value.args == (Stage.ENCODING, 1)  # from scratch, it would encode every image
