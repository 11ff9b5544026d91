"""The order in which Label Studio serves tasks, and the queue predictions that carry it."""

import httpx
from filelock import FileLock

from boxloop.label_studio import client as client_module
from boxloop.pipeline import preemption, rank
from boxloop.pipeline.helper import help_cycle
from boxloop.storage.database import open_database
from boxloop.storage.database.checkpoints import ACQUISITION_HASH, UP_TO_DATE
from boxloop.storage.job_state import Trigger
from boxloop_model.utils.progress import Stage
from support.file_server import run_file_server
from support.images import create_shapes_png
from support.label_studio import PASSWORD, LabelStudioProject


def test_a_project_without_annotations_is_ordered_and_every_tenth_task_is_a_random_sample(client, backend, monkeypatch):
    monkeypatch.setattr(client_module, "PAGE_SIZE", 7)
    project = LabelStudioProject(client)
    task_ids = project.add_tasks_without_images(30)
    backend.update_settings(queue_length=12)
    backend.connect(project)
    status = backend.run_until_idle(project)
    assert (status.model_version, status.tasks["open"], len(status.next_tasks)) == (None, 30, 12)

    served_ids = []
    random_sample_positions = []
    for position in range(1, 21):
        task = project.fetch_next_task()
        assert (task["id"], task["predictions"]) == (status.next_tasks[0].task_id, [])
        served_ids.append(task["id"])
        if status.next_tasks[0].control:
            random_sample_positions.append(position)
        project.skip_task(task["id"])
        status = backend.run_until_idle(project)
    assert served_ids != task_ids[:20]
    assert random_sample_positions == [10, 20]
    assert len(project.list_queue_predictions()) == 30


def test_the_default_order_avoids_duplicates_without_a_model_and_follows_a_change_of_strategy(client, backend):
    project = LabelStudioProject(client)
    for _ in range(3):
        project.add_shapes(range(3))
    backend.update_settings(strategy="default")
    backend.connect(project)
    status = backend.run_until_idle(project)
    assert status.model_version is None
    assert {project.seeds_by_task[task.task_id] for task in status.next_tasks[:3]} == {0, 1, 2}

    for task in status.next_tasks[:2]:
        project.annotate_shapes(task.task_id)
    for strategy in ("default", "cald"):
        backend.update_settings(strategy=strategy)
        status = backend.run_until_idle(project)
        assert (status.ranked, status.failing) == (7, False)
        assert status.next_tasks[0].task_id == project.list_queue_predictions()[0]["task"]


def test_queue_predictions_follow_the_order_and_that_of_an_annotated_task_is_kept(project, backend):
    status = backend.run_until_idle(project)
    predictions = project.list_queue_predictions()
    assert [prediction["task"] for prediction in predictions[:4]] == [task.task_id for task in status.next_tasks]
    # A task that is opened from the Data Manager shows these results.
    assert all(prediction["result"] for prediction in predictions[:4])

    parent = predictions[0]
    project.annotate_shapes(parent["task"], parent_prediction=parent["id"])
    backend.run_until_idle(project)
    predictions_by_id = {prediction["id"]: prediction for prediction in project.list_queue_predictions()}
    kept = predictions_by_id[parent["id"]]
    assert (kept["score"], kept["result"]) == (parent["score"], parent["result"])
    assert predictions_by_id.keys() == {prediction["id"] for prediction in predictions}


def test_deleted_queue_predictions_are_restored_and_a_deleted_database_duplicates_none(project, backend):
    backend.run_until_idle(project)
    project.run_action("delete_tasks_predictions")
    status = backend.run_until_idle(project)
    queued_ids = [prediction["task"] for prediction in project.list_queue_predictions()]
    assert queued_ids == [task.task_id for task in status.next_tasks] != []

    backend.get_directory(project).database_path.unlink()
    assert backend.run_until_idle(project).model_version == status.model_version
    assert len(project.list_queue_predictions()) == 4


def test_predict_ignores_the_urls_in_a_request_and_pending_tasks_are_left_to_the_cycle(project, backend):
    backend.update_settings(queue_length=1)
    backend.run_until_idle(project)
    (unsynced_id,) = project.add_shapes([6])
    unknown_id = 10**9
    with run_file_server({"/a.png": create_shapes_png(0)}) as (url, requests):
        task_ids = (project.task_ids[3], unsynced_id, unknown_id)
        tasks = [{"id": task_id, "data": {"image": f"{url}/a.png"}} for task_id in task_ids]
        body = {"project": project.id, "tasks": tasks}
        results = httpx.post(f"{backend.url}/predict", json=body, auth=("boxloop", PASSWORD)).json()["results"]
    assert requests == []
    assert [bool(result) for result in results] == [True, True, False]

    first_id = backend.run_until_idle(project).next_tasks[0].task_id
    pending_ids = project.task_ids[2:6]
    with open_database(backend.get_directory(project).database_path) as database:
        database.queue.mark_pending(pending_ids)
    backend.run_until_idle(project)
    preannotated_ids = {prediction["task"] for prediction in project.list_queue_predictions() if prediction["result"]}
    assert preannotated_ids >= set(pending_ids)
    assert project.fetch_next_task()["id"] == first_id


def test_a_long_ranking_is_preempted_and_a_helper_job_can_complete_it(project, backend, monkeypatch):
    expected_order = backend.run_until_idle(project).next_tasks
    directory = backend.get_directory(project)
    version_number = directory.versions.get_current_number()
    with open_database(directory.database_path) as database:
        database.checkpoints.clear(ACQUISITION_HASH)
        database.checkpoints.clear(UP_TO_DATE)
        with monkeypatch.context() as patch:
            patch.setattr(preemption, "TIME_SLICE_SECONDS", 0)
            patch.setattr(rank, "MIN_SECONDS", 0)
            patch.setattr(rank, "EARLY_SECONDS", 0)
            backend.run_cycle(project)
        assert database.acquisition.count_with_features(version_number) == 0
        assert Trigger.RESUME in directory.job_state.get_triggers()

        with FileLock(directory.job_state.lock_path):
            directory.job_state.report_progress(Stage.RANKING, 0, 4)
            help_cycle(backend.services, project.id)
        assert database.acquisition.count_with_features(version_number) == 4
    assert backend.run_until_idle(project).next_tasks == expected_order
