"""Box AP without and with BOXLOOP_TIGHTEN_BOXES, of models that were trained on 30 images.

python benchmarks/tightening.py [DATA_SET ...] [--images 70] [--scored-on test|validation] [--detector-effort 1]

The detector follows the BOXLOOP_ variables, and is kept in the cache directory.
"""

import argparse
import random

from boxloop.settings import read_settings
from boxloop_model.detectors import create_trainer
from boxloop_model.detectors.segmentation.model import RegionModel
from boxloop_model.detectors.settings import DetectorSettings
from boxloop_model.utils.hashing import compute_hash
from common import DATA_SETS, FEATURE_CACHE, evaluate_model, load_split, print_row
from regions import MODEL_DIRECTORY


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("data_sets", nargs="*", default=DATA_SETS)
    parser.add_argument("--images", type=int, default=70)
    parser.add_argument("--scored-on", choices=["test", "validation"], default="test")
    parser.add_argument("--detector-effort", type=float, default=1.0)
    arguments = parser.parse_args()
    overrides = {"effort": arguments.detector_effort, "tighten_boxes": True}
    settings = DetectorSettings.model_validate(read_settings().model_dump() | overrides)
    trainer = create_trainer(settings, FEATURE_CACHE)
    print_row("Data set", "Box AP", "With the setting", "Tightening")
    for data_set in arguments.data_sets:
        dataset = load_split(data_set, "pool-30")
        directory = MODEL_DIRECTORY / compute_hash(data_set, settings.model_dump())
        if not directory.exists():
            trainer.train(dataset.labels, dataset.examples).save(directory)
        detector = trainer.load(directory)
        model = trainer.region_trainer.train(detector, dataset.examples)
        split = "test-70" if arguments.scored_on == "test" else "validation"
        examples = random.Random(0).sample(load_split(data_set, split).examples, arguments.images)
        aps = [f"{evaluate_model(each, examples).ap:.1f}" for each in (detector, model)]
        print_row(data_set, *aps, model.outliner.tightening if isinstance(model, RegionModel) else "not kept")


if __name__ == "__main__":
    main()
