"""`boxloop evaluate`: scores a saved model or a project's version on labeled images."""

from collections.abc import Sequence
from contextlib import ExitStack
from dataclasses import replace
from pathlib import Path

import numpy as np

from boxloop.cli.echo import Echo
from boxloop.cli.labeled_files import LabeledFiles
from boxloop.cli.progress import show_progress_bars
from boxloop.cli.synced_snapshot import open_synced_snapshot
from boxloop.cli.trainer_factory import create_cached_trainer
from boxloop.cli.unused_settings import check_prediction_settings
from boxloop.label_studio.label_config import LabelConfig, parse_config
from boxloop.pipeline.dataset import ProjectDataset, load_dataset
from boxloop.services.container import Services
from boxloop.services.preannotation import resolve_thresholds
from boxloop.settings import Settings
from boxloop.storage.project_directory import ProjectDirectory
from boxloop.storage.version_records import Version
from boxloop_model.data.boxes import Array
from boxloop_model.data.class_names import format_class_names
from boxloop_model.data.dataset import Dataset, LabeledImage
from boxloop_model.data.formats.names import SCORING_SPLITS
from boxloop_model.errors import BoxloopError
from boxloop_model.evaluation.error_images import write_worst_images
from boxloop_model.evaluation.report import Evaluation, EvaluationReport, ModelOutput
from boxloop_model.evaluation.report_plots import write_plots
from boxloop_model.interfaces import DetectionModel, predict_all
from boxloop_model.utils.directories import check_empty_directory
from boxloop_model.utils.files import write_atomically
from boxloop_model.utils.progress import Stage

REPORT_FILE = "report.json"
WORST_IMAGE_DIRECTORY = "worst"


def evaluate_model(
    settings: Settings, model_directory: Path, files: LabeledFiles, output_directory: Path | None, echo: Echo
) -> EvaluationReport:
    if output_directory:
        check_empty_directory(output_directory)
    for line in check_prediction_settings(settings, applies_threshold=True):
        echo(line)
    dataset = _read_files(files, echo)
    model = create_cached_trainer(settings).load(model_directory)
    thresholds = model.thresholds if settings.threshold is None else np.full(len(model.labels), settings.threshold)
    return _evaluate(model, thresholds, dataset, output_directory, echo)


def evaluate_version(
    services: Services,
    project_id: int,
    version_number: int | None,
    files: LabeledFiles | None,
    output_directory: Path | None,
    echo: Echo,
) -> EvaluationReport:
    """Score a version, by default the one in use, on `files` or else on labeled tasks that it was not trained on."""
    if output_directory:
        check_empty_directory(output_directory)
    directory = services.data.get_known_project(project_id)
    version = _get_version(directory, version_number)
    model = services.models.load_version(directory.versions, version.number)
    threshold = directory.read_settings().apply_to(services.settings).threshold
    if files:
        record = services.data.read_known_record(project_id)
        thresholds = _resolve_thresholds(model, parse_config(record.label_config), threshold)
        return _evaluate(model, thresholds, _read_files(files, echo), output_directory, echo)
    with ExitStack() as stack:
        with show_progress_bars() as report_progress:
            snapshot, messages = stack.enter_context(open_synced_snapshot(services, project_id, report_progress))
            project_dataset = load_dataset(snapshot.context, snapshot.images)
        for message in messages:
            echo(message)
        config = snapshot.context.config
        dataset = Dataset(config.labels, _select_unseen_examples(project_dataset, version, echo))
        return _evaluate(model, _resolve_thresholds(model, config, threshold), dataset, output_directory, echo)


def _get_version(directory: ProjectDirectory, number: int | None) -> Version:
    versions = directory.versions
    if version := versions.get(number) if number else versions.get_current():
        return version
    if number and (kept_numbers := ", ".join(map(str, versions.list_numbers()))):
        raise BoxloopError(f"Project {directory.id} has no version {number}. Give one of {kept_numbers} as --version.")
    raise BoxloopError(f"Project {directory.id} has no model yet. Annotate some tasks first.")


