"""The commands that train, run, score and export models."""

from functools import partial
from pathlib import Path
from typing import Annotated

import typer

from boxloop.cli.commands.options import (
    LABELS_HELP,
    DetectorOption,
    FormatOption,
    ImagesOption,
    InitOption,
    JsonOption,
    LabelConfigOption,
    ModelSource,
    load_settings,
    parse_project_id,
)
from boxloop_model.data.formats.names import DatasetFormat, Split
from boxloop_model.data.shapes import Shape

app = typer.Typer()
ShapeOption = Annotated[Shape, typer.Option(help="The shape to learn and predict.")]


@app.command("export")
def write_export(
    source: ModelSource,
    output_directory: Annotated[Path, typer.Option("--out", help="A new or empty directory.")],
    include_images: Annotated[bool, typer.Option("--images", help="Also write the labeled images.")] = False,
    is_compact: Annotated[
        bool, typer.Option("--compact", help="Train a small real-time model, taught by the project's, and write that.")
    ] = False,
    dataset_format: FormatOption = DatasetFormat.COCO,
    min_confidence: Annotated[
        float | None,
        typer.Option(
            "--include-predictions",
            metavar="MIN_CONFIDENCE",
            min=0,
            max=1,
            help="Add the unlabeled tasks whose boxes all reach this confidence, marked as model-labelled.",
        ),
    ] = None,
) -> None:
    """Write the model as safetensors and ONNX, with a model card and a project's annotations."""
    if project_id := parse_project_id(source):
        from boxloop.cli.export import export_project
        from boxloop.services.container import Services

        services = Services(load_settings())
        export_project(
            services,
            project_id,
            output_directory,
            include_images,
            typer.echo,
            is_compact,
            dataset_format,
            min_confidence,
        )
        return
    if include_images or is_compact:
        raise typer.BadParameter(
            "--images and --compact apply only to a project. For a compact model from files, run "
            "`boxloop train --detector compact`."
        )
    if dataset_format != DatasetFormat.COCO or min_confidence is not None:
        raise typer.BadParameter(
            "--format and --include-predictions apply only to a project. For a model's boxes, run `boxloop predict`."
        )
    from boxloop.cli.model_export import export_model_directory

    export_model_directory(load_settings(), Path(source), output_directory, typer.echo)


@app.command("train")
def train_model(
    labels: Annotated[Path, typer.Argument(exists=True, help=LABELS_HELP)],
    output_directory: Annotated[Path, typer.Option("--out", help="The directory for the model.")],
    image_directory: ImagesOption = None,
    split: Annotated[Split | None, typer.Option(help="Of a YOLO or VOC data set; train if omitted.")] = None,
    detector: DetectorOption = None,
    checkpoint: Annotated[
        str | None, typer.Option(help="Safetensors for a torchvision detector to start from.")
    ] = None,
    seed: Annotated[int | None, typer.Option(min=0)] = None,
    label_config: LabelConfigOption = None,
    unlabeled_directory: Annotated[
        Path | None,
        typer.Option("--unlabeled", exists=True, file_okay=False, help="More images, for the compact detector."),
    ] = None,
    shape: ShapeOption = Shape.BOX,
    initial_source: InitOption = None,
) -> None:
    """Train a model on annotation files."""
    from boxloop.cli.train import train_on_files

    settings = load_settings(detector=detector, checkpoint=checkpoint, seed=seed)
    train_on_files(
        settings,
        labels,
        image_directory,
        output_directory,
        typer.echo,
        label_config,
        unlabeled_directory,
        split,
        shape,
        initial_source,
    )


@app.command("predict")
def predict_boxes(
    model: Annotated[Path, typer.Argument(exists=True, file_okay=False, help="A model or version directory.")],
    source: Annotated[Path, typer.Argument(exists=True, help="A COCO file, or a directory of images.")],
    output_path: Annotated[Path, typer.Option("--out", help="A file or, for YOLO and VOC, a new or empty directory.")],
    image_directory: Annotated[
        Path | None, typer.Option("--images", exists=True, file_okay=False, help="The COCO file's images.")
    ] = None,
    dataset_format: FormatOption = DatasetFormat.COCO,
    preview_directory: Annotated[
        Path | None, typer.Option("--preview", help="A new or empty directory for the images with their boxes drawn.")
    ] = None,
    image_url_prefix: Annotated[
        str | None, typer.Option("--image-url", help="The URL of the images' directory, for --format label-studio.")
    ] = None,
    label_config: LabelConfigOption = None,
) -> None:
    """Predict boxes in images. For a COCO file, the format coco is a list of results with all candidates."""
    from boxloop.cli.predict import predict_on_files
    from boxloop.cli.prediction_output import PredictionOptions

    options = PredictionOptions(dataset_format, preview_directory, image_url_prefix, label_config)
    error_count = predict_on_files(load_settings(), model, source, image_directory, output_path, typer.echo, options)
    if error_count:
        raise typer.Exit(1)


