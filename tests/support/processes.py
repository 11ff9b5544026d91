"""Runs boxloop's commands, and polls for conditions."""

import os
import subprocess
import sys
import time
from contextlib import contextmanager
from pathlib import Path
from unittest.mock import patch

from typer.testing import CliRunner

from boxloop import cli
from boxloop.cli.demo.servers import find_free_port, run_process
from boxloop.services.status import read_status
from boxloop.settings import read_settings
from boxloop.storage.data_directory import DataDirectory

BOXLOOP = [sys.executable, "-m", "boxloop"]
HANG_TIMEOUT_SECONDS = 1200
"""Cycles run at the lowest priority, so beside another test on a slow CPU they get a fraction of a core."""
POLL_SECONDS = 0.2
POLL_BACKOFF_FRACTION = 0.02  # of the time waited so far, so that polling leaves the CPU to a long cycle


def set_boxloop_settings(monkeypatch, **settings):
    """Set the environment variable BOXLOOP_NAME for each keyword `name`."""
    for name, value in settings.items():
        monkeypatch.setenv(f"BOXLOOP_{name.upper()}", str(value))


def run_boxloop(*arguments, expected_exit_code=0):
    """Run a command in a subprocess, check its exit code, and return its stdout and stderr."""
    command = [*BOXLOOP, *map(str, arguments)]
    result = subprocess.run(command, capture_output=True, text=True, timeout=HANG_TIMEOUT_SECONDS)
    assert result.returncode == expected_exit_code, result.stdout + result.stderr
    assert "Traceback" not in result.stderr
    return result.stdout + result.stderr


def invoke_boxloop(*arguments):
    """Return the output of a command that must succeed. It runs in this process, which saves an interpreter start."""
    with patch("boxloop.logs.configure_logging"):  # pytest's log handlers stay
        result = CliRunner().invoke(cli.app, list(map(str, arguments)), catch_exceptions=False)
    assert result.exit_code == 0, result.output
    return result.output


@contextmanager
def run_server(*options, port=None):
    """Run `boxloop serve`, and yield its URL and its process. It logs to serve.log in the working directory."""
    port = port or find_free_port()
    url = f"http://127.0.0.1:{port}"
    command = [*BOXLOOP, "serve", "--port", str(port), *options]
    with run_process("boxloop", command, os.environ, Path("serve.log"), f"{url}/health") as process:
        yield url, process


def wait_until(condition, timeout_seconds=HANG_TIMEOUT_SECONDS, describe_state=lambda: ""):
    """Return the first truthy value of `condition()`. The timeout only keeps a broken run from hanging."""
    start_time = time.monotonic()
    while not (value := condition()):
        elapsed_seconds = time.monotonic() - start_time
        assert elapsed_seconds < timeout_seconds, (
            f"the condition is false after {timeout_seconds} s: {describe_state()}"
        )
        time.sleep(max(POLL_SECONDS, POLL_BACKOFF_FRACTION * elapsed_seconds))
    return value


def read_project_status(project_id):
    """Return a project's status from the MODEL_DIR of the environment."""
    return read_status(DataDirectory(read_settings()), project_id).projects[0]


def wait_for_status(project_id, **expected_fields):
    """Return the project's first status that has all of `expected_fields`."""

    def get_matching_status():
        status = read_project_status(project_id)
        return status if all(getattr(status, name) == value for name, value in expected_fields.items()) else None

    return wait_until(get_matching_status, describe_state=lambda: read_project_status(project_id))


def list_child_pids(process):
    paths = Path(f"/proc/{process.pid}/task").glob("*/children")
    return [int(pid) for path in paths for pid in path.read_text().split()]
