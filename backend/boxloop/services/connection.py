"""Connects a Label Studio project to boxloop, repairs the connection, and disconnects it.

A connection consists of an ML backend, a webhook and four project settings in Label Studio, and of the project's
record in the data directory.
"""

import logging
import re
from dataclasses import dataclass
from functools import partial
from xml.sax.saxutils import quoteattr

from filelock import FileLock

from boxloop.label_studio.client import Json, LabelStudioClient, LabelStudioError, Project
from boxloop.label_studio.label_config import parse_config
from boxloop.label_studio.webhooks import ProjectWebhook, WebhookRefusedError
from boxloop.storage.job_state import Trigger
from boxloop.storage.model_versions import NAME_PREFIX
from boxloop.storage.project_directory import ProjectDirectory, ProjectRecord
from boxloop_model.errors import BoxloopError

DEFAULT_BACKEND_TITLE = "boxloop"
"""The title of a backend that `connect` adds."""
CONNECTED_STATE = "CO"
"""The `state` of a backend that passed Label Studio's last health check."""
SETTING_DISPLAY_NAMES = {
    "sampling": "task sampling",
    "show_collab_predictions": "pre-labeling",
    "model_version": "the predictions in use",
    "evaluate_predictions_automatically": "predicting on every task listed",
}
"""The project settings that boxloop changes: their API names, and their names in messages."""

# Label Studio rejects a backend with status 400 whatever the cause, so only the message identifies the cause.
_PRIVATE_ADDRESS_TEXT = "reserved network"
_UNREACHABLE_TEXT = "health check failed"
_CLIENT_ERROR_PATTERN = re.compile(r"Client Error: (?P<reason>.*) for url")

log = logging.getLogger(__name__)


class OtherBackendError(BoxloopError):
    """The project has a backend that is not boxloop."""


@dataclass(frozen=True)
class ConnectionState:
    """A project whose backend is this installation."""

    project: Project
    title: str
    """The backend's title, which is also the `model_version` of the queue predictions."""
    error: str | None
    """The message for a backend that Label Studio cannot reach, else None."""


@dataclass(frozen=True)
class ConnectionSnapshot:
    """The state before `connect`, from which a failed call is rolled back."""

    project: Project
    backend: Json | None
    webhooks: list[Json]
    record: ProjectRecord | None


