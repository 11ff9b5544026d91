"""`boxloop doctor`: checks each component from the disk to the order of the queue, and names the remedy."""

import logging
import shutil
import sys
import tempfile
from collections.abc import Callable
from dataclasses import dataclass
from functools import cached_property
from typing import TYPE_CHECKING, Any

from boxloop.cli.echo import Echo
from boxloop.cli.trainer_factory import create_cached_trainer
from boxloop.jobs.queues import RedisJobQueue
from boxloop.label_studio.client import Json, LabelStudioClient, LabelStudioError, Project
from boxloop.label_studio.downloads import Downloader
from boxloop.label_studio.label_config import parse_config
from boxloop.services.connection import (
    CONNECTED_STATE,
    SETTING_DISPLAY_NAMES,
    Connection,
    describe_polling,
    explain_backend_error,
    explain_unreachable_backend,
    get_anonymous_version,
    get_expected_settings,
)
from boxloop.services.status import read_status
from boxloop.settings import Settings
from boxloop.storage.data_directory import DataDirectory
from boxloop.storage.database import open_database
from boxloop.storage.project_directory import ProjectDirectory
from boxloop_model.data.dataset import Label
from boxloop_model.data.images import decode_image
from boxloop_model.detectors.settings import OPEN_VOCABULARY
from boxloop_model.errors import BoxloopError, ImageError, WeightsError
from boxloop_model.utils.cache import RESERVE_BYTES
from boxloop_model.utils.progress import Stage

if TYPE_CHECKING:
    from boxloop_model.detectors.auto import AutoTrainer

SAMPLED_IMAGE_COUNT = 5
COMPARED_QUEUE_LENGTH = 10
log = logging.getLogger(__name__)


class CheckWarning(Exception):
    """A check found a limitation with which the loop still works. It does not change the exit status."""


