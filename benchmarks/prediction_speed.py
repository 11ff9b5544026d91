"""CPU time per image, from its file to its boxes, beside a plain float32 pass of the same two networks."""

import argparse
import tempfile
from itertools import batched
from pathlib import Path

import torch
from torchvision.transforms.functional import normalize, to_tensor
from transformers import AutoModel, AutoModelForObjectDetection

from boxloop_model.detectors import create_trainer
from boxloop_model.detectors.settings import DetectorSettings
from boxloop_model.runtime.normalization import IMAGENET_MEAN, IMAGENET_STD
from boxloop_model.utils.cache import Cache
from common import DATA_SETS, FEATURE_CACHE, CpuTimer, load_split, print_row

CHUNK_SIZE = 10  # the methods alternate by chunk, so that a busy machine slows all of them equally


def create_plain_pass(model):
    encoder = model.feature_store.encoder_weights.load(AutoModel)
    proposer = model.feature_store.proposer_weights.load(AutoModelForObjectDetection)

    @torch.inference_mode()
    def run_networks(image):
        pixels = image.read()
        proposer_size = model.tiling.compute_input_size(image.size)
        encoder_size = [side // 16 * 14 for side in proposer_size]
        for network, input_size in ((encoder, encoder_size), (proposer, proposer_size)):
            network(normalize(to_tensor(pixels.resize(input_size)), IMAGENET_MEAN, IMAGENET_STD)[None])

    return run_networks


def measure_prediction(data_set, directory):
    train_set = load_split(data_set, "pool-30")
    images = [example.image for example in load_split(data_set, "test-70").examples]
    settings = DetectorSettings(device="cpu", open_vocabulary=False)  # as the plain pass has two networks
    create_trainer(settings, FEATURE_CACHE).train(train_set.labels, train_set.examples).save(directory / "model")
    model = create_trainer(settings, Cache(directory / "cache")).load(directory / "model")
    methods = {"plain": create_plain_pass(model), "cold cache": model.predict, "warm cache": model.predict}
    timers = {name: CpuTimer() for name in methods}
    cache_bytes = 0
    largest_entry_bytes = 0
    for chunk_index, chunk in enumerate(batched(images, CHUNK_SIZE, strict=False)):
        for name, method in methods.items():
            for image in chunk:
                with timers[name].measure(is_warm_up=chunk_index == 0):
                    method(image)
                previous_bytes = cache_bytes
                cache_bytes = sum(path.stat().st_size for path in (directory / "cache").glob("*/*"))
                largest_entry_bytes = max(largest_entry_bytes, cache_bytes - previous_bytes)
    plain_ms, cold_ms, warm_ms = (1000 * timer.seconds / (len(images) - CHUNK_SIZE) for timer in timers.values())
    print_row(
        data_set,
        f"{plain_ms:.0f} ms",
        f"{cold_ms:.0f} ms, {plain_ms / cold_ms:.1f}×",
        f"{warm_ms:.1f} ms, {plain_ms / warm_ms:.0f}×",
        f"{largest_entry_bytes / 1000:.0f} KB",
        "yes" if model.ensemble_weights.needs_proposer else "no",
    )


def main():
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("data_sets", nargs="*", default=DATA_SETS)
    parser.add_argument("--float32", action="store_true", help="as on a CPU without bfloat16")
    options = parser.parse_args()
    if options.float32:
        torch.cpu.get_capabilities = dict
    print_row("", "Plain pass", "New image (target 2×)", "Cached (target 50×)", "Largest entry (400 KB)", "Proposer")
    for data_set in options.data_sets:
        with tempfile.TemporaryDirectory() as directory:
            measure_prediction(data_set, Path(directory))


if __name__ == "__main__":
    main()
