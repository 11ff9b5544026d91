"""Measures the latency of an exported graph in ONNX Runtime."""

import statistics
import time
from pathlib import Path

import numpy as np

from boxloop_model.data.boxes import Size
from boxloop_model.export.detector_graph import IMAGE_INPUT

MEASUREMENT_SECONDS = 1.0


def measure_latency_ms(path: Path, image_size: Size, measurement_seconds: float = MEASUREMENT_SECONDS) -> float | None:
    """Return the median CPU time of a graph from `write_onnx` on one thread, or None without ONNX Runtime.

    The input is noise of `image_size`: the graph's cost does not depend on the content.
    """
    try:
        import onnxruntime
    except ImportError:
        return None
    options = onnxruntime.SessionOptions()
    options.intra_op_num_threads = 1  # the calling thread
    session = onnxruntime.InferenceSession(path, options, providers=["CPUExecutionProvider"])
    width, height = image_size
    inputs = {IMAGE_INPUT: np.random.default_rng(0).integers(0, 256, (height, width, 3), np.uint8)}
    session.run(None, inputs)  # the first run allocates the memory
    durations_seconds: list[float] = []
    while sum(durations_seconds) < measurement_seconds:
        start_time = time.thread_time()
        session.run(None, inputs)
        durations_seconds.append(time.thread_time() - start_time)
    return 1000 * statistics.median(durations_seconds)
