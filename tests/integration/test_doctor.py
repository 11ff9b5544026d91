"""`boxloop doctor` names each fault with its remedy."""

import pytest
from filelock import FileLock
from pydantic import SecretStr

from boxloop.cli import doctor as doctor_module
from boxloop.cli.doctor import Doctor
from boxloop.label_studio.queue_scores import compute_queue_score
from boxloop.settings import read_settings
from boxloop.storage.data_directory import DataDirectory, ServerRecord
from boxloop.storage.project_directory import ProjectRecord
from support.label_studio import SHAPES_CONFIG, LabelStudioProject


def get_failures(settings, project_id=None, registry=None):
    """Run the checks, and return the line of each failed one by the check's name."""
    lines = []
    doctor = Doctor(settings, lines.append)
    if registry:
        doctor.registry = registry
    doctor.run(project_id)
    return {line[6:21].strip(): line for line in lines if line.startswith("FAIL")}


@pytest.fixture
def diagnose(backend):
    """A function that returns a project's failed checks, while `backend` is registered as the running server."""

    def get_project_failures(project):
        return get_failures(backend.services.settings, project.id, backend.services.models.registry)

    ServerRecord(url=backend.url).write(backend.data.server_record_path)
    with FileLock(backend.data.server_lock_path):
        yield get_project_failures


def test_each_connection_fault_is_named_with_its_remedy(diagnose, client, backend):
    project = LabelStudioProject(client)
    task_ids = project.add_shapes(range(4))
    assert "boxloop connect" in diagnose(project)["Backend"]
    assert project.list_resources("ml") == project.list_resources("webhooks") == []
    backend.connect(project)
    backend.run_until_idle(project)
    assert diagnose(project) == {}
    tasks = client.call("GET", "/api/tasks/", params={"project": project.id})["tasks"]
    assert len(tasks) == 4
    assert project.fetch_next_task()["id"] == backend.run_until_idle(project).next_tasks[0].task_id

    project.update(sampling="Sequential sampling")
    client.call("PATCH", f"/api/webhooks/{project.list_resources('webhooks')[0]['id']}/", json={"headers": {}})
    (bad_id,) = project.add_tasks([{"image": "/data/upload/0/gone.png"}])
    misranked_prediction = {
        "task": bad_id,
        "model_version": "boxloop",
        "score": compute_queue_score(1, 0) - 0.5,
        "result": [],
    }
    client.call("POST", "/api/predictions/", json=misranked_prediction)
    backend.get_directory(project).job_state.take_triggers()
    failures = diagnose(project)
    assert list(failures) == ["Images", "Webhook", "Settings", "Order"]
    assert f"Task {bad_id}" in failures["Images"]
    assert "task sampling" in failures["Settings"]
    assert str(task_ids[0]) in failures["Order"]

    backend.stop_http_server()
    assert "cannot reach boxloop" in diagnose(project)["Backend"]
    backend.update_settings(redis_url=SecretStr(backend.url.replace("http", "redis")))
    backend.update_settings(label_studio_api_key=SecretStr("0" * 40))
    failures = diagnose(project)
    assert "refused the token" in failures["Label Studio"]
    assert "Redis does not answer" in failures["Redis, workers"]
    backend.update_settings(label_studio_url=backend.url)
    assert "correct LABEL_STUDIO_URL" in diagnose(project)["Label Studio"]


def test_faults_of_the_machine_are_named_with_their_remedy(client, backend, tmp_path, monkeypatch):
    def diagnose_with(**settings):
        return get_failures(backend.services.settings.model_copy(update=settings))

    assert "Set the device to auto or cpu" in diagnose_with(device="cuda:99")["Device"]
    monkeypatch.setattr(doctor_module, "RESERVE_BYTES", 10**18)
    failures = diagnose_with(encoder=str(tmp_path))
    assert "lacks config.json" in failures["Weights"]
    assert "Free space" in failures["Disk"]


def test_local_checks_run_without_a_token_and_report_each_damaged_project(low_step_trainer):
    data = DataDirectory(read_settings())
    record = ProjectRecord(created=1, title="", label_config=SHAPES_CONFIG, connected=True, replaced_settings={})
    for project_id in (1, 2, 3):
        data.get_project(project_id).write_record(record)
    (data.get_project(1).path / "project.json").write_text("{")
    data.get_project(2).database_path.write_bytes(b"not a database" * 100)
    lines = []
    doctor = Doctor(data.settings, lines.append)
    doctor.registry = low_step_trainer
    doctor.run(None)
    machine_report, bad_record_report, bad_database_report, intact_report = "\n".join(lines).split("\n\n")
    assert all(f"ok    {name}" in machine_report for name in ("Disk", "Device", "Weights"))
    assert "FAIL  Label Studio   LABEL_STUDIO_API_KEY is not set" in machine_report
    assert "FAIL  Local state" in bad_record_report
    assert "project.json is damaged" in bad_record_report
    assert "warn  Local state" in bad_database_report
    assert "tasks.sqlite3" in bad_database_report
    assert "ok    Cycles" in intact_report
    assert "FAIL" not in intact_report


def test_an_unexpected_exception_fails_only_its_check(monkeypatch):
    def raise_key_error(_):
        raise KeyError("cuda")

    monkeypatch.setattr(Doctor, "_check_device", raise_key_error)
    failures = get_failures(read_settings())
    assert list(failures) == ["Server", "Device", "Label Studio"]
    assert "KeyError: 'cuda'" in failures["Device"]
