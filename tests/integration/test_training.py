"""When a project trains, on which annotations, and what serves if training fails."""

from dataclasses import replace
from unittest.mock import Mock

from boxloop.storage.job_state import Trigger
from boxloop_model.detectors.quick.heads import dense_training
from boxloop_model.detectors.quick.heads.dense_loss import compute_dense_loss
from boxloop_model.detectors.quick.model import QuickModel
from boxloop_model.errors import TrainingError, WeightsError
from support.images import create_shapes_example
from support.label_studio import STAR_CONFIG
from support.processes import wait_until


def get_empty_fingerprints(project, task_ids):
    """Return the fingerprints that these tasks have with an annotation without boxes."""
    examples = [create_shapes_example(project.seeds_by_task[task_id]) for task_id in task_ids]
    return {replace(example, boxes=example.boxes[:0]).fingerprint for example in examples}


def test_the_training_set_follows_edits_and_deletions_and_ignores_skips(project, backend, client):
    first_id, second_id, empty_id, skipped_id, twice_annotated_id, _ = project.task_ids

    def assert_trained_on(with_boxes, without_boxes):
        expected = project.get_true_fingerprints(with_boxes) | get_empty_fingerprints(project, without_boxes)
        assert backend.get_trained_fingerprints(project) == expected

    status = backend.run_until_idle(project)
    assert status.labels_used == 2
    assert_trained_on(with_boxes=[first_id, second_id], without_boxes=[])
    assert backend.run_until_idle(project).model_version == status.model_version

    project.submit_annotation(empty_id, [])
    project.annotate_shapes(skipped_id, was_cancelled=True)
    ground_truth = project.annotate_shapes(twice_annotated_id, ground_truth=True)
    project.submit_annotation(twice_annotated_id, [])
    backend.run_until_idle(project)
    assert_trained_on(with_boxes=[first_id, second_id, twice_annotated_id], without_boxes=[empty_id])

    client.call("PATCH", f"/api/annotations/{project.annotations[0]['id']}/", json={"result": []})
    client.call("DELETE", f"/api/annotations/{ground_truth['id']}/")
    client.call("DELETE", f"/api/tasks/{empty_id}/")
    backend.run_until_idle(project)
    assert_trained_on(with_boxes=[second_id], without_boxes=[first_id, twice_annotated_id])

    project.run_action("delete_tasks_annotations")
    status = backend.run_until_idle(project)
    assert (status.model_version, status.tasks["open"]) == (None, 5)
    assert not any(prediction["result"] for prediction in project.list_queue_predictions())


def test_each_annotation_gets_a_preliminary_model_and_interrupts_the_full_training(project, backend, monkeypatch):
    def run_cycle_and_assert(is_preliminary, task_count):
        backend.run_cycle(project)
        version = backend.get_directory(project).versions.get_current()
        assert (version.is_preliminary, len(version.task_ids)) == (is_preliminary, task_count)
        assert not backend.get_status(project).failing

    def annotate_during_step(*arguments):
        project.annotate_shapes(project.task_ids[3])
        wait_until(backend.get_directory(project).job_state.get_triggers)
        return compute_dense_loss(*arguments)

    backend.reuses_first_models = False
    run_cycle_and_assert(is_preliminary=True, task_count=2)
    assert project.fetch_next_task()["predictions"]
    project.annotate_shapes(project.task_ids[2])
    run_cycle_and_assert(is_preliminary=True, task_count=3)
    with monkeypatch.context() as patch:
        compute_loss = Mock(side_effect=annotate_during_step)
        patch.setattr(dense_training, "compute_dense_loss", compute_loss)
        run_cycle_and_assert(is_preliminary=True, task_count=3)
    assert compute_loss.call_count == 1
    run_cycle_and_assert(is_preliminary=True, task_count=4)
    run_cycle_and_assert(is_preliminary=False, task_count=4)


def test_start_training_ignores_the_minimum_and_reports_when_nothing_is_new(project, backend, client):
    backend.update_settings(min_labels=5)
    status = backend.run_until_idle(project)
    assert status.model_version is None
    assert "starts at 5" in status.note
    backend_id = project.list_resources("ml")[0]["id"]

    def start_training():
        client.call("POST", f"/api/ml/{backend_id}/train", json={})
        assert Trigger.TRAINING in backend.get_directory(project).job_state.get_triggers()
        return backend.run_until_idle(project)

    model_version = start_training().model_version
    assert model_version
    status = start_training()
    assert status.model_version == model_version
    assert "nothing new" in status.note
    assert client.call("GET", f"/api/ml/{backend_id}/versions")["versions"][0] == model_version


def test_a_failed_save_keeps_the_current_model_and_damaged_weights_are_replaced(project, backend, monkeypatch):
    def save_partially(_model, directory):
        directory.mkdir()
        (directory / "model.json").write_text("{")
        raise OSError(28, "No space left on device")

    model_version = backend.run_until_idle(project).model_version
    project.annotate_shapes(project.task_ids[2])
    with monkeypatch.context() as patch:
        patch.setattr(QuickModel, "save", save_partially)
        status = backend.run_until_idle(project)
    assert (status.model_version, status.failing) == (model_version, True)
    assert "No space" in status.last_error
    assert project.fetch_next_task()["predictions"][0]["model_version"] == model_version
    status = backend.run_until_idle(project)
    assert (status.labels_used, status.failing) == (3, False)

    versions = backend.get_directory(project).versions
    (versions.get_directory(versions.get_current_number()) / "weights.safetensors").write_bytes(b"damaged")
    backend.clear_model_cache()
    backend.update_settings(keep_versions=2)
    assert backend.run_until_idle(project).model_version != status.model_version
    assert len(versions.list_numbers()) == 2


def test_the_current_model_still_ranks_if_training_for_a_new_class_fails(project, backend, monkeypatch):
    backend.update_settings(strategy="default")
    model_version = backend.run_until_idle(project).model_version
    project.update(label_config=STAR_CONFIG)
    monkeypatch.setattr(
        backend.services.models.registry.quick_trainer, "update", Mock(side_effect=TrainingError("injected"))
    )
    status = backend.run_until_idle(project)
    assert (status.model_version, status.last_error, status.ranked) == (model_version, "injected", 4)


def test_missing_weights_are_reported_and_an_order_is_still_published(project, backend, monkeypatch):
    backend.reuses_first_models = False
    trainer = backend.services.models.registry.quick_trainer
    monkeypatch.setattr(trainer, "_get_feature_store", Mock(side_effect=WeightsError("no weights")))
    status = backend.run_until_idle(project)
    assert (status.last_error, status.failing, len(status.next_tasks)) == ("no weights", True, 4)
