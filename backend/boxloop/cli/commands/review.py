"""The commands that check a project's annotations, and estimate what its model could label."""

import math
from functools import partial
from typing import Annotated

import typer

from boxloop.cli.commands.options import JsonOption, ProjectId, load_settings

app = typer.Typer()


@app.command("audit")
def audit_labels(project_id: ProjectId, as_json: JsonOption = False) -> None:
    """List likely missing boxes, wrong classes and inexact boxes. It changes no annotation."""
    import json

    from boxloop.cli.formatting import format_audit
    from boxloop.cli.progress import show_progress_bars
    from boxloop.pipeline.audit import audit_project
    from boxloop.pipeline.snapshot import open_snapshot
    from boxloop.services.container import Services

    services = Services(load_settings())
    with show_progress_bars() as progress, open_snapshot(services, project_id, progress, sync_first=True) as snapshot:
        report = audit_project(snapshot.context, snapshot.images, services.models)
    if as_json:
        typer.echo(json.dumps(report.model_dump()["suspects"], indent=2))  # the stored key of `report.issues`
    else:
        typer.echo("\n".join(format_audit(report)))
        if issue_count := len(report.new_class_issues):
            typer.echo(f"Tasks that may show a new class: {issue_count}. `boxloop review {project_id}` lists them.")


@app.command("review")
def print_review_queue(
    project_id: ProjectId,
    dismissed_ids: Annotated[
        list[int] | None,
        typer.Option("--dismiss", metavar="TASK_ID", help="Remove this task from the queue. Can be repeated."),
    ] = None,
    restored_ids: Annotated[
        list[int] | None, typer.Option("--restore", metavar="TASK_ID", help="Undo --dismiss. Can be repeated.")
    ] = None,
    as_json: JsonOption = False,
) -> None:
    """List the tasks to check: conflicts, likely label errors, and old tasks that may show a new class."""
    if dismissed_ids and restored_ids:
        raise typer.BadParameter("Give either --dismiss or --restore.")
    from boxloop.cli.review import format_review, review_project
    from boxloop.services.container import Services

    services = Services(load_settings())
    warn = partial(typer.echo, err=True)
    report = review_project(services, project_id, dismissed_ids or (), restored_ids or (), warn)
    typer.echo(report.model_dump_json(indent=2) if as_json else format_review(report, project_id))


@app.command("estimate")
def print_labeling_estimate(
    project_id: ProjectId,
    min_confidence: Annotated[
        float | None,
        typer.Option("--confidence", metavar="MIN_CONFIDENCE", min=0, max=1, help="0.3 to 0.9 if omitted."),
    ] = None,
    as_json: JsonOption = False,
) -> None:
    """Estimate the share of the unlabeled tasks that the model would get wholly right."""
    if min_confidence is not None and math.isnan(min_confidence):
        raise typer.BadParameter("--confidence must be a number from 0 to 1.")
    from boxloop.cli.estimate import estimate_project, format_estimate
    from boxloop.services.container import Services

    estimate = estimate_project(Services(load_settings()), project_id, min_confidence, partial(typer.echo, err=True))
    if as_json:
        typer.echo(estimate.model_dump_json(indent=2, exclude={"format", "display_hash"}))
    else:
        typer.echo("\n".join(format_estimate(estimate)))
