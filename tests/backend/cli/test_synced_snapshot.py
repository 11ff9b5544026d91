import pytest

from boxloop.cli.synced_snapshot import open_synced_snapshot
from boxloop.services.container import Services
from boxloop.settings import read_settings
from boxloop_model.errors import BoxloopError
from boxloop_model.utils.progress import ignore_progress
from support.fake_project import create_project_directory
from support.processes import invoke_boxloop


def test_without_an_api_token_only_a_download_fails(monkeypatch):
    monkeypatch.delenv("LABEL_STUDIO_API_KEY", raising=False)
    create_project_directory(1, task_count=1)
    output = invoke_boxloop("review", 1)
    assert "those of the last cycle. LABEL_STUDIO_API_KEY is not set" in output
    assert "Nothing to review" in output

    with open_synced_snapshot(Services(read_settings()), 1, ignore_progress) as (snapshot, _):
        task = snapshot.context.database.tasks.get(1)
        with pytest.raises(BoxloopError, match="LABEL_STUDIO_API_KEY is not set"):
            snapshot.images.get_images(task)
