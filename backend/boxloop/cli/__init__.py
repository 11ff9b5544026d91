"""The command line."""

import sys
from typing import Annotated

import typer

from boxloop.cli.commands import models, project, review, service, status
from boxloop_model.errors import BoxloopError

app = typer.Typer(
    help="Active learning for boxes in Label Studio.",
    no_args_is_help=True,
    add_completion=False,
    pretty_exceptions_enable=False,  # they can print local variables, including the token
)
for command_group in (service, status, project, review, models):
    app.add_typer(command_group.app)


def _print_version(is_requested: bool) -> None:
    if is_requested:
        from importlib.metadata import version

        typer.echo(f"boxloop {version('boxloop')}")
        raise typer.Exit


@app.callback()
def parse_global_options(
    _version: Annotated[
        bool, typer.Option("--version", callback=_print_version, is_eager=True, help="Print the version and exit.")
    ] = False,
) -> None:
    pass


def main() -> None:
    try:
        app()
    except (BoxloopError, OSError) as error:
        sys.exit(f"Error: {error}")
