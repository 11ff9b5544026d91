"""The commands that start boxloop and connect it to Label Studio."""

from pathlib import Path
from typing import Annotated

import typer

from boxloop.cli.commands.options import (
    PROJECT_ID_HELP,
    DetectorOption,
    OptionalProjectId,
    ProjectId,
    RedisOption,
    load_settings,
)
from boxloop_model.data.shapes import Shape
from boxloop_model.errors import BoxloopError

DEFAULT_PORT = 9090
app = typer.Typer()


@app.command("serve")
def start_server(
    host: Annotated[str, typer.Option(help="Beyond loopback, callers need a password.")] = "127.0.0.1",
    port: Annotated[int, typer.Option(min=1, max=65535)] = DEFAULT_PORT,
    redis_url: RedisOption = None,
    detector: DetectorOption = None,
) -> None:
    """Run the backend. With --redis, `boxloop worker` does the training."""
    from boxloop.server import run

    run.serve(load_settings(redis_url=redis_url, detector=detector), host, port)


@app.command("worker")
def start_worker(redis_url: RedisOption = None, detector: DetectorOption = None) -> None:
    """Run cycles for a server that has the same --redis and MODEL_DIR."""
    from boxloop.jobs.worker import run_worker

    run_worker(load_settings(redis_url=redis_url, detector=detector))


@app.command("connect")
def connect_project(
    project_id: Annotated[int | None, typer.Argument(min=1, help=PROJECT_ID_HELP)] = None,
    connects_all: Annotated[bool, typer.Option("--all", help="Every project that has boxes to draw.")] = False,
    backend_url: Annotated[str | None, typer.Option(help="The URL at which Label Studio reaches boxloop.")] = None,
) -> None:
    """Make a project take its task order and its pre-annotations from boxloop."""
    from boxloop.cli.connect import Connector
    from boxloop.settings import parse_base_url

    if connects_all == (project_id is not None):
        raise typer.BadParameter("Give either a project's number or --all.")
    try:
        url = parse_base_url(backend_url) if backend_url else None
    except ValueError as error:
        raise typer.BadParameter(str(error), param_hint="--backend-url") from error
    connector = Connector(load_settings(), url, DEFAULT_PORT, typer.echo)
    if project_id is None:
        connector.connect_all_projects()
    else:
        connector.connect_project(project_id)


@app.command("disconnect")
def disconnect_project(project_id: ProjectId) -> None:
    """Remove the backend and restore the project's settings. Annotations, predictions and models are kept."""
    from boxloop.cli.connect import Connector

    Connector(load_settings(), None, DEFAULT_PORT, typer.echo).disconnect_project(project_id)


@app.command("dashboard")
def print_dashboard_link() -> None:
    """Print a link that opens the dashboard, signed in."""
    from boxloop.cli.demo import get_demo_model_dir
    from boxloop.server.auth import create_dashboard_link
    from boxloop.storage.data_directory import DataDirectory

    settings = load_settings()
    for model_dir in (settings.model_dir, get_demo_model_dir(settings.model_dir)):
        data = DataDirectory(settings.model_copy(update={"model_dir": model_dir}))
        if server := data.get_running_server():
            typer.echo(create_dashboard_link(server.url, settings.basic_auth_user, data.password))
            return
    raise BoxloopError("The server is not running. Start `boxloop serve` or `boxloop demo` with this MODEL_DIR.")


@app.command("doctor")
def check_installation(project_id: OptionalProjectId = None, redis_url: RedisOption = None) -> None:
    """Check everything from the token to the order of the queue, with a remedy for each failure."""
    from boxloop.cli.doctor import Doctor

    doctor = Doctor(load_settings(redis_url=redis_url), typer.echo)
    doctor.run(project_id)
    raise typer.Exit(1 if doctor.failure_count else 0)


@app.command("demo")
def start_demo(
    image_directory: Annotated[
        Path | None,
        typer.Argument(metavar="folder", exists=True, file_okay=False, help="Sample images if omitted."),
    ] = None,
    labels: Annotated[str | None, typer.Option(help="For your own images, such as cat,dog.")] = None,
    port: Annotated[int, typer.Option(min=1, max=65535, help="Label Studio's port; a free one if it is used.")] = 8080,
    shape: Annotated[Shape, typer.Option(help="The shape that annotators draw.")] = Shape.BOX,
) -> None:
    """Start a Label Studio and boxloop on this machine, with a project ready to label."""
    from boxloop.cli.demo.run import run_demo

    run_demo(load_settings(), image_directory, labels, port, typer.echo, shape)
