"""How many tasks it takes to reach the only image of a class that has no example yet.

For each class, the quick detector is updated on images without it, and then orders pools in which one image shows it.
The order is not renewed while the annotator works through it.
"""

import argparse
import random

import numpy as np

from boxloop_model.detectors import create_trainer, select_ranking_model
from boxloop_model.detectors.settings import DetectorSettings
from boxloop_model.strategies import DEFAULT_STRATEGY, create_strategy
from common import FEATURE_CACHE, load_split, print_row

LABELED_COUNT = 10
POOL_SIZE = 50
RANDOM_POSITION = (POOL_SIZE + 1) / 2


def measure_class(trainer, labels, positives, negatives):
    """Return the mean position, from 1, of each of `positives` in a pool: with name scores, and without."""
    labeled_examples = negatives[:LABELED_COUNT]
    model = select_ranking_model(trainer.update(labels, labeled_examples))
    strategy = create_strategy(DEFAULT_STRATEGY)
    labeled = strategy.recall_all(model, labeled_examples)
    others = [strategy.assess(model, example.image) for example in negatives[LABELED_COUNT:]]
    rng = random.Random(0)
    positions = []
    for example in positives:
        pool = [*rng.sample(others, POOL_SIZE - 1), strategy.assess(model, example.image)]
        pool_without_names = [{key: each for key, each in features.items() if key != "names"} for features in pool]
        orders = [list(strategy.order(each, labeled, POOL_SIZE)) for each in (pool, pool_without_names)]
        positions.append([1 + order.index(POOL_SIZE - 1) for order in orders])
    return np.mean(positions, axis=0)


def main():
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("data_sets", nargs="*", default=["aquarium", "hit_uav", "animals"])
    options = parser.parse_args()
    trainer = create_trainer(DetectorSettings(), FEATURE_CACHE).quick_trainer
    print_row("Data set", "Class", "Pools", "Position", "Without names", "Sooner than in random order (target 3×)")
    for data_set in options.data_sets:
        pool = load_split(data_set, "pool-100")
        for class_index, label in enumerate(pool.labels):
            positives = [example for example in pool.examples if class_index in example.boxes.classes]
            negatives = [example for example in pool.examples if class_index not in example.boxes.classes]
            if positives and len(negatives) >= LABELED_COUNT + POOL_SIZE:
                position, position_without_names = measure_class(trainer, pool.labels, positives, negatives)
                cells = [f"{position:.1f}", f"{position_without_names:.1f}", f"{RANDOM_POSITION / position:.1f}×"]
                print_row(data_set, label.name, len(positives), *cells)


if __name__ == "__main__":
    main()
