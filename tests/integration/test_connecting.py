"""`boxloop connect` and `boxloop disconnect`, and how a cycle repairs a connection."""

from typing import NamedTuple
from unittest.mock import Mock

import pytest
from filelock import FileLock

from boxloop.cli.connect import Connector
from boxloop.cli.demo.servers import find_free_port, run_label_studio
from boxloop.cli.doctor import Doctor
from boxloop.label_studio import projects
from boxloop.label_studio.client import LabelStudioClient, LabelStudioError
from boxloop.services.connection import SETTING_DISPLAY_NAMES
from boxloop.settings import read_settings
from boxloop.storage.data_directory import ServerRecord
from boxloop_model.errors import BoxloopError
from support.deployment import DOTLESS_LOOPBACK_HOST
from support.file_server import run_file_server
from support.label_studio import LOGIN, PASSWORD, SHAPES_CONFIG, LabelStudioProject, copy_database
from support.processes import invoke_boxloop, run_boxloop, run_server, wait_until

CHOICES_CONFIG = """<View><Image name="image" value="$image"/>
<Choices name="kind" toName="image"><Choice value="cat"/></Choices></View>"""


class ConnectionSnapshot(NamedTuple):
    """Everything in Label Studio that connecting can change."""

    settings: dict
    ml_backends: list
    webhooks: list


def read_connection_snapshot(project):
    fields = project.get_fields()
    return ConnectionSnapshot(
        {name: fields[name] or None for name in SETTING_DISPLAY_NAMES},
        [(each["id"], each["url"], each["title"]) for each in project.list_resources("ml")],
        [(each["id"], each["url"], each["updated_at"]) for each in project.list_resources("webhooks")],
    )


def assert_no_backend_or_webhook(project):
    assert project.list_resources("ml") == project.list_resources("webhooks") == []


def fail_once(monkeypatch, client, path_prefix):
    """Make the next write under `path_prefix` raise after Label Studio has applied it."""
    call = client.call
    errors = [LabelStudioError("injected", 500)]

    def call_and_fail(method, path, **options):
        result = call(method, path, **options)
        if method != "GET" and path.startswith(path_prefix) and errors:
            raise errors.pop()
        return result

    monkeypatch.setattr(client, "call", call_and_fail)


@pytest.mark.parametrize("shows_predictions", [True, False])
def test_connecting_twice_changes_nothing_and_disconnecting_restores(shows_predictions, client, backend, monkeypatch):
    monkeypatch.setenv("BASIC_AUTH_PASS", PASSWORD)  # the command must send the password that `backend` accepts
    project = LabelStudioProject(client, sampling="Uniform sampling", evaluate_predictions_automatically=True)
    project.add_tasks([{"data": {"image": "x"}, "predictions": [{"model_version": "imported", "result": []}]}])
    project.update(show_collab_predictions=shows_predictions)
    client.call("POST", "/api/webhooks/", json={"project": project.id, "url": f"{backend.url}/of-the-user"})
    before = read_connection_snapshot(project)
    assert before.settings["model_version"] == ("imported" if shows_predictions else None)

    output = invoke_boxloop("connect", project.id, "--backend-url", backend.url + "/")
    assert "Uniform sampling -> Uncertainty sampling" in output
    assert "Added the backend" in output
    assert "webhook" in output
    connected = read_connection_snapshot(project)
    assert list(connected.settings.values()) == ["Uncertainty sampling", True, "boxloop", None]
    assert (len(connected.ml_backends), len(connected.webhooks)) == (1, 2)

    assert "Nothing changed" in invoke_boxloop("connect", project.id)
    backend.run_until_idle(project)
    assert read_connection_snapshot(project) == connected

    assert "Uncertainty sampling -> Uniform sampling" in invoke_boxloop("disconnect", project.id)
    assert not backend.run_until_idle(project).connected
    assert read_connection_snapshot(project) == before
    assert "Nothing changed" in invoke_boxloop("disconnect", project.id)


