"""Installs and runs the demo's servers. The tests start their Label Studio this way too."""

import os
import socket
import subprocess
import sys
import time
from collections.abc import Iterator, Mapping, Sequence
from contextlib import contextmanager, suppress
from pathlib import Path
from typing import NamedTuple

import httpx
import platformdirs
from filelock import FileLock

from boxloop.cli.echo import Echo
from boxloop_model.errors import BoxloopError

LABEL_STUDIO_VERSION = "1.23.2"
LABEL_STUDIO_PYTHON = ">=3.10,<3.14"  # it does not start on later versions; uv finds or downloads one
LABEL_STUDIO_CONSTRAINTS = ["sentry-sdk<3"]  # it allows later versions, and fails with them
START_TIMEOUT_SECONDS = 600
STOP_TIMEOUT_SECONDS = 10
CONNECT_TIMEOUT_SECONDS = 1
HEALTH_POLL_SECONDS = 0.2
LOG_TAIL_CHARACTERS = 1500


class Account(NamedTuple):
    """The first user of a Label Studio."""

    email: str
    password: str
    legacy_token: str


def install_label_studio(echo: Echo, version: str = LABEL_STUDIO_VERSION) -> Path:
    """Install Label Studio unless it is cached, and return the path of its executable.

    It needs older libraries and an older Python than boxloop, so it gets a separate virtual environment.
    """
    directory = platformdirs.user_cache_path("boxloop") / f"label-studio-{version}"
    completion_marker = directory / "complete"
    with FileLock(directory.with_name(f"{directory.name}.lock")):
        if not completion_marker.exists():
            echo(f"Installing Label Studio {version} in {directory}. This takes a few minutes, once.")
            requirements = [f"label-studio=={version}", *LABEL_STUDIO_CONSTRAINTS]
            _run_uv("venv", "--no-project", "--clear", "--python", LABEL_STUDIO_PYTHON, str(directory))
            _run_uv("pip", "install", "--compile-bytecode", "--python", str(directory), *requirements)
            completion_marker.touch()
    script_directory = directory / ("Scripts" if os.name == "nt" else "bin")
    return script_directory / "label-studio"


@contextmanager
def run_label_studio(
    executable: Path, data_directory: Path, port: int, account: Account, document_root: Path, **overrides: str
) -> Iterator[subprocess.Popen[bytes]]:
    """Run Label Studio on loopback, with analytics and version checks off so that it contacts no other host.

    It serves local files below `document_root`. `overrides` are environment variables without LABEL_STUDIO_.
    """
    url = f"http://127.0.0.1:{port}"
    email, password, legacy_token = account
    variables = {
        "BASE_DATA_DIR": str(data_directory),
        "USERNAME": email,
        "PASSWORD": password,
        "USER_TOKEN": legacy_token,
        "DISABLE_SIGNUP_WITHOUT_LINK": "true",
        "ML_BLOCK_LOCAL_IP": "false",
        "SSRF_PROTECTION_ENABLED": "false",
        "LOCAL_FILES_SERVING_ENABLED": "true",
        "LOCAL_FILES_DOCUMENT_ROOT": str(document_root),
        "COLLECT_ANALYTICS": "false",
        "LATEST_VERSION_CHECK": "false",
        "SENTRY_DSN": "",
        "FRONTEND_SENTRY_DSN": "",
        "DJANGO_DB": "sqlite",  # overrides the shell's value, so that the user's real database is never opened
        "DATABASE_NAME": str(data_directory / "label_studio.sqlite3"),
        "HOST": url,
    } | overrides
    environment = {name: value for name, value in os.environ.items() if not name.startswith("LABEL_STUDIO_")}
    environment |= {f"LABEL_STUDIO_{name}": value for name, value in variables.items()}
    environment |= {"SENTRY_DSN": "", "FRONTEND_SENTRY_DSN": "", "no_proxy": "*"}
    command = [str(executable), "start", "--no-browser", "--enable-legacy-api-token", "--log-level", "WARNING"]
    command += ["--internal-host", "127.0.0.1", "--port", str(port)]
    log_file = data_directory / "server.log"
    with run_process("Label Studio", command, environment, log_file, f"{url}/health") as process:
        yield process


@contextmanager
def run_process(
    name: str, command: Sequence[str], environment: Mapping[str, str], log_file: Path, health_url: str | None
) -> Iterator[subprocess.Popen[bytes]]:
    """Start `command`, wait until `health_url` responds if one is given, and terminate the process on exit."""
    log_file.parent.mkdir(parents=True, exist_ok=True)
    with log_file.open("ab") as output:
        process = subprocess.Popen(command, env=environment, stdin=subprocess.DEVNULL, stdout=output, stderr=output)
    try:
        deadline = time.monotonic() + START_TIMEOUT_SECONDS
        while health_url and not _is_healthy(health_url):
            if process.poll() is not None or time.monotonic() > deadline:
                log_tail = log_file.read_text(errors="replace")[-LOG_TAIL_CHARACTERS:]
                raise BoxloopError(f"{name} did not start. The end of {log_file}:\n{log_tail}")
            time.sleep(HEALTH_POLL_SECONDS)
        yield process
    finally:
        process.terminate()
        with suppress(subprocess.TimeoutExpired):
            process.wait(STOP_TIMEOUT_SECONDS)
        process.kill()
        process.wait()


def find_free_port(preferred_port: int = 0) -> int:
    """Return `preferred_port` if it is free on loopback, else a port that the operating system selects."""
    if preferred_port and _has_listener(preferred_port):
        return find_free_port()
    try:
        with socket.create_server(("127.0.0.1", preferred_port)) as listener:
            return int(listener.getsockname()[1])
    except OSError:
        if not preferred_port:
            raise
        return find_free_port()


def _has_listener(port: int) -> bool:
    """On macOS, binding to loopback succeeds even while another server listens on all addresses."""
    with socket.socket() as connection:
        connection.settimeout(CONNECT_TIMEOUT_SECONDS)
        return connection.connect_ex(("127.0.0.1", port)) == 0


def _run_uv(*arguments: str) -> None:
    command = [sys.executable, "-m", "uv", *arguments]
    result = subprocess.run(command, stdout=subprocess.PIPE, stderr=subprocess.STDOUT, text=True)
    if result.returncode:
        raise BoxloopError(f"Label Studio did not install:\n{result.stdout[-LOG_TAIL_CHARACTERS:]}")


def _is_healthy(health_url: str) -> bool:
    try:
        return httpx.get(health_url, timeout=30, trust_env=False, follow_redirects=True).is_success
    except httpx.TransportError:
        return False
