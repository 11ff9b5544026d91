"""`boxloop serve` with a Label Studio that differs from the default in three ways, to start only one instance."""

from pathlib import Path
from urllib.parse import urlsplit

import pytest

from boxloop.cli.demo.servers import find_free_port, run_label_studio
from boxloop.label_studio.client import LabelStudioClient, LabelStudioError
from support.deployment import DOTLESS_LOOPBACK_HOST
from support.label_studio import LOGIN, LabelStudioProject, copy_migrated_database
from support.object_storage import WEED, run_object_storage
from support.processes import invoke_boxloop, read_project_status, run_server, set_boxloop_settings, wait_until

PREDICTION_VALIDATION = {"fflag_feat_utc_210_prediction_validation_15082025": "true"}


@pytest.fixture
def s3_client(label_studio_program, tmp_path, monkeypatch):
    """A client of a Label Studio that keeps uploads in S3 and validates predictions."""
    if not WEED:
        pytest.skip("SeaweedFS is not installed; .ci/run shows how")
    monkeypatch.setenv("AWS_EC2_METADATA_DISABLED", "true")
    port = find_free_port()
    data_directory = tmp_path / "label-studio"
    copy_migrated_database(label_studio_program, data_directory)
    with (
        run_object_storage(tmp_path / "s3") as storage_settings,
        run_label_studio(
            label_studio_program, data_directory, port, LOGIN, tmp_path, **storage_settings, **PREDICTION_VALIDATION
        ),
    ):
        client = LabelStudioClient(f"http://127.0.0.1:{port}", LOGIN.token)
        monkeypatch.setenv("LABEL_STUDIO_URL", client.url)
        monkeypatch.setenv("LABEL_STUDIO_API_KEY", LOGIN.token)
        yield client


def test_s3_uploads_prediction_validation_and_a_refused_webhook(s3_client, model_dir, monkeypatch):
    # With this sync interval and no webhook, only the short polling interval can notice an annotation.
    set_boxloop_settings(
        monkeypatch, sync_seconds=3600, effort=0.05, threshold=0.02, min_labels=2, strategy="confidence"
    )
    project = LabelStudioProject(s3_client)
    task_ids = project.add_shapes(range(4))
    ((tasks, _),) = s3_client.iterate_task_pages(project.id, "id,data")
    assert all(task["data"]["image"].startswith(f"upload/{project.id}/") for task in tasks)

    def wait_until_idle(labeled_task_count):
        def is_idle():
            status = read_project_status(project.id)
            return status.stage == "idle" and status.next_tasks and status.labels_used == labeled_task_count

        wait_until(is_idle, describe_state=lambda: read_project_status(project.id))

    with run_server() as (url, _):
        backend_url = f"http://{DOTLESS_LOOPBACK_HOST}:{urlsplit(url).port}"
        output = invoke_boxloop("connect", project.id, "--backend-url", backend_url)
        assert f"refuses the webhook {backend_url}/webhook" in output
        assert "polls" in output
        assert "is connected" in output
        wait_until_idle(0)
        for task_id in task_ids[:2]:
            project.annotate_shapes(task_id)
        wait_until_idle(2)
        status = read_project_status(project.id)
        task = project.fetch_next_task()

    assert task["id"] == status.next_tasks[0].task_id
    (prediction,) = task["predictions"]
    assert prediction["result"]
    assert prediction["model_version"].startswith("boxloop-")
    assert (status.failures, status.image_errors, project.list_resources("webhooks")) == (0, [], [])
    assert "refuses the webhook" not in Path("serve.log").read_text()

    # The queue's predictions were created without boxes, so these were written by PATCH requests.
    updated = [prediction for prediction in project.list_queue_predictions() if prediction["result"]]
    assert sorted(prediction["task"] for prediction in updated) == task_ids[2:]
    with pytest.raises(LabelStudioError, match="Project is required for prediction validation"):
        s3_client.call("PATCH", f"/api/predictions/{updated[0]['id']}/", json={"result": []})
