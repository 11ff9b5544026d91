"""`boxloop queue` against what Label Studio serves."""

import json

import pytest

from support.processes import invoke_boxloop


def test_the_listing_has_the_order_and_the_confidence_that_label_studio_serves(project, backend):
    backend.update_settings(strategy="default", queue_length=2)
    backend.run_until_idle(project)
    tasks = json.loads(invoke_boxloop("queue", str(project.id), "--json"))
    assert sorted(task["task_id"] for task in tasks) == project.task_ids[2:]
    assert all(task["measure"] == "gain" and task["score"] >= 0 and 0 < task["confidence"] < 1 for task in tasks)

    predictions = project.list_queue_predictions()
    assert [task["task_id"] for task in tasks if task["position"]] == [each["task"] for each in predictions]
    assert {f"{100 * prediction['score']:.2f}" for prediction in predictions} == {"0.00"}
    served_task = project.fetch_next_task()
    (preannotation,) = served_task["predictions"]
    assert served_task["id"] == tasks[0]["task_id"]
    assert preannotation["score"] == pytest.approx(tasks[0]["confidence"], abs=0.001)
