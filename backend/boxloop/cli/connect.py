"""`boxloop connect` and `boxloop disconnect`."""

from boxloop.cli.echo import Echo
from boxloop.cli.formatting import remove_unprintable
from boxloop.label_studio.client import LabelStudioClient
from boxloop.label_studio.label_config import ConfigError
from boxloop.label_studio.projects import list_project_titles
from boxloop.services.connection import Connection, OtherBackendError
from boxloop.settings import Settings
from boxloop.storage.data_directory import DataDirectory
from boxloop_model.errors import BoxloopError


class Connector:
    def __init__(self, settings: Settings, backend_url: str | None, default_port: int, echo: Echo) -> None:
        self._settings = settings
        self._backend_url = backend_url
        self._echo = echo
        self._data = DataDirectory(settings)
        self._client = LabelStudioClient(settings.label_studio_url, settings.token)
        self._default_port = default_port

    def connect_project(self, project_id: int) -> None:
        connection = self._create_connection(project_id)
        server = self._data.get_running_server()
        default_url = server.url if server else f"http://127.0.0.1:{self._default_port}"
        user = self._settings.basic_auth_user
        changes = connection.connect(self._backend_url, default_url, user, self._data.password)
        for line in changes or [f"Project {project_id} is already connected. Nothing changed."]:
            self._echo(line)
        for notice in connection.list_notices():
            self._echo(notice)
        if changes:
            self._echo(f'Project {project_id} is connected. Annotators get its order through "Label All Tasks".')

    def connect_all_projects(self) -> None:
        """Skip the projects without boxes or with another backend. After trying all, raise if any other failed."""
        titles = list_project_titles(self._client)
        failed_ids = []
        skipped_count = 0
        for project_id, title in titles.items():
            self._echo(f"Project {project_id}: {remove_unprintable(title)}")
            try:
                self.connect_project(project_id)
            except (ConfigError, OtherBackendError) as error:
                skipped_count += 1
                self._echo(f"Skipped. {remove_unprintable(str(error))}")
            except BoxloopError as error:
                failed_ids.append(project_id)
                self._echo(f"Failed. {error}")
            self._echo("")
        self._echo(f"{len(titles) - skipped_count - len(failed_ids)} of {len(titles)} projects are connected.")
        if failed_ids:
            id_list = ", ".join(map(str, failed_ids))
            raise BoxloopError(f"These projects failed: {id_list}. Correct the causes above, and run this again.")

    def disconnect_project(self, project_id: int) -> None:
        changes = self._create_connection(project_id).disconnect()
        for line in changes or ["The project is not connected. Nothing changed."]:
            self._echo(line)

    def _create_connection(self, project_id: int) -> Connection:
        return Connection(self._client, self._data.get_project(project_id), self._settings.webhook_secret)