def _resolve_thresholds(model: DetectionModel, config: LabelConfig, setting: float | None) -> Array:
    binding_by_name = {binding.label.name: binding for binding in config.bindings}
    return resolve_thresholds(model, [binding_by_name.get(label.name) for label in model.labels], setting)


def _read_files(files: LabeledFiles, echo: Echo) -> Dataset:
    with show_progress_bars() as report_progress:
        dataset = files.read(SCORING_SPLITS, report_progress)
    for line in dataset.exclusions.format_lines():
        echo(line)
    if not _has_boxes(dataset.examples):
        raise BoxloopError(f"{files.path} has no boxes to score against. Add annotations.")
    return dataset


def _select_unseen_examples(dataset: ProjectDataset, version: Version, echo: Echo) -> list[LabeledImage]:
    """Return the test set, else the version's validation set, else all images that it was not trained on."""
    trained_keys = {example.image.key for example in dataset.select(version.task_ids).examples}
    unseen_ids = version.validation_task_ids or dataset.exclude(version.task_ids).task_ids
    unseen = dataset.test_set or dataset.select(unseen_ids)
    examples = [
        replace(example, name=example.name or f"task {task_id}")
        for task_id, task_examples in unseen.by_task.items()
        for example in task_examples
        if example.image.key not in trained_keys
    ]
    if not _has_boxes(examples):
        raise BoxloopError(
            f"Version {version.number} has no validation set, and was trained on every task that has boxes. "
            "Give labeled images that it has not seen as LABELS, or an earlier --version."
        )
    if dataset.test_set:
        echo(f"Scoring version {version.number} on {len(examples)} images of the test set.")
    elif version.validation_task_ids:
        echo(f"Scoring version {version.number} on its validation set.")
    else:
        echo(f"Scoring version {version.number} on the tasks that it was not trained on. They are not a random sample.")
    return examples


def _evaluate(
    model: DetectionModel, thresholds: Array, dataset: Dataset, output_directory: Path | None, echo: Echo
) -> EvaluationReport:
    _check_class_names(model, dataset, echo)
    with show_progress_bars() as report_progress:
        images = [example.image for example in dataset.examples]
        predictions = predict_all(model, images, Stage.PREDICTING, report_progress)
    evaluation = Evaluation.align_classes(dataset, ModelOutput(model.labels, thresholds, predictions))
    report = evaluation.create_report()
    if output_directory:
        write_atomically(output_directory / REPORT_FILE, report.model_dump_json(indent=2).encode())
        write_plots(evaluation, report, output_directory)
        image_count = write_worst_images(evaluation, output_directory / WORST_IMAGE_DIRECTORY)
        echo(f"Wrote {REPORT_FILE}, the plots and the {image_count} worst images to {output_directory}.")
    return report


def _check_class_names(model: DetectionModel, dataset: Dataset, echo: Echo) -> None:
    model_names = [label.name for label in model.labels]
    class_indices = {index for example in dataset.examples for index in example.boxes.classes.tolist()}
    annotated_names = [dataset.labels[index].name for index in sorted(class_indices)]
    listed_names = {label.name for label in dataset.labels}
    if listed_names.isdisjoint(model_names):
        raise BoxloopError(
            f"The model's classes are {format_class_names(model_names)}, but the annotations have "
            f"{format_class_names(annotated_names)}. Classes are matched by name, so rename those of the annotations."
        )
    if names := [name for name in annotated_names if name not in model_names]:
        echo(f"The model lacks the classes {format_class_names(names)}, which score 0.")
    if names := [name for name in model_names if name not in listed_names]:
        echo(f"The annotations lack the classes {format_class_names(names)}, whose detections count as false.")


def _has_boxes(examples: Sequence[LabeledImage]) -> bool:
    return any(len(example.boxes) for example in examples)
