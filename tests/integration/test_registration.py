"""Backends that are added in Label Studio's settings page without a login."""

import threading
from contextlib import contextmanager

import httpx
import pytest
from werkzeug import Request, Response
from werkzeug.exceptions import NotFound
from werkzeug.middleware.http_proxy import ProxyMiddleware
from werkzeug.serving import make_server
from werkzeug.utils import redirect

from boxloop.services.connection import get_anonymous_version
from boxloop.storage.job_state import Trigger
from boxloop.storage.project_directory import ProjectRecord
from support.label_studio import PASSWORD, SHAPES_CONFIG, LabelStudioProject
from support.processes import wait_until


@contextmanager
def serve_wsgi(application):
    server = make_server("127.0.0.1", 0, application, threaded=True)
    threading.Thread(target=server.serve_forever, args=(0.05,), daemon=True).start()
    try:
        yield f"http://127.0.0.1:{server.port}"
    finally:
        server.shutdown()
        server.server_close()


def wait_until_authenticated(backend, project):
    """Return Label Studio's ML backend once its /setup call carries the login. Each listing causes such a call."""
    anonymous_version = get_anonymous_version(backend.get_directory(project))

    def get_authenticated_backend():
        wait_until(lambda: all(thread.name != "backend-registrar" for thread in threading.enumerate()), 60)
        (ml_backend,) = project.list_resources("ml")
        return ml_backend if ml_backend["model_version"] != anonymous_version else None

    return wait_until(get_authenticated_backend, 60)


def test_a_backend_behind_a_proxy_gets_the_login_and_keeps_its_title(client, backend):
    project = LabelStudioProject(client)
    project.add_shapes(range(3))
    job_state = backend.get_directory(project).job_state
    proxy = ProxyMiddleware(NotFound(), {"/boxloop/": {"target": backend.url, "remove_prefix": True}})  # rewrites Host
    with serve_wsgi(proxy) as proxy_url:
        url = f"{proxy_url}/boxloop"
        assert httpx.get(f"{url}/versions").status_code == 401
        client.call("POST", "/api/ml/", json={"project": project.id, "url": url, "title": "Mein Modell <1>"})
        ml_backend = wait_until_authenticated(backend, project)
        assert (ml_backend["url"], ml_backend["state"], ml_backend["basic_auth_user"]) == (url, "CO", "boxloop")
        assert job_state.get_triggers()

        status = backend.run_until_idle(project)
        fields = project.get_fields()
        assert (fields["sampling"], fields["model_version"]) == ("Uncertainty sampling", "Mein Modell <1>")
        assert project.fetch_next_task()["id"] == status.next_tasks[0].task_id

        job_state.take_triggers()
        project.annotate_shapes(status.next_tasks[0].task_id)
        client.call("POST", f"/api/ml/{ml_backend['id']}/train")
        wait_until(lambda: set(job_state.get_triggers()) == {Trigger.EVENT, Trigger.TRAINING}, 60)

        (change,) = backend.connect(project)
        assert "interactive mode" in change
        assert backend.connect(project) == []


@pytest.mark.parametrize("password", [None, "ignored by 0.2.2 on loopback"])
def test_a_backend_that_0_2_2_adopted_gets_the_login_through_its_first_cycle(password, client, backend, monkeypatch):
    project = LabelStudioProject(client)
    project_directory = backend.get_directory(project)
    login = {"auth_method": "BASIC_AUTH", "basic_auth_user": "user", "basic_auth_pass": password} if password else {}
    with monkeypatch.context() as patch:
        patch.setattr("boxloop.server.registration.BackendRegistrar.schedule_check", lambda *_: None)
        client.call("POST", "/api/ml/", json={"project": project.id, "url": backend.url, **login})
    created = client.get_project(project.id).created
    project_directory.write_record(
        ProjectRecord(created=created, title="", label_config=SHAPES_CONFIG, connected=True, replaced_settings={})
    )
    state = backend.create_connection(project).reconcile()
    assert state.error is None
    assert project_directory.read_record().connected
    ml_backend = wait_until_authenticated(backend, project)
    assert (ml_backend["state"], ml_backend["basic_auth_user"]) == ("CO", "boxloop")


@pytest.mark.parametrize("behavior", ["copies the version name", "redirects"])
def test_another_server_never_gets_the_password(behavior, client, backend, caplog):
    project = LabelStudioProject(client)
    passwords = []

    @Request.application
    def handle_request(request):
        passwords.append(request.authorization and request.authorization.password)
        if behavior == "redirects":
            request.get_data()
            return redirect(backend.url + request.path, 307)
        return Response(f'{{"model_version": "{get_anonymous_version(backend.get_directory(project))}"}}')

    with serve_wsgi(handle_request) as url:
        client.call("POST", "/api/ml/", json={"project": project.id, "url": url})
        httpx.post(f"{backend.url}/setup", json={"project": project.id, "schema": SHAPES_CONFIG}).raise_for_status()
        wait_until(lambda: "do not reach this server" in caplog.text, 60)
        project.list_resources("ml")
    assert any(passwords)
    assert PASSWORD not in passwords
    assert passwords[-1] is None  # the challenge is not left in use
    assert project.id not in backend.data.list_project_ids()
