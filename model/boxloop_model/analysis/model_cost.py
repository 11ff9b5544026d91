"""The size and the latency of a model as boxloop runs it, in PyTorch."""

import secrets
import time
from pathlib import Path

from boxloop_model.data.images import LazyImage
from boxloop_model.detectors.open_vocabulary.model import OpenVocabularyModel
from boxloop_model.detectors.quick.model import QuickModel
from boxloop_model.detectors.segmentation.model import get_detector
from boxloop_model.interfaces import DetectionModel
from boxloop_model.utils.progress import ProgressCallback, Stage, track_progress

TIMED_RUN_COUNT = 3  # the first may load weights


def measure_weight_bytes(model: DetectionModel, model_directory: Path) -> int:
    """Return the size of the weights in `model_directory` and of the pretrained ones that `model` also needs."""
    directories = [model_directory, *_list_pretrained_directories(get_detector(model))]
    return sum(path.stat().st_size for directory in directories for path in directory.glob("*.safetensors"))


def measure_prediction_ms(model: DetectionModel, image: LazyImage, report_progress: ProgressCallback) -> float:
    """Return the shortest wall time of a prediction on a decoded image whose features are not cached."""
    pixels = image.get_pixels()
    durations_seconds = []
    for _ in track_progress(range(TIMED_RUN_COUNT), Stage.MEASURING_LATENCY, report_progress):
        uncached_image = LazyImage(secrets.token_hex(16), image.size, lambda: pixels)
        started = time.perf_counter()
        model.predict(uncached_image)
        durations_seconds.append(time.perf_counter() - started)
    return 1000 * min(durations_seconds)


def _list_pretrained_directories(model: DetectionModel | None) -> list[Path]:
    if isinstance(model, OpenVocabularyModel):
        return [model.patch_store.weights.directory]
    if isinstance(model, QuickModel):
        frozen_weights = (model.feature_store.encoder_weights, model.feature_store.proposer_weights)
        return [weights.directory for weights in frozen_weights] + _list_pretrained_directories(model.open_vocabulary)
    return []
