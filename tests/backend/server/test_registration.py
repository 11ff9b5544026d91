"""The scheduling of the checks that anonymous /setup calls cause. The checks themselves need Label Studio."""

import threading
import time
from types import SimpleNamespace

from boxloop.server import registration
from support.flask_app import ANONYMOUS, SETUP_BODY, create_authenticator, create_client
from support.processes import wait_until


def test_anonymous_setup_reveals_nothing_and_causes_a_bounded_number_of_checks(data, monkeypatch):
    checked_ids = []
    is_released = threading.Event()

    def check_project(_, project_directory):
        checked_ids.append(project_directory.id)
        is_released.wait(60)

    monkeypatch.setattr(registration.BackendRegistrar, "_check_project", check_project)
    monkeypatch.setattr(registration, "DEBOUNCE_SECONDS", 0)
    data.get_project(4).versions.set_current(7)
    client = create_client(data)

    def get_version(project_id, headers):
        return client.post("/setup", json=SETUP_BODY | {"project": project_id}, headers=headers).json["model_version"]

    anonymous_version = get_version(4, ANONYMOUS)
    assert anonymous_version.startswith("boxloop-anonymous-")
    wait_until(lambda: checked_ids, 60)
    assert {get_version(project_id, ANONYMOUS) for project_id in [5, 5, *range(5, 100)]} == {anonymous_version}
    is_released.set()
    wait_until(lambda: all(thread.name != "backend-registrar" for thread in threading.enumerate()), 60)
    assert checked_ids == list(range(4, 5 + registration.MAX_PENDING_PROJECTS))
    assert data.list_project_ids() == [4]
    assert data.get_project(4).job_state.get_triggers() == {}
    assert get_version(4, {}).startswith("boxloop-7-")


def test_a_check_waits_until_the_setup_calls_of_its_project_have_ended(data, monkeypatch):
    events = []
    registrar = registration.BackendRegistrar(data, create_authenticator())

    def sleep(_):
        events.append("delay")
        if len(events) == 1:
            registrar.schedule_check(4)

    monkeypatch.setattr(registration, "time", SimpleNamespace(monotonic=time.monotonic, sleep=sleep))
    monkeypatch.setattr(registrar, "_check_project", lambda _: events.append("check"))
    registrar.schedule_check(4)
    wait_until(lambda: "check" in events, 60)
    assert events == ["delay", "delay", "check"]