def test_a_refused_webhook_is_recorded_once_and_cleared_by_an_accepted_address(client, backend, monkeypatch):
    project = LabelStudioProject(client)
    connection = backend.create_connection(project)
    backend.connect(project)
    dotless_url = backend.url.replace("127.0.0.1", DOTLESS_LOOPBACK_HOST)
    connection.connect(dotless_url, backend.url, "boxloop", PASSWORD)
    (notice,) = connection.list_notices()
    assert f"refuses the webhook {dotless_url}/webhook" in notice
    assert "a name with a dot" in notice
    assert project.list_resources("webhooks") == []

    call_spy = Mock(wraps=backend.services.client.call)
    monkeypatch.setattr(backend.services.client, "call", call_spy)
    assert connection.reconcile().error is None
    assert {call.args[0] for call in call_spy.call_args_list} == {"GET"}
    assert connection.list_notices() == [notice]

    assert "Added a webhook for events." in connection.connect(backend.url, backend.url, "boxloop", PASSWORD)
    assert backend.get_directory(project).read_record().webhook_error is None
    assert len(project.list_resources("webhooks")) == 1


@pytest.mark.parametrize("failing_path", ["/api/ml/", "/api/projects/", "/api/webhooks/"])
def test_a_failed_connect_rolls_back_every_change(failing_path, client, backend, monkeypatch):
    """Label Studio applies the request, but its response is an error, as after a gateway timeout."""
    project = LabelStudioProject(client, sampling="Uniform sampling", evaluate_predictions_automatically=True)
    before = read_connection_snapshot(project)
    fail_once(monkeypatch, backend.services.client, failing_path)
    with pytest.raises(LabelStudioError, match="injected"):
        backend.connect(project)
    assert read_connection_snapshot(project) == before
    record = backend.get_directory(project).read_record()
    assert record is None or (record.connected, record.replaced_settings) == (False, {})


def test_a_failed_change_of_address_keeps_the_previous_connection(client, backend, monkeypatch):
    project = LabelStudioProject(client)
    backend.connect(project)
    before = read_connection_snapshot(project)
    fail_once(monkeypatch, backend.services.client, "/api/webhooks/")
    with pytest.raises(LabelStudioError, match="injected"):
        backend.create_connection(project).connect(
            backend.url.replace("127.0.0.1", "localhost"), backend.url, "boxloop", PASSWORD
        )
    after = read_connection_snapshot(project)
    assert (after.settings, after.ml_backends) == (before.settings, before.ml_backends)
    assert backend.connect(project) == []


def test_connect_names_the_tags_that_are_ignored(client, backend):
    project = LabelStudioProject(
        client, SHAPES_CONFIG.replace("</View>", '<TextArea name="note" toName="image"/></View>')
    )
    output = invoke_boxloop("connect", project.id, "--backend-url", backend.url)
    assert 'does not learn or predict these tags: TextArea "note".' in output


def test_changed_settings_are_repaired_and_reconnecting_restores_a_removed_backend(client, backend):
    project = LabelStudioProject(client)
    backend.connect(project)
    connected = read_connection_snapshot(project).settings
    project.update(sampling="Uniform sampling", show_collab_predictions=False)
    backend.run_until_idle(project)
    assert read_connection_snapshot(project).settings == connected
    client.call("DELETE", f"/api/ml/{project.list_resources('ml')[0]['id']}")
    assert not backend.run_until_idle(project).connected
    backend.connect(project)
    settings, backends, webhooks = read_connection_snapshot(project)
    assert (settings, len(backends), len(webhooks)) == (connected, 1, 1)
    backend.create_connection(project).disconnect()
    assert project.get_fields()["sampling"] == "Sequential sampling"


def test_a_config_without_boxes_is_refused_by_connect_and_by_setup(client, backend):
    project = LabelStudioProject(client, CHOICES_CONFIG)
    with pytest.raises(BoxloopError, match=r"has Choices, Image.*RectangleLabels"):
        backend.connect(project)
    with pytest.raises(LabelStudioError, match=r"has Choices, Image.*RectangleLabels"):
        client.call("POST", "/api/ml/", json={"project": project.id, "url": backend.url})
    assert_no_backend_or_webhook(project)


def test_each_connect_error_names_its_remedy_and_changes_nothing(client, monkeypatch):
    project = LabelStudioProject(client)
    before = read_connection_snapshot(project)
    with run_file_server({}) as (other_server_url, _):
        assert "boxloop serve" in run_boxloop(
            "connect", project.id, "--backend-url", other_server_url, expected_exit_code=1
        )
    assert "has no project 99999" in run_boxloop("connect", 99999, expected_exit_code=1)
    for wrong_token in ("f" * 40, "not.a.jwt"):
        monkeypatch.setenv("LABEL_STUDIO_API_KEY", wrong_token)
        output = run_boxloop("connect", project.id, expected_exit_code=1)
        assert "refused the token" in output
        assert wrong_token not in output
    assert read_connection_snapshot(project) == before


