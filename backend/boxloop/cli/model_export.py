"""The model's part of `boxloop export`: its weights, labels, ONNX graphs and model card."""

import json
import platform
from pathlib import Path

from boxloop.cli.echo import Echo
from boxloop.cli.export_files import CARD_FILE, COCO_FILE, LABELS_FILE, ONNX_FILE, PLAIN_ONNX_FILE, VERSION_FILE
from boxloop.cli.model_card import OUTLINE_NOTICE, ModelCard, OnnxReport, PlainGraphReport, Provenance
from boxloop.cli.progress import show_progress_bars
from boxloop.cli.trainer_factory import create_cached_trainer
from boxloop.services.scores import compute_prequential_score
from boxloop.settings import Settings
from boxloop.storage.version_records import Version
from boxloop_model.data.boxes import Size
from boxloop_model.interfaces import DetectionModel
from boxloop_model.utils.directories import check_empty_directory
from boxloop_model.utils.files import write_atomically
from boxloop_model.utils.progress import ProgressCallback, Stage

DEFAULT_IMAGE_SIZE = (640, 480)
"""The width and height for which the ONNX graph is built and timed if no labeled image is known."""


def export_model_directory(settings: Settings, model_directory: Path, output_directory: Path, echo: Echo) -> None:
    """Export a model that `boxloop train` or a project has saved."""
    check_empty_directory(output_directory)
    model = create_cached_trainer(settings).load(model_directory)
    if version := Version.read_if_valid(model_directory / VERSION_FILE):
        provenance = Provenance.from_version(version)
    else:
        provenance = Provenance(model.name, "Trained by boxloop.", compute_prequential_score(model))
    with show_progress_bars() as report_progress:
        messages = write_model_files(model, provenance, None, output_directory, report_progress)
    for message in messages:
        echo(message)
    echo(f"Wrote the {model.name} model to {output_directory}; {CARD_FILE} describes it.")


def write_model_files(
    model: DetectionModel,
    provenance: Provenance,
    image_size: Size | None,
    directory: Path,
    report_progress: ProgressCallback,
) -> list[str]:
    """Write all files of `model`, and return messages for the user. `image_size` is a typical image's, if known."""
    from boxloop_model.detectors.segmentation.model import get_detector
    from boxloop_model.export.onnx_conversion import ExportError

    model.save(directory)
    write_atomically(directory / LABELS_FILE, json.dumps([label.name for label in model.labels]).encode())
    detector = get_detector(model)
    messages = [] if detector is model else [OUTLINE_NOTICE]
    onnx_report = None
    plain_graph_report = None
    report_progress(Stage.WRITING_ONNX, 0, 1)
    try:
        onnx_report = _write_onnx_file(detector, image_size, directory / ONNX_FILE)
        plain_graph_report = _write_plain_onnx_file(detector, directory / PLAIN_ONNX_FILE)
    except ExportError as error:
        messages.append(f"There is no {PLAIN_ONNX_FILE if onnx_report else ONNX_FILE}: {error}.")
    report_progress(Stage.WRITING_ONNX, 1, 1)
    card = ModelCard(
        model, provenance, (directory / COCO_FILE).exists(), onnx_report, plain_graph_report, detector is not model
    )
    write_atomically(directory / CARD_FILE, card.format_markdown().encode())
    return messages


def _write_onnx_file(model: DetectionModel, image_size: Size | None, path: Path) -> OnnxReport:
    import torch

    from boxloop_model.detectors.quick.model import QuickModel
    from boxloop_model.export.latency import measure_latency_ms
    from boxloop_model.export.onnx_conversion import ExportError
    from boxloop_model.export.onnx_writer import write_onnx

    if image_size is None and isinstance(model, QuickModel) and model.tiling.tile_scale > 1:
        raise ExportError(
            "this model splits images into tiles, and the size of its images is not known here; "
            "export it from its project, or export a compact model"
        )
    image_size = image_size or DEFAULT_IMAGE_SIZE
    write_onnx(model, image_size, path)
    processor_name = torch.cpu.get_capabilities().get("cpu_name") or platform.machine()
    return OnnxReport(path.stat().st_size, image_size, measure_latency_ms(path, image_size), processor_name)


def _write_plain_onnx_file(model: DetectionModel, path: Path) -> PlainGraphReport | None:
    """Only a compact model has a plain graph."""
    from boxloop_model.detectors.compact.model import CompactModel
    from boxloop_model.export.plain_graph import write_plain_onnx

    if not isinstance(model, CompactModel):
        return None
    write_plain_onnx(model, path)
    tile_count = len(model.metadata.tiling.create_tiles(model.metadata.size))
    return PlainGraphReport(model.network.backbone_input_size, tile_count)
