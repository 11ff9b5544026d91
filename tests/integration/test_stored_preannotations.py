"""The pre-annotations that Label Studio stores follow every input that they depend on."""

from unittest.mock import Mock

import pytest

from boxloop.pipeline import publish
from boxloop.storage.database import open_database
from boxloop_model.errors import WeightsError
from support.label_studio import SHAPES_CONFIG, LabelStudioProject


@pytest.fixture
def project(client, backend):
    """Seven tasks, of which two are labeled. Only two of the others are in the published order."""
    project = LabelStudioProject(client)
    project.add_shapes(range(7))
    backend.update_settings(min_labels=5)
    backend.connect(project)
    backend.run_until_idle(project)
    backend.update_settings(queue_length=2, min_labels=2)
    for task_id in project.task_ids[:2]:
        project.annotate_shapes(task_id)
    backend.run_until_idle(project)
    return project


def get_queue_results(project):
    """Return the regions of each unlabeled task's queue prediction, by task id."""
    predictions = project.list_queue_predictions()
    return {each["task"]: each["result"] for each in predictions if each["task"] in project.task_ids[2:]}


def test_a_rollback_and_a_threshold_reach_every_task_of_a_paused_project(project, backend, monkeypatch):
    project_directory = backend.get_directory(project)
    newer_results = get_queue_results(project)
    project_directory.update_settings(paused=True)
    project_directory.pin_version(1)
    backend.run_until_idle(project)
    results = get_queue_results(project)
    assert all(results[task_id] != newer_results[task_id] for task_id in project.task_ids[2:])
    with open_database(project_directory.database_path) as database:
        assert [queued.version_number for queued in database.queue.list_head(100)] == [1] * 5

    with monkeypatch.context() as patch:
        patch.setattr(
            publish, "write_queue_prediction", lambda *_: pytest.fail("an up-to-date prediction was rewritten")
        )
        project_directory.update_settings(strategy="random")
        assert not backend.run_until_idle(project).failing

    task = project.fetch_next_task()
    assert task["predictions"][0]["result"] == results[task["id"]] != []
    project_directory.update_settings(threshold=1.0)
    reopened = project.fetch_next_task()
    assert (reopened["id"], reopened["predictions"][0]["result"]) == (task["id"], [])
    backend.run_until_idle(project)
    assert not any(get_queue_results(project).values())

    project.update(label_config=SHAPES_CONFIG.replace('name="label"', 'name="label" model_score_threshold="0.02"'))
    assert project.fetch_next_task()["predictions"][0]["result"] == results[task["id"]]


def test_a_model_that_cannot_be_loaded_leaves_its_preannotations(project, backend, monkeypatch):
    results = get_queue_results(project)
    monkeypatch.setattr(
        backend.services.models.registry.quick_trainer,
        "_get_feature_store",
        Mock(side_effect=WeightsError("the hub is down")),
    )
    backend.clear_model_cache()
    backend.get_directory(project).update_settings(strategy="random")
    status = backend.run_until_idle(project)
    assert status.failing
    assert "the hub is down" in status.last_error
    assert all(results.values())
    assert get_queue_results(project) == results
