"""`boxloop export`: writes a project's model and annotations in formats that need no boxloop."""

from collections import Counter
from pathlib import Path

from boxloop.cli.compact_project import train_compact_model
from boxloop.cli.echo import Echo
from boxloop.cli.export_annotations import AnnotationWriter, TaskBoxes
from boxloop.cli.export_files import CARD_FILE
from boxloop.cli.export_predictions import select_confident_tasks
from boxloop.cli.model_card import Provenance
from boxloop.cli.model_export import write_model_files
from boxloop.cli.progress import show_progress_bars
from boxloop.cli.synced_snapshot import open_synced_snapshot
from boxloop.pipeline.dataset import ProjectDataset, load_dataset
from boxloop.services.container import Services
from boxloop_model.data.boxes import Size
from boxloop_model.data.exclusions import ExclusionReport
from boxloop_model.data.formats.names import DatasetFormat
from boxloop_model.errors import BoxloopError
from boxloop_model.utils.directories import check_empty_directory


def export_project(
    services: Services,
    project_id: int,
    output_directory: Path,
    include_images: bool,
    echo: Echo,
    is_compact: bool = False,
    dataset_format: DatasetFormat = DatasetFormat.COCO,
    min_confidence: float | None = None,
) -> None:
    """Export the annotations and, if there is one, the current model.

    With `is_compact`, a compact model is trained and exported instead.
    With `min_confidence`, the unlabeled tasks on which the current model is that confident are added.
    If Label Studio cannot be reached, the annotations are those of the last cycle.
    """
    project_directory = services.data.get_known_project(project_id)
    check_empty_directory(output_directory)
    version = project_directory.versions.get_current()
    model = services.models.load_version(project_directory.versions, version.number) if version else None
    if min_confidence is not None and model is None:
        raise BoxloopError(f"Project {project_id} has no model yet. Annotate tasks, or remove --include-predictions.")
    with (
        show_progress_bars() as report_progress,
        open_synced_snapshot(services, project_id, report_progress) as (snapshot, messages),
    ):
        dataset = load_dataset(snapshot.context, snapshot.images)
        tasks = [TaskBoxes(task_id, examples, is_predicted=False) for task_id, examples in dataset.by_task.items()]
        if model and min_confidence is not None:
            confident = select_confident_tasks(snapshot, model, min_confidence)
            tasks += confident.tasks
            messages += confident.messages
        provenance = Provenance.from_version(version, dataset.select(version.task_ids).examples) if version else None
        if is_compact:  # before any file is written, so that an interrupted command can be repeated
            output_directory.mkdir(parents=True, exist_ok=True)  # fails now rather than after the training
            teacher = model
            model, provenance, training_messages = train_compact_model(snapshot, dataset, services.models, version)
            model = services.models.registry.region_trainer.reuse_convention(model, dataset.examples, teacher)
            messages += training_messages
        written = AnnotationWriter(snapshot, output_directory, dataset_format, include_images).write(tasks)
        messages += ExclusionReport(conflict_task_ids=[*dataset.conflict_task_ids]).format_lines() + written.messages
        if dataset.unreadable_task_ids:
            messages.append(
                f"Left out {len(dataset.unreadable_task_ids)} labeled tasks whose image cannot be read; "
                "`boxloop status` gives the causes."
            )
        if model and provenance:
            image_size = _find_most_common_size(dataset)
            messages += write_model_files(model, provenance, image_size, output_directory, report_progress)
    for message in messages:
        echo(message)
    predicted_text = f" and {written.predicted_task_count} model-labelled ones" if written.predicted_task_count else ""
    task_text = f"{written.labeled_task_count} labeled tasks{predicted_text}"
    if provenance:
        subject = "a compact model" if is_compact else provenance.title
        echo(f"Wrote {subject} and {task_text} to {output_directory}; {CARD_FILE} describes them.")
    else:
        echo(f"Wrote {task_text} to {output_directory}. Project {project_id} has no model yet.")


def _find_most_common_size(dataset: ProjectDataset) -> Size | None:
    size_counts = Counter(example.image.size for example in dataset.examples)
    return max(size_counts, key=lambda size: size_counts[size], default=None)
