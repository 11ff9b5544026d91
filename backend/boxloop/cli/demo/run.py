"""Starts the demo's servers, prints the login, and reports the project's progress until Ctrl-C."""

import os
import secrets
import shlex
import shutil
import signal
import subprocess
import sys
import time
from collections.abc import Iterator, Mapping, Sequence
from contextlib import AbstractContextManager, ExitStack, suppress
from pathlib import Path

from boxloop.cli.demo import get_demo_model_dir
from boxloop.cli.demo.project import prepare_project
from boxloop.cli.demo.samples import DEMO_STYLES, SHAPES, generate_sample_image
from boxloop.cli.demo.servers import Account, find_free_port, install_label_studio, run_label_studio, run_process
from boxloop.cli.echo import Echo
from boxloop.label_studio.client import LabelStudioClient
from boxloop.server.auth import create_dashboard_link
from boxloop.services.connection import Connection
from boxloop.services.status import ProjectStatus, read_status
from boxloop.settings import Settings, read_settings
from boxloop.storage.data_directory import DataDirectory
from boxloop.storage.json_record import JsonRecord
from boxloop_model.data.images import list_image_files
from boxloop_model.data.shapes import Shape
from boxloop_model.errors import BoxloopError
from boxloop_model.utils.progress import Stage

EMAIL = "demo@example.com"
SAMPLE_DIRECTORY = "scenes"  # "shapes" holds the images of release 0.2.2, which its annotations refer to
PREFERRED_BACKEND_PORT = 9090
STATUS_POLL_SECONDS = 1


class Login(JsonRecord):
    """The format of login.json, which keeps the generated credentials between runs."""

    password: str
    token: str


def run_demo(
    settings: Settings,
    image_directory: Path | None,
    label_text: str | None,
    preferred_port: int,
    echo: Echo,
    shape: Shape = Shape.BOX,
) -> None:
    """Run the demo on `image_directory`, or on generated images if it is None. `label_text` is comma-separated."""
    model_dir = get_demo_model_dir(settings.model_dir)
    demo_directory = model_dir.parent
    demo_directory.mkdir(mode=0o700, parents=True, exist_ok=True)
    labels = _parse_labels(label_text or "")
    if image_directory is None:
        image_directory = demo_directory / SAMPLE_DIRECTORY
        _write_sample_images(image_directory)
        labels = labels or list(SHAPES)
    image_directory = image_directory.resolve()
    image_files = list_image_files(image_directory)
    if not image_files:
        raise BoxloopError(f"{image_directory} holds no images. Give a directory of JPEG, PNG or similar files.")

    account = _load_or_create_account(demo_directory / "login.json")
    label_studio_port = find_free_port(preferred_port)
    label_studio_url = f"http://127.0.0.1:{label_studio_port}"
    variables = {
        "MODEL_DIR": str(model_dir),
        "LABEL_STUDIO_URL": label_studio_url,
        "LABEL_STUDIO_API_KEY": account.legacy_token,
    }
    demo_settings = read_settings(**variables)
    data = DataDirectory(demo_settings)
    if data.get_running_server():
        raise BoxloopError("The demo is already running. Stop it with Ctrl-C first.")

    _install_signal_handlers()
    with suppress(KeyboardInterrupt), ExitStack() as stack:
        executable = install_label_studio(echo)
        echo("Starting Label Studio. The first start takes about a minute.")
        label_studio_directory = demo_directory / "label-studio"
        label_studio_process = stack.enter_context(
            run_label_studio(executable, label_studio_directory, label_studio_port, account, image_directory.parent)
        )
        backend_port = find_free_port(PREFERRED_BACKEND_PORT)
        backend_url = f"http://127.0.0.1:{backend_port}"
        backend_process = stack.enter_context(_run_backend(backend_port, variables, demo_directory / "boxloop.log"))

        client = LabelStudioClient(label_studio_url, account.legacy_token)
        project_id = prepare_project(client, image_directory, image_files, labels, shape)
        connection = Connection(client, data.get_project(project_id), demo_settings.webhook_secret)
        connection.connect(backend_url, backend_url, demo_settings.basic_auth_user, data.password)
        echo(
            f"\n  Open      {label_studio_url}/projects/{project_id}/data\n"
            f"  Email     {account.email}\n"
            f"  Password  {account.password}\n"
            f"  Dashboard {create_dashboard_link(backend_url, demo_settings.basic_auth_user, data.password)}\n\n"
            f'Click "Label All Tasks". The pre-annotations improve as you label the {len(image_files)} images.\n'
            f"Details: MODEL_DIR={shlex.quote(str(demo_settings.model_dir))} {_format_program()} status\n"
            "Ctrl-C stops everything. Your annotations are kept for the next run.\n"
        )
        _report_until_exit(data, project_id, [label_studio_process, backend_process], echo)
        raise BoxloopError(f"A server has stopped. Its log is in {demo_directory}.")
    echo("Stopped.")


def _format_program() -> str:
    """Return the shell command that starts boxloop. After `make demo`, it is not on PATH."""
    return "boxloop" if shutil.which("boxloop") else shlex.join([sys.executable, "-m", "boxloop"])


def _parse_labels(text: str) -> list[str]:
    """Return the distinct, non-empty names in comma-separated `text`, in order."""
    names = [name.strip() for name in text.split(",")]
    return [name for name in dict.fromkeys(names) if name]


def _write_sample_images(directory: Path) -> None:
    directory.mkdir(exist_ok=True)
    for seed, style in enumerate(DEMO_STYLES):
        generate_sample_image(seed, style).image.save(directory / f"{seed:02}.jpg", quality=90)


def _load_or_create_account(path: Path) -> Account:
    login = Login.read(path) or Login(password=secrets.token_urlsafe(9), token=secrets.token_hex(20))
    login.write(path, 0o600)
    return Account(EMAIL, login.password, login.token)


def _install_signal_handlers() -> None:
    """Make each termination signal raise KeyboardInterrupt, so that the servers are stopped too."""
    for signal_name in ("SIGINT", "SIGTERM", "SIGHUP"):
        if hasattr(signal, signal_name):  # Windows has no SIGHUP
            signal.signal(getattr(signal, signal_name), signal.default_int_handler)


def _run_backend(
    port: int, variables: Mapping[str, str], log_file: Path
) -> AbstractContextManager[subprocess.Popen[bytes]]:
    command = [sys.executable, "-m", "boxloop", "serve", "--port", str(port), "--redis", ""]
    return run_process("boxloop", command, os.environ | variables, log_file, f"http://127.0.0.1:{port}/health")


def _report_until_exit(
    data: DataDirectory, project_id: int, processes: Sequence[subprocess.Popen[bytes]], echo: Echo
) -> None:
    """Print each distinct status message once, until one of `processes` exits."""
    printed_messages: set[str] = set()
    while all(process.poll() is None for process in processes):
        (project,) = read_status(data, project_id).projects
        for message in _iterate_status_messages(project):
            if message not in printed_messages:
                printed_messages.add(message)
                echo(message)
        time.sleep(STATUS_POLL_SECONDS)


def _iterate_status_messages(project: ProjectStatus) -> Iterator[str]:
    if project.stage == Stage.TRAINING:
        yield f"Training on {project.tasks['labeled']} labeled tasks."
    if project.model_version:
        yield f"Model {project.model_version} is ready, from {project.labels_used} labeled tasks."
    if project.failing and project.last_error:
        yield project.last_error
    for image_error in project.image_errors:
        yield f"Task {image_error.task_id} is left out: {image_error.error}."