@app.command("evaluate")
def print_evaluation(
    source: ModelSource,
    labels: Annotated[
        Path | None, typer.Argument(exists=True, help=f"{LABELS_HELP} A project's validation set if omitted.")
    ] = None,
    image_directory: ImagesOption = None,
    split: Annotated[Split | None, typer.Option(help="Of a YOLO or VOC data set; test or val if omitted.")] = None,
    label_config: LabelConfigOption = None,
    version: Annotated[int | None, typer.Option(min=1, help="A project's version; the one in use if omitted.")] = None,
    as_json: JsonOption = False,
    output_directory: Annotated[
        Path | None, typer.Option("--out", help="A new or empty directory for plots and the worst images.")
    ] = None,
) -> None:
    """Score a model on labeled images: AP, precision, recall and a confusion matrix."""
    from boxloop.cli.evaluate import evaluate_model, evaluate_version
    from boxloop.cli.evaluation_text import format_evaluation
    from boxloop.cli.labeled_files import LabeledFiles
    from boxloop.services.container import Services

    if labels is None and (image_directory or split or label_config):
        raise typer.BadParameter("--images, --split and --label-config apply only to LABELS.")
    shape = _find_scored_shape(source, version) if labels else Shape.BOX
    files = LabeledFiles(labels, image_directory, label_config, split, shape) if labels else None
    echo = partial(typer.echo, err=True)
    if project_id := parse_project_id(source):
        report = evaluate_version(Services(load_settings()), project_id, version, files, output_directory, echo)
    elif files is None or version:
        raise typer.BadParameter("A model directory needs LABELS, and has no --version.")
    else:
        report = evaluate_model(load_settings(), Path(source), files, output_directory, echo)
    typer.echo(report.model_dump_json(indent=2) if as_json else "\n".join(format_evaluation(report)))


def _find_scored_shape(source: str, version_number: int | None) -> Shape:
    """Return the shape in which to read the labels for the model `source`, a directory or a project."""
    from boxloop.storage.data_directory import DataDirectory
    from boxloop_model.detectors.segmentation.model import read_shapes

    directory = Path(source)
    if project_id := parse_project_id(source):
        versions = DataDirectory(load_settings()).get_known_project(project_id).versions
        directory = versions.get_directory(version_number or versions.get_current_number())
    shapes = set(read_shapes(directory)) - {Shape.BOX}
    return Shape.MASK if len(shapes) > 1 else next(iter(shapes), Shape.BOX)


@app.command("simulate")
def simulate_strategies(
    dataset: Annotated[
        Path, typer.Argument(exists=True, help=f"{LABELS_HELP} Or a directory with pool.json, test.json, images/.")
    ],
    output_directory: Annotated[
        Path, typer.Option("--out", file_okay=False, help="Receives curves.json and curves.png; a rerun resumes.")
    ],
    image_directory: ImagesOption = None,
    strategy_names: Annotated[
        list[str] | None, typer.Option("--strategy", help="Repeatable; default and random if omitted.")
    ] = None,
    budgets: Annotated[str, typer.Option(help="The numbers of labeled images at which to train.")] = "10,20,40",
    seed_count: Annotated[int, typer.Option("--seeds", min=1, max=1000)] = 3,
    detector: DetectorOption = None,
    shape: ShapeOption = Shape.BOX,
) -> None:
    """Replay the loop on labeled data, to measure how many labeled images each strategy needs."""
    from boxloop.cli.simulate import run_simulation

    settings = load_settings(detector=detector)
    strategy_names = strategy_names or ["default", "random"]
    run_simulation(
        settings, dataset, strategy_names, budgets, seed_count, output_directory, typer.echo, image_directory, shape
    )
