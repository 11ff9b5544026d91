"""The CPU time of a warm start, and its AP beside that of training from scratch."""

import argparse
import tempfile
from pathlib import Path

from boxloop_model.detectors import create_trainer
from boxloop_model.detectors.settings import DetectorSettings
from boxloop_model.utils.cache import Cache
from common import DATA_SETS, FEATURE_CACHE, CpuTimer, evaluate_model, exclude_examples, load_split

SETTINGS = DetectorSettings(device="cpu", open_vocabulary=False)
NEW_IMAGE_COUNT = 5
ENCODED_IMAGE_COUNT = 20


class OverlayCache(Cache):
    """Falls back to earlier runs' features only while `has_fallback`, so that the timed steps really encode."""

    has_fallback = True

    def get(self, key):
        content = super().get(key)
        if content is None and self.has_fallback and (content := FEATURE_CACHE.get(key)):
            self.put(key, content)
        return content


def measure_warm_start(data_set, test_examples, cache_directory):
    train_set = load_split(data_set, "pool-100")
    unused_examples = exclude_examples(load_split(data_set, "pool").examples, train_set.examples + test_examples)
    new_examples = unused_examples[:NEW_IMAGE_COUNT]
    cache = OverlayCache(cache_directory)
    trainer = create_trainer(SETTINGS, cache)
    trainer.warm_up()
    previous_model = trainer.train(train_set.labels, train_set.examples)
    cache.has_fallback = False
    for example in new_examples:  # in a live project, an image is pre-annotated before it is labeled
        previous_model.predict(example.image)
    with CpuTimer().measure() as encoding:
        for example in unused_examples[NEW_IMAGE_COUNT:][:ENCODED_IMAGE_COUNT]:
            trainer.quick_trainer.get_features(example.image, previous_model)
    with CpuTimer().measure() as training:
        warm_model = trainer.train(train_set.labels, train_set.examples + new_examples, [previous_model])
    cache.has_fallback = True
    scratch_model = trainer.train(train_set.labels, train_set.examples + new_examples)
    print(
        f"{data_set}, 100 + {NEW_IMAGE_COUNT} labeled images: {training.seconds:.1f} s, "
        f"as long as encoding {training.seconds / encoding.seconds * ENCODED_IMAGE_COUNT:.1f} images (target: 20); "
        f"AP {evaluate_model(warm_model, test_examples).ap:.1f}, "
        f"from scratch {evaluate_model(scratch_model, test_examples).ap:.1f} (target: within 1)",
        flush=True,
    )


def measure_incremental_training(data_set, test_examples):
    """Retrain after each image, as a live project does. Compare the result with accuracy.py at 30 images."""
    train_set = load_split(data_set, "pool-30")
    trainer = create_trainer(SETTINGS, FEATURE_CACHE)
    model = trainer.train(train_set.labels, train_set.examples[:5])
    for count in range(6, 31):
        model = trainer.train(train_set.labels, train_set.examples[:count], [model])
    print(f"{data_set}, from 5 to 30 images one by one: AP {evaluate_model(model, test_examples).ap:.1f}", flush=True)


def main():
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("data_sets", nargs="*", default=DATA_SETS)
    parser.add_argument("--scored-on", choices=["test-70", "validation"], default="test-70")
    parser.add_argument("--one-by-one", action="store_true", help="also retrain after each image, from 5 to 30")
    options = parser.parse_args()
    for data_set in options.data_sets:
        test_examples = load_split(data_set, options.scored_on).examples
        if options.one_by_one:
            measure_incremental_training(data_set, test_examples)
        with tempfile.TemporaryDirectory() as directory:
            measure_warm_start(data_set, test_examples, Path(directory))


if __name__ == "__main__":
    main()
