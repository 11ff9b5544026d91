"""The commands that change a project's settings and its version in use."""

from pathlib import Path
from typing import Annotated

import typer

from boxloop.cli.commands.options import (
    LABELS_HELP,
    DetectorOption,
    ImagesOption,
    InitOption,
    LabelConfigOption,
    ProjectId,
    load_settings,
)
from boxloop.cli.commands.status import print_status

app = typer.Typer()


@app.command("set")
def update_project_settings(
    project_id: ProjectId,
    strategy: Annotated[str | None, typer.Option(help="Such as default, cald or random.")] = None,
    detector: DetectorOption = None,
    threshold: Annotated[str | None, typer.Option(help="From 0 to 1, or learned.")] = None,
    paused: Annotated[bool | None, typer.Option("--pause/--resume", help="Applies to training and ranking.")] = None,
    reset: Annotated[bool, typer.Option("--reset", help="Restore the server's settings first.")] = False,
    initial_source: InitOption = None,
    test_tasks: Annotated[
        str | None, typer.Option(metavar="IDS", help="Pin tasks as the test set, such as 4,10-30; or none.")
    ] = None,
    test_file: Annotated[Path | None, typer.Option(exists=True, help=f"Pin a test set. {LABELS_HELP}")] = None,
    image_directory: ImagesOption = None,
    label_config: LabelConfigOption = None,
) -> None:
    """Change one project's settings, as the dashboard does."""
    from boxloop.cli.initial_model import NO_INITIAL_MODEL, check_initial_source, set_initial_model
    from boxloop.cli.labeled_files import LabeledFiles
    from boxloop.cli.pinned_test_set import pin_test_set, read_test_set
    from boxloop.storage.data_directory import DataDirectory
    from boxloop.storage.project_settings import ProjectSettings

    if test_file is None and (image_directory or label_config):
        raise typer.BadParameter("--images and --label-config apply only to --test-file.")
    changes = dict(ProjectSettings()) if reset else {}
    options = {"strategy": strategy, "detector": detector, "threshold": threshold, "paused": paused}
    for name, value in options.items():
        if value is not None:
            changes[name] = None if value == "learned" else value
    data = DataDirectory(load_settings())
    directory = data.get_known_project(project_id)
    # Every option is validated before anything is stored. The initial model's import is its own validation.
    new_settings = directory.validate_settings(**changes)
    if initial_source is not None and initial_source != NO_INITIAL_MODEL:
        check_initial_source(new_settings.apply_to(data.settings), initial_source)
    test_set = None
    if test_tasks is not None or test_file:
        files = LabeledFiles(test_file, image_directory, label_config) if test_file else None
        test_set = read_test_set(data, project_id, test_tasks, files, typer.echo)
    if initial_source is not None:
        set_initial_model(data, project_id, initial_source, typer.echo)
    if test_set:
        pin_test_set(directory, test_set, typer.echo)
    directory.update_settings(**changes)
    print_status(project_id)


@app.command("rollback")
def roll_back_version(
    project_id: ProjectId,
    version: Annotated[int | None, typer.Argument(min=1, help="The one before the current, if omitted.")] = None,
    unpin: Annotated[bool, typer.Option("--release", help="Unpin it, so that newer versions can replace it.")] = False,
) -> None:
    """Return to a previous model version, and pin it until --release."""
    from boxloop.storage.data_directory import DataDirectory

    project_directory = DataDirectory(load_settings()).get_known_project(project_id)
    if version or not unpin:
        project_directory.pin_version(version)
    if unpin:
        project_directory.unpin_version()
    current_number = project_directory.versions.get_current_number()
    end_condition = "a newer one is promoted" if unpin else f"`boxloop rollback {project_id} --release`"
    typer.echo(f"Version {current_number} is in use until {end_condition}.")
