"""`boxloop estimate`: how many unlabeled tasks `export --include-predictions` would add, and get wholly right."""

from collections.abc import Iterator

from boxloop.cli.echo import Echo
from boxloop.cli.progress import show_progress_bars
from boxloop.cli.synced_snapshot import open_synced_snapshot
from boxloop.pipeline.labeling_estimate import TaskJob, estimate_labeling
from boxloop.services.container import Services
from boxloop.storage.labeling_estimate import LabelingEstimate
from boxloop_model.analysis.model_labeling import CONFIDENCE_LEVEL, Proportion
from boxloop_model.data.boxes import Boxes

DEFAULT_CONFIDENCES = (0.3, 0.4, 0.5, 0.6, 0.7, 0.8, 0.9)
ROW_FORMAT = "{:<12}{:<22}{:<22}{:<24}{}"


def estimate_project(services: Services, project_id: int, min_confidence: float | None, warn: Echo) -> LabelingEstimate:
    """Return the estimate with the rates at `min_confidence`, or else at DEFAULT_CONFIDENCES."""
    services.data.get_known_project(project_id)
    min_confidences = DEFAULT_CONFIDENCES if min_confidence is None else (min_confidence,)
    with (
        show_progress_bars() as report_progress,
        open_synced_snapshot(services, project_id, report_progress) as (snapshot, messages),
    ):

        def run_job(job: TaskJob, task_id: int) -> list[Boxes]:
            task = snapshot.context.database.tasks.get(task_id)
            return job(services, project_id, task, snapshot.images.get_images(task))

        estimate = estimate_labeling(snapshot, run_job, min_confidences)
    for message in messages:
        warn(message)
    rates = [each for each in estimate.rates if each.min_confidence in min_confidences]
    return estimate.model_copy(update={"rates": rates})


def format_estimate(estimate: LabelingEstimate) -> Iterator[str]:
    task_count = estimate.unlabeled_task_count
    yield (
        f"Version {estimate.version} on {task_count} unlabeled tasks, estimated on "
        f"{len(estimate.sample_task_ids)} random samples, with {CONFIDENCE_LEVEL:.0%} intervals:"
    )
    yield ROW_FORMAT.format("Confidence", "Added", "Added, wholly right", "Right among the added", "Right tasks")
    for rates in estimate.rates:
        proportions = map(_format_proportion, (rates.selected, rates.right, rates.precision))
        task_range = f"{rates.right.low * task_count:.0f} to {rates.right.high * task_count:.0f}"
        yield ROW_FORMAT.format(f"{rates.min_confidence:g}", *proportions, task_range)
    yield "`boxloop export --include-predictions CONFIDENCE` adds the tasks, marked as model-labelled."


def _format_proportion(proportion: Proportion | None) -> str:
    return f"{proportion.fraction:.0%} ({proportion.low:.0%} to {proportion.high:.0%})" if proportion else "-"
