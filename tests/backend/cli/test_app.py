"""The set of commands, and the modules that they import."""

import subprocess
import sys
import tomllib
from pathlib import Path

import pytest
from typer.main import get_command
from typer.testing import CliRunner

from boxloop.cli import app
from support.processes import invoke_boxloop


def test_the_command_names_are_the_documented_ones():
    expected = """serve worker connect disconnect dashboard doctor demo status queue set rollback audit review estimate
        export train predict evaluate simulate"""
    assert list(get_command(app).commands) == expected.split()


def test_the_version_is_that_of_the_package():
    project = tomllib.loads((Path(__file__).parents[3] / "pyproject.toml").read_text())["project"]
    assert invoke_boxloop("--version") == f"boxloop {project['version']}\n"


@pytest.mark.parametrize("command", ["connect", "connect 1 --all", "export . --out out --format yolo"])
def test_contradictory_arguments_are_wrong_usage(command):
    assert CliRunner().invoke(app, command.split()).exit_code == 2


def test_the_server_and_the_status_commands_do_not_import_torch():
    modules = (
        "boxloop.cli, boxloop.cli.formatting, boxloop.services.status, boxloop.services.connection, boxloop.server.run"
    )
    subprocess.run([sys.executable, "-c", f"import sys, {modules}; assert 'torch' not in sys.modules"], check=True)
