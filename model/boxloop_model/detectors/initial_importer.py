"""Copies a user's model into the directory of an initial model, so that it no longer depends on its source."""

import shutil
from collections.abc import Sequence
from pathlib import Path

import numpy as np
from PIL import Image

from boxloop_model.data.class_names import format_class_names
from boxloop_model.data.dataset import Label
from boxloop_model.data.images import LazyImage
from boxloop_model.detectors.initial.model import Detector, InitialModel
from boxloop_model.detectors.initial.pickles import check_not_pickle
from boxloop_model.detectors.initial.record import MODEL_DIRECTORY, ONNX_FILE, RECORD_FILE, InitialModelRecord
from boxloop_model.detectors.initial.ultralytics_onnx import UltralyticsDetector
from boxloop_model.detectors.model_files import METADATA_FILE
from boxloop_model.detectors.pretrained_classes import UNUSED_CLASS_NAME
from boxloop_model.detectors.registry import DetectorRegistry
from boxloop_model.detectors.settings import HUB_NAME_PATTERN, check_detector
from boxloop_model.errors import WeightsError
from boxloop_model.interfaces import DetectionModel
from boxloop_model.runtime.weights import CONFIG_FILE, find_weights
from boxloop_model.utils.directories import iterate_files
from boxloop_model.utils.files import write_atomically
from boxloop_model.utils.hashing import compute_file_digest, compute_hash

BLANK_IMAGE = LazyImage("blank", (64, 48), lambda: Image.new("RGB", (64, 48)))


def import_initial_model(
    source: str, name: str, labels: Sequence[Label], directory: Path, registry: DetectorRegistry
) -> InitialModel:
    """Write the model `source` to the empty `directory`. Raise WeightsError unless it can detect one of `labels`.

    `source` is a saved boxloop model, an Ultralytics ONNX file, or a transformers model's directory or hub name.
    """
    check_not_pickle(source)
    path = Path(source).expanduser()
    detector: Detector
    if path.is_file():
        detector = UltralyticsDetector(path)
        detector.predict(BLANK_IMAGE)  # checks the graph's layout
        shutil.copyfile(path, directory / ONNX_FILE)
        UltralyticsDetector(directory / ONNX_FILE)  # fails if the weights are in further files
    else:
        detector = _load_model_directory(source, registry)
        detector.save(directory / MODEL_DIRECTORY)
    record = InitialModelRecord(
        name=name,
        fingerprint=compute_hash([compute_file_digest(each).hex() for each in iterate_files(directory)]),
        class_names=[label.name for label in detector.labels],
        thresholds=np.asarray(detector.thresholds).tolist(),
    )
    write_atomically(directory / RECORD_FILE, record.model_dump_json(indent=1).encode())
    model = registry.initial_models.open(directory)
    if not model.compute_class_map(labels).any():
        raise WeightsError(
            f"No class of {name} matches a label. It has {format_class_names(record.class_names)}; the labels are "
            f"{format_class_names(label.name for label in labels)}. Rename the labels, or name its classes in the "
            'label config: <Label value="..." predicted_values="...">.'
        )
    return model


def _load_model_directory(source: str, registry: DetectorRegistry) -> DetectionModel:
    path = Path(source).expanduser()
    if (path / METADATA_FILE).is_file():
        return registry.load(path)
    is_hub_name = HUB_NAME_PATTERN.fullmatch(source) and not path.exists() and path.suffix.lower() != ".onnx"
    if not (is_hub_name or (path / CONFIG_FILE).is_file()):
        cause = f"has neither {METADATA_FILE} nor {CONFIG_FILE}" if path.exists() else "does not exist"
        raise WeightsError(
            f"{source} {cause}. Give a boxloop model's directory, a project's number, an Ultralytics ONNX file, "
            "or a transformers detection model's directory or hub name."
        )
    detector_name = check_detector(source if is_hub_name else str(path.resolve()))
    class_names = find_weights(detector_name, None).config.get("id2label", {}).values()
    labels = [Label(name) for name in dict.fromkeys(class_names) if name != UNUSED_CLASS_NAME]
    if not labels:
        raise WeightsError(f"{source} does not name its classes. Add id2label to its {CONFIG_FILE}.")
    return registry.get_trainer(detector_name).train(labels, [])
