"""Each Label Studio project has its own model, even if it takes over the id of another."""

from support.label_studio import LabelStudioProject


def test_a_model_serves_only_its_own_project(project, backend, client):
    other_project = LabelStudioProject(client)
    other_project.add_shapes([0])
    backend.connect(other_project)
    model_version = backend.run_until_idle(project).model_version
    assert backend.run_until_idle(other_project).model_version is None
    assert other_project.fetch_next_task()["predictions"] == []
    assert project.fetch_next_task()["predictions"][0]["model_version"] == model_version

    client.call("DELETE", f"/api/projects/{other_project.id}/")
    status = backend.run_until_idle(other_project)
    assert not status.connected
    assert "has no project" in status.note


def test_a_reused_project_id_starts_without_a_model_and_the_previous_data_is_archived(project, backend):
    backend.run_until_idle(project)
    directory = backend.get_directory(project)
    directory.write_record(directory.read_record().model_copy(update={"created": 1}))
    assert project.list_resources("ml")[0]["model_version"].startswith("boxloop-0-")
    backend.update_settings(min_labels=5)
    assert backend.run_until_idle(project).model_version is None
    assert list(directory.path.parent.glob(f"{project.id}-replaced-*/versions/1"))