class Connection:
    """One project's connection. The methods that change it hold the project's connection lock.

    The lock also covers their listing of backends: Label Studio saves each backend again when it lists them, which
    would undo a concurrent removal.
    """

    def __init__(self, client: LabelStudioClient, project_directory: ProjectDirectory, webhook_secret: str) -> None:
        self._client = client
        self._project_directory = project_directory
        self._project_id = project_directory.id
        self._webhook_secret = webhook_secret

    def connect(self, given_url: str | None, default_url: str, user: str, password: str) -> list[str]:
        """Connect the project and return a message for each change. On failure, the changes are rolled back.

        The backend's URL is `given_url`, else that of a working boxloop backend, else `default_url`.
        """
        project = self._client.get_project(self._project_id)
        parse_config(project.label_config)  # raises for an unsupported label config
        with self._create_lock():
            backends = self._list_backends()
            url = given_url or _find_working_url(backends) or default_url
            _check_no_other_backend(project, backends, url)
            snapshot = ConnectionSnapshot(
                project=project,
                backend=backends[0] if backends else None,
                webhooks=self._get_webhook(url).list_managed(),
                record=self._project_directory.read_record(),
            )
            fields = {"project": project.id, "url": url, "is_interactive": True, **build_login_fields(user, password)}
            try:
                changes = self._apply_connection(snapshot, fields)
            except BaseException as error:
                rollback_errors = self._roll_back(snapshot, fields)
                if rollback_errors and isinstance(error, BoxloopError):
                    raise BoxloopError(
                        f"{error} The changes could not all be rolled back ({rollback_errors[0]}). "
                        f"Run `boxloop connect {project.id}` again, or `boxloop disconnect {project.id}`."
                    ) from error
                raise
        self._project_directory.job_state.add_trigger(Trigger.EVENT)
        return changes

    def list_notices(self) -> list[str]:
        """Return the notices for a connected project: that it is polled, which tags are ignored and which it lacks."""
        record = self._project_directory.read_record()
        if record is None:
            return []
        notices = []
        if record.webhook_error:
            notices.append(describe_polling(record.webhook_error))
        config = parse_config(record.label_config)
        if ignored_tags := config.ignored_tags:
            notices.append(f"boxloop does not learn or predict these tags: {', '.join(ignored_tags)}.")
        if not config.has_smart_point:
            tag = f'<KeyPoint name="click" toName={quoteattr(config.data_keys[0][0])} smartOnly="true"/>'
            notices.append(f"To draw an object with one click, add {tag} to the label config.")
        return notices

    def reconcile(self) -> ConnectionState | None:
        """Repair the project's settings and webhook. Return None if this installation is not its backend.

        This also completes the connection of a backend that was added in Label Studio's settings page.
        """
        with self._create_lock():
            project = self._client.get_project(self._project_id)
            backend = self.find_backend()
            if backend is None:
                self.mark_disconnected()
                return None
            changes = self._ensure_settings(project, backend["title"])
            if webhook_change := self._ensure_webhook(backend, retry_refused=False):
                changes.append(webhook_change)
            for change in changes:
                log.info("Project %d: %s", project.id, change)
        error = None
        if backend["state"] != CONNECTED_STATE:
            error = (
                f"Label Studio gets no answer from boxloop at {backend['url']}, so it shows no boxes. "
                f"Run `boxloop connect {project.id}` with a --backend-url that it can reach."
            )
        return ConnectionState(project, backend["title"], error)

    def disconnect(self) -> list[str]:
        """Remove the backend and the webhook, restore the project's settings, and return a message for each change."""
        project = self._client.get_project(self._project_id)
        changes = []
        with self._create_lock():
            record = self._project_directory.read_record()
            backends = [backend for backend in self._list_backends() if _is_boxloop_backend(backend)]
            for backend in backends:
                self._client.call("DELETE", f"/api/ml/{backend['id']}")
                changes.append(f"Removed the backend at {backend['url']}.")
            # Without a backend URL, the webhook is still recognized by its secret.
            backend_urls = [backend["url"] for backend in backends] or [""]
            for url in backend_urls:
                removed_count = self._get_webhook(url).remove()
                changes.extend("Removed the webhook." for _ in range(removed_count))
            if record and record.created == project.created:
                changes += self._restore_settings(project, record.replaced_settings)
                self._reset_record()
        return changes

    def find_backend(self) -> Json | None:
        """Return this installation's backend. Label Studio calls it for each listing, so its `state` is current."""
        for backend in self._list_backends():
            if self._project_directory.versions.is_own_name(backend["model_version"]):
                return backend
        return None

    def has_valid_webhook(self, backend: Json) -> bool:
        return self._get_webhook(backend["url"]).is_valid()

    def mark_disconnected(self) -> None:
        self._update_record(connected=False, webhook_error=None)

    def _apply_connection(self, snapshot: ConnectionSnapshot, backend_fields: Json) -> list[str]:
        backend = snapshot.backend
        url = backend_fields["url"]
        changes = []
        if backend is None:
            backend = self._save_backend("POST", "/api/ml/", backend_fields | {"title": DEFAULT_BACKEND_TITLE})
            changes.append(f"Added the backend at {url}.")
        elif self._is_backend_outdated(backend, url):
            backend = self._save_backend("PATCH", f"/api/ml/{backend['id']}", backend_fields)
            changes.append(f"Updated the backend's address, login and interactive mode: {url}.")
        setting_changes = self._ensure_settings(snapshot.project, backend["title"])
        if webhook_change := self._ensure_webhook(backend, retry_refused=True):
            # Label Studio creates a webhook with each new backend, so updating that one is reported as an addition.
            changes.append(webhook_change if snapshot.webhooks else "Added a webhook for events.")
        return changes + setting_changes

    def _is_backend_outdated(self, backend: Json, expected_url: str) -> bool:
        return bool(
            _get_base_url(backend) != expected_url
            or backend["state"] != CONNECTED_STATE
            or not backend["is_interactive"]
            or backend["model_version"] == get_anonymous_version(self._project_directory)
        )

    def _ensure_settings(self, project: Project, backend_title: str) -> list[str]:
        """Set the project's settings to the expected values, and return a message for each change.

        The previous values are recorded before Label Studio's are changed, so that `disconnect` can restore them.
        """
        expected = get_expected_settings(backend_title)
        replaced = {name: project.fields[name] for name in expected if project.fields[name] != expected[name]}
        self._write_connected_record(project, replaced)
        if replaced:
            self._client.call("PATCH", f"/api/projects/{project.id}/", json=expected)
        return [_describe_change(name, old_value, expected[name]) for name, old_value in replaced.items()]

    def _write_connected_record(self, project: Project, replaced_settings: Json) -> None:
        record = self._project_directory.read_record()
        if record and record.created != project.created:  # the id now belongs to another project
            self._project_directory.archive()
            record = None
        recorded_settings = record.replaced_settings if record else {}
        fields: Json = {
            "created": project.created,
            "title": project.fields["title"] or "",
            "label_config": project.label_config,
            "connected": True,
            "replaced_settings": replaced_settings | recorded_settings,  # the oldest value of each setting is kept
        }
        self._project_directory.write_record(record.model_copy(update=fields) if record else ProjectRecord(**fields))

    def _ensure_webhook(self, backend: Json, retry_refused: bool) -> str | None:
        """Reconcile the webhook and `ProjectRecord.webhook_error`, and return a message for the change, if any.

        Unless `retry_refused` is True, a webhook URL that Label Studio has already refused is not sent again.
        """
        record = self._project_directory.read_record()
        previous_error = record.webhook_error if record and not retry_refused else None
        try:
            change = self._get_webhook(backend["url"]).reconcile(previous_error)
        except WebhookRefusedError as error:
            if not retry_refused and str(error) != previous_error:
                log.warning("Project %d: %s", self._project_id, describe_polling(str(error)))
            self._update_record(webhook_error=str(error))
            return None
        self._update_record(webhook_error=None)
        return change

    def _roll_back(self, snapshot: ConnectionSnapshot, backend_fields: Json) -> list[str]:
        """Restore `snapshot`, and return the error messages of the steps that failed.

        Each step reads the current state, because Label Studio can save a change and still respond with an error.
        """
        steps = (
            partial(self._roll_back_backend, snapshot, backend_fields),
            partial(self._get_webhook(backend_fields["url"]).restore, snapshot.webhooks),
            partial(self._roll_back_settings, snapshot),
        )
        errors = []
        for step in steps:
            try:
                step()
            except (BoxloopError, OSError) as error:
                errors.append(str(error))
        return errors

    def _roll_back_backend(self, snapshot: ConnectionSnapshot, backend_fields: Json) -> None:
        for backend in self._list_backends():
            path = f"/api/ml/{backend['id']}"
            if snapshot.backend is None:
                if backend["url"] == backend_fields["url"]:
                    self._client.call("DELETE", path)
            elif backend["id"] == snapshot.backend["id"]:
                previous_fields = {name: snapshot.backend[name] for name in ("url", "is_interactive")}
                if any(backend[name] != value for name, value in previous_fields.items()):
                    self._save_backend("PATCH", path, backend_fields | previous_fields)

    def _roll_back_settings(self, snapshot: ConnectionSnapshot) -> None:
        backend_title = snapshot.backend["title"] if snapshot.backend else DEFAULT_BACKEND_TITLE
        previous_settings = {name: snapshot.project.fields[name] for name in SETTING_DISPLAY_NAMES}
        self._restore_settings(snapshot.project, previous_settings, backend_title)
        if snapshot.record and snapshot.record.created == snapshot.project.created:
            self._project_directory.write_record(snapshot.record)
        elif self._project_directory.read_record() != snapshot.record:
            self._reset_record()

    def _restore_settings(
        self, project: Project, settings: Json, backend_title: str = DEFAULT_BACKEND_TITLE
    ) -> list[str]:
        """Write `settings` to Label Studio, and return a message for each value that then differs from `project`."""
        current_fields = self._client.get_project(project.id).fields
        changes = []
        for name, value in settings.items():
            if name == "model_version" and current_fields[name] not in (None, "", backend_title):
                continue  # a user has selected another model since
            try:
                if not _is_same_setting(current_fields[name], value):
                    self._client.call("PATCH", f"/api/projects/{project.id}/", json={name: value})
            except LabelStudioError as error:
                are_predictions_deleted = name == "model_version" and error.status == 400
                if not are_predictions_deleted:
                    raise
                value = None
            if not _is_same_setting(project.fields[name], value):
                changes.append(_describe_change(name, project.fields[name], value))
        return changes

    def _reset_record(self) -> None:
        self._update_record(connected=False, replaced_settings={}, webhook_error=None)

    def _update_record(self, **changes: object) -> None:
        if record := self._project_directory.read_record():
            self._project_directory.write_record(record.model_copy(update=changes))

    def _save_backend(self, method: str, path: str, fields: Json) -> Json:
        try:
            return dict(self._client.call(method, path, json=fields))
        except LabelStudioError as error:
            raise explain_backend_error(error, fields["url"]) from error

    def _list_backends(self) -> list[Json]:
        return list(self._client.call("GET", "/api/ml/", params={"project": self._project_id}))

    def _get_webhook(self, backend_url: str) -> ProjectWebhook:
        return ProjectWebhook(self._client, self._project_id, backend_url, self._webhook_secret)

    def _create_lock(self) -> FileLock:
        return FileLock(self._project_directory.job_state.connection_lock_path)


