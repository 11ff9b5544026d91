"""The routes of the ML backend protocol, without Label Studio."""

import pytest

from boxloop.storage.job_state import Trigger
from support.flask_app import SETUP_BODY, create_client


def test_without_a_model_setup_names_version_0_and_predictions_are_empty(data):
    client = create_client(data)
    assert client.get("/health").json == {"status": "UP"}
    assert client.post("/setup", json=SETUP_BODY).json["model_version"].startswith("boxloop-0-")
    assert client.post("/predict", json=SETUP_BODY | {"tasks": [{"id": 1}, {"id": 2}]}).json == {"results": [[], []]}
    assert client.get("/versions").json == {"versions": []}


@pytest.mark.parametrize(
    ("event", "expected_triggers"),
    [
        ({"action": "ANNOTATION_CREATED", "project": {"id": 4}}, [Trigger.EVENT]),
        ({"action": "ANNOTATIONS_DELETED"}, [Trigger.EVENT]),
        ({"action": "START_TRAINING", "project": {"id": 4}}, [Trigger.TRAINING]),
        ({"action": "ANNOTATION_CREATED", "project": {"id": 5}}, []),
    ],
)
def test_a_webhook_event_only_adds_a_trigger(data, event, expected_triggers):
    assert create_client(data).post("/webhook", json=event).status_code == 200
    assert list(data.get_project(4).job_state.get_triggers()) == expected_triggers
    assert data.list_project_ids() == [4]


def test_damaged_projects_do_not_fail_requests_that_cover_all_projects(data):
    intact_project = data.get_project(4)
    for project_id in (1, 2, 3):
        data.get_project(project_id).write_record(intact_project.read_record())
    (data.get_project(1).path / "project.json").write_text("{")
    data.get_project(2).database_path.write_bytes(b"not a database" * 100)
    data.get_project(3).job_state.directory.write_text("a file instead of the directory")
    intact_project.versions.get_directory(2).mkdir(parents=True)
    client = create_client(data)
    assert client.post("/webhook", json={"action": "ANNOTATIONS_DELETED"}).status_code == 200
    assert Trigger.EVENT in intact_project.job_state.get_triggers()
    assert client.get("/versions").json == {"versions": [intact_project.versions.format_name(2)]}
    metrics = client.get("/metrics").text
    assert 'boxloop_failing{project="4"} 0.0' in metrics
    assert 'boxloop_failing{project="1"} 1.0' in metrics
