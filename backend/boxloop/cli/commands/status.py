"""The commands that show the state of a project."""

from typing import Annotated

import typer

from boxloop.cli.commands.options import JsonOption, OptionalProjectId, ProjectId, load_settings

app = typer.Typer()


@app.command("status")
def print_status(project_id: OptionalProjectId = None, as_json: JsonOption = False) -> None:
    """Show the model version, its labeled tasks, the current stage and the last error."""
    from boxloop.cli.formatting import format_status
    from boxloop.services.status import read_status
    from boxloop.storage.data_directory import DataDirectory

    status = read_status(DataDirectory(load_settings()), project_id)
    if as_json:
        typer.echo(status.model_dump_json(indent=2))
    else:
        typer.echo("\n".join(format_status(status)))


@app.command("queue")
def print_queue(
    project_id: ProjectId,
    as_json: JsonOption = False,
    as_csv: Annotated[bool, typer.Option("--csv", help="Print CSV instead of text.")] = False,
) -> None:
    """List the ranked tasks, each with the strategy's score, the model's confidence and the reason."""
    from boxloop.cli.queue_output import format_queue_csv, format_queue_json, format_queue_table
    from boxloop.services.queue_listing import list_ranked_tasks
    from boxloop.storage.data_directory import DataDirectory

    if as_json and as_csv:
        raise typer.BadParameter("--json and --csv exclude each other. Give one of them.")
    settings = load_settings()
    tasks = list_ranked_tasks(settings, DataDirectory(settings).get_known_project(project_id))
    if as_json:
        typer.echo(format_queue_json(tasks))
    elif as_csv:
        typer.echo(format_queue_csv(tasks), nl=False)
    else:
        typer.echo("\n".join(format_queue_table(tasks)))