def get_anonymous_version(project_directory: ProjectDirectory) -> str:
    """Return the `model_version` that /setup gives a caller without the login. It is the same for every project."""
    return project_directory.versions.format_name(0).replace(NAME_PREFIX, f"{NAME_PREFIX}anonymous-", 1)


def get_expected_settings(backend_title: str) -> Json:
    """Return the values of the settings in SETTING_NAMES that a connected project must have."""
    return {
        "sampling": "Uncertainty sampling",
        "show_collab_predictions": True,
        "model_version": backend_title,
        "evaluate_predictions_automatically": False,
    }


def build_login_fields(user: str, password: str) -> Json:
    return {"auth_method": "BASIC_AUTH", "basic_auth_user": user, "basic_auth_pass": password}


def describe_polling(webhook_error: str) -> str:
    return f"{webhook_error} boxloop polls for changes every few seconds instead."


def explain_backend_error(error: LabelStudioError, url: str) -> BoxloopError:
    """Return an error with the cause and the remedy for a failure to save the backend at `url`, else `error` itself."""
    message = str(error)
    if _PRIVATE_ADDRESS_TEXT in message:
        return _create_private_address_error(url)
    if _UNREACHABLE_TEXT in message:
        return _create_unreachable_error(url)
    if match := _CLIENT_ERROR_PATTERN.search(message):
        return BoxloopError(f"The server at {url} refused Label Studio's call: {match['reason']}")
    return error