def test_a_password_protects_the_backend_and_events_still_arrive(client, model_dir, monkeypatch):
    project = LabelStudioProject(client)
    monkeypatch.setenv("BASIC_AUTH_PASS", "right")
    monkeypatch.setenv("BOXLOOP_SYNC_SECONDS", "3600")
    with run_server():
        monkeypatch.setenv("BASIC_AUTH_PASS", "wrong")
        assert "password is wrong" in run_boxloop("connect", project.id, expected_exit_code=1)
        monkeypatch.setenv("BASIC_AUTH_PASS", "right")
        invoke_boxloop("connect", project.id)
        wait_until(lambda: "idle" in invoke_boxloop("status"))
        project.add_shapes(range(2))
        wait_until(lambda: "2 unlabeled" in invoke_boxloop("status"), 60)


def test_a_label_studio_that_blocks_private_addresses_is_left_without_a_backend(
    client, label_studio_server, backend, tmp_path, monkeypatch
):
    project = LabelStudioProject(client)
    connected_project = LabelStudioProject(client)
    backend.connect(connected_project)
    client.call("DELETE", f"/api/webhooks/{connected_project.list_resources('webhooks')[0]['id']}/")
    data_directory = tmp_path / "label-studio"
    copy_database(label_studio_server.data_directory, data_directory)
    port = find_free_port()
    with run_label_studio(
        label_studio_server.program, data_directory, port, LOGIN, tmp_path, SSRF_PROTECTION_ENABLED="true"
    ):
        project.client = LabelStudioClient(f"http://127.0.0.1:{port}", LOGIN.token)
        monkeypatch.setenv("LABEL_STUDIO_URL", project.client.url)
        output = run_boxloop("connect", project.id, "--backend-url", backend.url, expected_exit_code=1)
        assert "ML_BLOCK_LOCAL_IP=false and SSRF_PROTECTION_ENABLED=false" in output
        ServerRecord(url=backend.url).write(backend.data.server_record_path)
        assert "SSRF_PROTECTION_ENABLED=false). boxloop polls" in invoke_boxloop("connect", connected_project.id)
        lines = []
        doctor = Doctor(read_settings(), lines.append)
        doctor.detectors = backend.services.models.registry
        with FileLock(backend.data.server_lock_path):
            doctor.run(connected_project.id)
            assert any(line.startswith("warn  Webhook") and "polls" in line for line in lines)
            assert [line for line in lines if line.startswith("FAIL")] == []
            doctor.run(project.id)
            assert lines[-1].startswith("FAIL  Backend")
            assert "ML_BLOCK_LOCAL_IP=false" in lines[-1]
        assert_no_backend_or_webhook(project)
    output = run_boxloop("connect", project.id, expected_exit_code=1)
    assert f"does not answer at {project.client.url}" in output
    assert "container" in output


def test_a_personal_token_is_renewed_when_its_access_token_is_refused(client, personal_token):
    project = LabelStudioProject(client)
    personal_client = LabelStudioClient(client.url, personal_token)
    assert personal_client.get_project(project.id).id == project.id
    personal_client._access_token = personal_client._access_token[:-4] + "AAAA"
    assert personal_client.get_project(project.id).id == project.id


def test_connect_all_skips_unsuitable_projects_and_reports_failures(client, backend, monkeypatch):
    first, unsuitable, last = (
        LabelStudioProject(client, config) for config in (SHAPES_CONFIG, CHOICES_CONFIG, SHAPES_CONFIG)
    )

    def list_own_titles(client):
        """The other projects of the shared Label Studio belong to other tests."""
        return {key: title for key, title in projects.list_project_titles(client).items() if key >= first.id}

    monkeypatch.setattr(projects, "PROJECT_PAGE_SIZE", last.id - 1)
    monkeypatch.setattr("boxloop.cli.connect.list_project_titles", list_own_titles)
    with pytest.raises(BoxloopError, match=f"These projects failed: {first.id}, {last.id}"):
        Connector(read_settings(), None, find_free_port(), print).connect_all_projects()
    output = invoke_boxloop("connect", "--all", "--backend-url", backend.url)
    assert f"Project {unsuitable.id}: Test\nSkipped. The label config has" in output
    assert output.endswith("2 of 3 projects are connected.\n")
    assert [len(project.list_resources("ml")) for project in (first, unsuitable, last)] == [1, 0, 1]
