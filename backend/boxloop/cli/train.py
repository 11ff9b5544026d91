"""`boxloop train`: trains a detector on annotation files, without Label Studio."""

from pathlib import Path
from tempfile import TemporaryDirectory

from boxloop.cli.compact_files import check_unlabeled_option, train_with_teacher
from boxloop.cli.echo import Echo
from boxloop.cli.export_files import list_model_descriptions
from boxloop.cli.initial_model import check_initial_source, import_source
from boxloop.cli.labeled_files import LabeledFiles
from boxloop.cli.progress import show_progress_bars
from boxloop.cli.trainer_factory import create_cached_trainer
from boxloop.cli.unused_settings import check_training_settings
from boxloop.settings import Settings
from boxloop.storage.data_directory import DataDirectory
from boxloop_model.data.class_names import format_class_names
from boxloop_model.data.formats.names import TRAINING_SPLITS, Split
from boxloop_model.data.shapes import Shape
from boxloop_model.errors import BoxloopError, WeightsError
from boxloop_model.interfaces import DetectionModel


def train_on_files(
    settings: Settings,
    annotation_path: Path,
    image_directory: Path | None,
    output_directory: Path,
    echo: Echo,
    label_config_file: Path | None = None,
    unlabeled_directory: Path | None = None,
    split: Split | None = None,
    shape: Shape = Shape.BOX,
    initial_source: str | None = None,
) -> None:
    """Train on `annotation_path`, in any format that `LabeledFiles` reads, and save the model.

    `unlabeled_directory` holds images on which a teacher's predictions train a compact model too.
    `initial_source` names an initial model for the quick detector, which may be that teacher.
    """
    if unlabeled_directory:
        check_unlabeled_option(settings)
    if initial_source:
        check_initial_source(settings, initial_source, is_teacher=bool(unlabeled_directory))
    _check_output_directory(output_directory)
    output_directory.parent.mkdir(parents=True, exist_ok=True)  # fails now rather than after the training
    with show_progress_bars() as report_progress:
        files = LabeledFiles(annotation_path, image_directory, label_config_file, split, shape)
        dataset = files.read(TRAINING_SPLITS, report_progress)
    image_count = len(dataset.examples)
    warnings = check_training_settings(settings, image_count, has_teacher=bool(unlabeled_directory))
    for line in [*dataset.exclusions.format_lines(), *warnings]:
        echo(line)
    messages: list[str] = []
    with show_progress_bars() as report_progress, TemporaryDirectory() as initial_directory:
        trainer = create_cached_trainer(settings)
        if initial_source:
            data = DataDirectory(settings)
            import_source(data, trainer, initial_source, dataset.labels, Path(initial_directory), messages.append)
            trainer = trainer.copy_with_initial_model(Path(initial_directory))
        box_count = sum(len(example.boxes) for example in dataset.examples)
        if not box_count and not trainer.has_pretrained_class(dataset.labels):
            raise BoxloopError(f"{annotation_path} has no boxes to train on. Add annotations with a bbox.")
        if shape != Shape.BOX:
            _ = trainer.region_trainer.segmenter.weights  # fails now rather than after the detector's training
        if unlabeled_directory:
            model, teacher_messages = train_with_teacher(trainer, dataset, unlabeled_directory, report_progress)
            messages += teacher_messages
        else:
            model = trainer.train(dataset.labels, dataset.examples, report_progress=report_progress)
        model = trainer.region_trainer.train(model, dataset.examples, report_progress)
        model.save(output_directory)
    for message in [*messages, *_describe_outliner(model)]:
        echo(message)
    echo(f"Classes ({len(dataset.labels)}): {format_class_names(label.name for label in dataset.labels)}")
    echo(f"Trained on {image_count} images with {box_count} boxes. The {model.name} model is in {output_directory}.")


def _describe_outliner(model: DetectionModel) -> list[str]:
    from boxloop_model.detectors.segmentation.model import RegionModel
    from boxloop_model.detectors.segmentation.training import MIN_IMAGE_COUNT

    if not isinstance(model, RegionModel):
        return []
    convention = model.outliner.convention
    if convention.head_iou is None:
        return [f"Outlines come from the pretrained segmenter: learning them takes {MIN_IMAGE_COUNT} outlined images."]
    return [
        f"Outline IoU on held-out images: {convention.frozen_iou:.3f} pretrained, {convention.head_iou:.3f} learned. "
        f"The {'learned' if convention.head else 'pretrained'} outlines are used."
    ]


def _check_output_directory(directory: Path) -> None:
    """Raise unless a model can be written to `directory` without replacing or contradicting any other file."""
    from boxloop_model.detectors.model_files import read_detector_name

    if not directory.exists() or (directory.is_dir() and not any(directory.iterdir())):
        return
    try:
        read_detector_name(directory)
    except WeightsError as error:
        raise BoxloopError(f"{directory} exists and is not a model. Give a new or empty directory as --out.") from error
    if file_names := list_model_descriptions(directory):
        raise BoxloopError(
            f"{directory} holds an exported model or a project's version: {', '.join(file_names)} would not match new "
            "weights. Give a new or empty directory as --out."
        )