def explain_unreachable_backend(backend: Json) -> BoxloopError:
    """Return an error with the cause and the remedy for a saved backend whose `state` is not CONNECTED_STATE."""
    if _PRIVATE_ADDRESS_TEXT in (backend["error_message"] or ""):
        return _create_private_address_error(backend["url"])
    return _create_unreachable_error(backend["url"])


def _create_private_address_error(url: str) -> BoxloopError:
    return BoxloopError(
        f"Label Studio refuses {url}, as it does every private address by default. Start it with "
        "ML_BLOCK_LOCAL_IP=false and SSRF_PROTECTION_ENABLED=false, then connect again. "
        "These also let it fetch other private addresses."
    )


def _create_unreachable_error(url: str) -> BoxloopError:
    return BoxloopError(
        f"Label Studio cannot reach boxloop at {url}. Start `boxloop serve` first. If Label Studio runs in a "
        "container or on another machine, serve with --host 0.0.0.0, and set --backend-url to an address of this "
        "machine that Label Studio can reach."
    )


def _is_boxloop_backend(backend: Json) -> bool:
    """Return whether `backend` belongs to any boxloop installation."""
    return (backend["model_version"] or "").startswith(NAME_PREFIX)


def _get_base_url(backend: Json) -> str:
    return str(backend["url"]).rstrip("/")


def _find_working_url(backends: list[Json]) -> str | None:
    for backend in backends:
        if _is_boxloop_backend(backend) and backend["state"] == CONNECTED_STATE:
            return _get_base_url(backend)
    return None


def _check_no_other_backend(project: Project, backends: list[Json], url: str) -> None:
    for backend in backends:
        if not _is_boxloop_backend(backend) and _get_base_url(backend) != url:
            raise OtherBackendError(
                f'Project {project.id} already has the backend "{backend["title"]}", and Label Studio takes '
                "pre-annotations from its first one only. Remove it under Settings > Model, then connect again."
            )


def _is_same_setting(first: object, second: object) -> bool:
    """Compare two values of a project setting. None, False and the empty string all mean that it is not set."""
    return (first or None) == (second or None)


def _describe_change(name: str, old_value: object, new_value: object) -> str:
    return f"Changed {SETTING_DISPLAY_NAMES[name]}: {_format_setting(old_value)} -> {_format_setting(new_value)}."


def _format_setting(value: object) -> str:
    if isinstance(value, bool):
        return "on" if value else "off"
    return str(value or "none")