@dataclass
class Doctor:
    """Runs the checks and prints a line for each. A check returns a summary, or raises an error with the remedy.

    Dependencies are created on first use, inside a check, so that a missing token fails that check only.
    """

    settings: Settings
    echo: Echo
    failure_count: int = 0

    @cached_property
    def data(self) -> DataDirectory:
        return DataDirectory(self.settings)

    @cached_property
    def client(self) -> LabelStudioClient:
        return LabelStudioClient(self.settings.label_studio_url, self.settings.token)

    @cached_property
    def registry(self) -> AutoTrainer:
        return create_cached_trainer(self.settings)

    def run(self, project_id: int | None) -> None:
        """Check the installation, and then `project_id` or, if it is None, every connected project."""
        self._run_check("Disk", self._check_disk)
        self._run_check("Server", self._check_server)
        if self.settings.redis_url:
            self._run_check("Redis, workers", self._check_workers)
        if self._run_check("Device", self._check_device):
            self._run_check("Weights", self._check_weights)
        is_reachable = self._run_check("Label Studio", self._check_label_studio)
        project_ids = [project_id] if project_id else self._call_or_report("Projects", self._list_connected_ids)
        for checked_id in project_ids or []:
            self.echo(f"\nProject {checked_id}")
            self._call_or_report("Project", self._run_project_checks, checked_id, is_reachable)
        if is_reachable and not project_ids:
            self.echo("No project is connected. `boxloop doctor PROJECT_ID` checks one before it is connected.")

    def _run_project_checks(self, project_id: int, is_label_studio_reachable: bool) -> None:
        """Run the checks of one project, omitting those that depend on a failed one."""
        directory = self.data.get_project(project_id)
        self._run_check("Local state", self._check_local_state, directory)
        if not is_label_studio_reachable:
            if project_id in self.data.list_project_ids():
                self._run_check("Cycles", self._check_cycles, directory)
            return
        project = self._call_or_report("Label config", self.client.get_project, project_id)
        if project is None or not self._run_check("Label config", self._check_label_config, project):
            return
        self._run_check("Images", self._check_images, project)
        connection = Connection(self.client, directory, self.settings.webhook_secret)
        if backend := self._call_or_report("Backend", self._get_working_backend, connection, directory):
            self._print_result("ok", "Backend", f"Label Studio reaches it at {backend['url']}")
            self._run_check("Webhook", self._check_webhook, connection, backend, directory)
            self._run_check("Settings", self._check_project_settings, project, backend)
            self._run_check("Cycles", self._check_cycles, directory)
            self._run_check("Order", self._check_queue_order, directory)

    def _run_check(self, name: str, check: Callable[..., str], *arguments: Any) -> bool:
        """Print the result of `check`, and return whether it passed."""
        try:
            summary = self._call_or_report(name, check, *arguments)
        except CheckWarning as warning:
            self._print_result("warn", name, str(warning))
            return True
        if summary is not None:
            self._print_result("ok", name, summary)
        return summary is not None

    def _call_or_report[Value](self, name: str, function: Callable[..., Value], *arguments: Any) -> Value | None:
        """Return the result of `function`. If it raises, print a failure under `name` and return None."""
        try:
            return function(*arguments)
        except CheckWarning:
            raise
        except (BoxloopError, OSError) as error:
            message = str(error)
        except Exception as error:
            log.debug("The check %r failed.", name, exc_info=True)
            message = f"{type(error).__name__}: {error}. LOG_LEVEL=DEBUG shows where it was raised."
        self._print_result("FAIL", name, message)
        self.failure_count += 1
        return None

    def _print_result(self, outcome: str, name: str, message: str) -> None:
        self.echo(f"{outcome:<6}{name:<15}{message}")

    def _check_disk(self) -> str:
        root = self.data.root
        try:
            root.mkdir(mode=0o700, parents=True, exist_ok=True)
            tempfile.TemporaryFile(dir=root).close()
        except OSError as error:
            raise BoxloopError(
                f"{root} cannot be written ({error.strerror}). Make it writable, or set MODEL_DIR."
            ) from error
        free_bytes = shutil.disk_usage(root).free
        if free_bytes < RESERVE_BYTES:
            raise BoxloopError(f"Only {free_bytes // 10**6} MB are free in {root}, so nothing is cached. Free space.")
        return f"{free_bytes / 10**9:.0f} GB free in {root}"

    def _check_server(self) -> str:
        server = self.data.get_running_server()
        if server is None:
            raise BoxloopError("It is not running. Start `boxloop serve` with this MODEL_DIR.")
        if server.error:
            raise BoxloopError(server.error)
        return server.url

    def _check_workers(self) -> str:
        RedisJobQueue(self.settings).check_health()
        return f"{self.data.count_workers()} running"

    def _check_device(self) -> str:
        from boxloop_model.runtime.device import DeviceConfig

        device_config = DeviceConfig.select(self.settings.device)
        return f"{device_config.device}, {str(device_config.dtype).removeprefix('torch.')}"

    def _check_weights(self) -> str:
        """Load the weights of the quick detector, the configured one, and the challenger of a large project."""
        self.registry.quick_trainer.warm_up()
        configured_trainer = self.registry.get_trainer(self.settings.detector)
        challenger = self.registry.get_challenger(self.settings.detector, sys.maxsize)
        for trainer in (configured_trainer, challenger):
            if trainer is not None:
                trainer.has_pretrained_class([Label("")])  # reads the pretrained checkpoint
        if self.settings.is_incremental and self.settings.open_vocabulary:
            try:
                self.registry.get_trainer(OPEN_VOCABULARY).warm_up()
            except WeightsError as error:
                raise CheckWarning(f"new projects get no boxes from their labels' names. {error}") from error
        return "loaded"

    def _check_label_studio(self) -> str:
        self.client.call("GET", "/api/current-user/whoami")
        return f"{self.client.url} responds and accepts the token"

    def _list_connected_ids(self) -> list[int]:
        """Include a project whose record is unreadable, so that its checks report the cause."""
        project_ids = []
        for project_id in self.data.list_project_ids():
            try:
                record = self.data.get_project(project_id).read_record()
                if record and record.connected:
                    project_ids.append(project_id)
            except BoxloopError, OSError:
                project_ids.append(project_id)
        return project_ids

    def _check_local_state(self, directory: ProjectDirectory) -> str:
        if directory.read_record() is None:
            return "none yet"
        (status,) = read_status(self.data, directory.id).projects
        if status.warnings:
            raise CheckWarning(" ".join(status.warnings))
        return f"readable in {directory.path}"

    def _check_label_config(self, project: Project) -> str:
        config = parse_config(project.label_config)
        summary = f"labels: {len(config.labels)}"
        if config.ignored_tags:
            summary += f"; not learned or predicted: {', '.join(config.ignored_tags)}"
        return summary

    def _check_images(self, project: Project) -> str:
        """Download and decode the images of a few evenly spaced tasks of the first page."""
        config = parse_config(project.label_config)
        downloader = Downloader(self.client)
        first_page = next(self.client.iterate_task_pages(project.id, "id,data"), None)
        tasks = first_page.tasks if first_page else []
        stride = max(1, len(tasks) // SAMPLED_IMAGE_COUNT)
        sampled_tasks = tasks[::stride][:SAMPLED_IMAGE_COUNT]
        errors = []
        for task in sampled_tasks:
            try:
                sources = config.get_sources(task["data"])
                if not sources:
                    raise ImageError("its data has no image address under the label config's key; add one")
                decode_image(downloader.fetch_image(task["id"], sources[0].url))
            except ImageError as error:
                errors.append(f"Task {task['id']}: {error}.")
        if errors:
            raise BoxloopError(" ".join(errors))
        return f"{len(sampled_tasks)} sampled and read"

    def _get_working_backend(self, connection: Connection, directory: ProjectDirectory) -> Json:
        backend = connection.find_backend()
        if backend is None:
            if server := self.data.get_running_server():
                self._check_url_is_allowed(directory.id, server.url)
            raise BoxloopError(f"boxloop is not the project's backend. Run `boxloop connect {directory.id}`.")
        if backend["state"] != CONNECTED_STATE:
            raise explain_unreachable_backend(backend)
        if backend["model_version"] == get_anonymous_version(directory):
            raise BoxloopError(
                f"Label Studio calls {backend['url']} without boxloop's login, so it gets no boxes. Run `boxloop "
                f"connect {directory.id}`. A proxy at that address must forward the Authorization header."
            )
        return backend

    def _check_url_is_allowed(self, project_id: int, url: str) -> None:
        """Raise if Label Studio blocks `url` as a private address. It has one setting for backends, one for webhooks.

        Each request includes an invalid field, so that Label Studio validates the URL but saves nothing.
        """
        invalid_fields_by_path = {
            "/api/ml/": {"auth_method": "no such method"},
            "/api/webhooks/": {"is_active": "perhaps"},
        }
        for path, invalid_fields in invalid_fields_by_path.items():
            try:
                self.client.call("POST", path, json={"project": project_id, "url": url, **invalid_fields})
            except LabelStudioError as error:
                if error.is_private_address_refusal:
                    raise explain_backend_error(error, url) from error

    def _check_webhook(self, connection: Connection, backend: Json, directory: ProjectDirectory) -> str:
        if connection.has_valid_webhook(backend):
            return "active, with the secret"
        record = directory.read_record()
        if record and record.webhook_error:
            raise CheckWarning(describe_polling(record.webhook_error))
        raise BoxloopError(f"It is missing, inactive or without the secret. Run `boxloop connect {directory.id}`.")

    def _check_project_settings(self, project: Project, backend: Json) -> str:
        expected = get_expected_settings(backend["title"])
        changed_names = [SETTING_DISPLAY_NAMES[key] for key, value in expected.items() if project.fields[key] != value]
        if changed_names:
            raise BoxloopError(f"Someone changed {' and '.join(changed_names)}. Run `boxloop connect {project.id}`.")
        return "sampling, pre-annotations and model version are as expected"

    def _check_cycles(self, directory: ProjectDirectory) -> str:
        (status,) = read_status(self.data, directory.id).projects
        if status.failing:
            raise BoxloopError(status.last_error)
        return f"{status.stage}; model {status.model_version or 'not trained yet'}"

    def _check_queue_order(self, directory: ProjectDirectory) -> str:
        """Compare the head of the published queue with the tasks that have the lowest scores in Label Studio.

        Label Studio's sampler uses the same scores, but requesting the next task from it would lock that task.
        """
        with open_database(directory.database_path, in_memory=True) as database:
            expected_ids = [task.id for task in database.queue.list_head(COMPARED_QUEUE_LENGTH)]
            unlabeled_count = database.tasks.count_by_state()["open"]
        if unlabeled_count and not expected_ids:
            raise BoxloopError("No order has been written yet. Wait for the first cycle; `boxloop status` shows it.")
        if not expected_ids:
            return "there are no unlabeled tasks"  # on an empty project, the query below fails with status 500
        actual_ids = self.client.list_lowest_scored_ids(directory.id, len(expected_ids))
        if actual_ids == expected_ids:
            return f"the stored scores give the expected first {len(expected_ids)} tasks"
        if directory.job_state.get_progress().format_stage() != Stage.IDLE:
            return "not checked, since a cycle is changing it"
        raise BoxloopError(
            f"Label Studio's scores put the tasks {actual_ids} first, not {expected_ids}. Remove predictions that "
            "others wrote under the backend's title, then click Start Training under Settings > Model."
        )
