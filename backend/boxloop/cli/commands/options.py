"""The arguments and options that several commands share."""

from pathlib import Path
from typing import TYPE_CHECKING, Annotated, Any

import typer

from boxloop_model.data.formats.names import DatasetFormat

if TYPE_CHECKING:
    from boxloop.settings import Settings

PROJECT_ID_HELP = "The number in the project's URL: /projects/NUMBER/data."
ProjectId = Annotated[int, typer.Argument(min=1, help=PROJECT_ID_HELP)]
ModelSource = Annotated[
    str, typer.Argument(metavar="PROJECT_ID|MODEL", help="A project's number or a model directory.")
]
OptionalProjectId = Annotated[int | None, typer.Argument(min=1, help="All projects if omitted.")]
RedisOption = Annotated[str | None, typer.Option("--redis", help="Such as redis://localhost:6379/0.", metavar="URL")]
JsonOption = Annotated[bool, typer.Option("--json", help="Print JSON instead of text.")]
DetectorOption = Annotated[
    str | None,
    typer.Option(
        help="auto, quick, compact, open-vocabulary, faster-rcnn, retinanet, ssd, "
        "or a transformers model's name or directory."
    ),
]
ImagesOption = Annotated[
    Path | None,
    typer.Option("--images", exists=True, file_okay=False, help="The images' directory; optional for YOLO and VOC."),
]
LabelConfigOption = Annotated[
    Path | None,
    typer.Option(exists=True, dir_okay=False, help="The project's label config (XML), for Label Studio's JSON."),
]
InitOption = Annotated[
    str | None,
    typer.Option(
        "--init",
        metavar="MODEL",
        help="Start from a boxloop model, a project's number, an Ultralytics ONNX file or a transformers detector.",
    ),
]
FormatOption = Annotated[DatasetFormat, typer.Option("--format", help="The format of the boxes.")]
LABELS_HELP = "A COCO file, Label Studio's JSON export, or a YOLO or VOC directory."


def parse_project_id(source: str) -> int | None:
    """Return None if `source` is a model directory."""
    if source.isdecimal() and int(source) > 0:
        return int(source)
    if not Path(source).is_dir():
        raise typer.BadParameter(f"{source!r} is neither a project's number nor a model directory.")
    return None


def load_settings(**options: Any) -> Settings:
    """Read the settings, which `options` override, and start logging at their level."""
    from boxloop.logs import configure_logging
    from boxloop.settings import read_settings

    settings = read_settings(**options)
    configure_logging(settings.log_level)
    return settings
