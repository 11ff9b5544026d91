"""The fraction of the first batch of `blend` that is kept when it ranks a random sample of the pool."""

import argparse

import numpy as np

from boxloop_model.detectors import create_trainer
from boxloop_model.detectors.settings import DetectorSettings
from boxloop_model.strategies import create_strategy
from boxloop_model.strategies.ranking import rank_items
from common import DATA_SETS, FEATURE_CACHE, exclude_examples, load_split, print_row

POOL_FRACTIONS = (0.5, 0.25, 0.1)
SAMPLE_COUNT = 20
BATCH_SIZE = 10


def measure_overlap(data_set):
    train_set = load_split(data_set, "pool-10")
    model = create_trainer(DetectorSettings(effort=0.25, open_vocabulary=False), FEATURE_CACHE).train(
        train_set.labels, train_set.examples
    )
    strategy = create_strategy("blend")
    unlabeled = exclude_examples(load_split(data_set, "pool").examples, train_set.examples)
    features_by_id = {index: [strategy.assess(model, example.image)] for index, example in enumerate(unlabeled)}
    labeled_features = strategy.recall_all(model, train_set.examples)
    rng = np.random.default_rng(0)

    def select_batch(pool_fraction):
        ids = rng.permutation(len(unlabeled))[: round(pool_fraction * len(unlabeled))].tolist()
        return set(rank_items(strategy, ids, features_by_id, labeled_features, BATCH_SIZE, BATCH_SIZE))

    exact_batch = select_batch(1)
    cells = []
    for pool_fraction in POOL_FRACTIONS:
        kept_counts = [len(exact_batch & select_batch(pool_fraction)) for _ in range(SAMPLE_COUNT)]
        cells.append(f"{np.mean(kept_counts) / BATCH_SIZE:.0%}")
    print_row(data_set, *cells)


def main():
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("data_sets", nargs="*", default=DATA_SETS)
    options = parser.parse_args()
    print_row("Fraction ranked", *(f"{fraction:.0%}" for fraction in POOL_FRACTIONS))
    for data_set in options.data_sets:
        measure_overlap(data_set)


if __name__ == "__main__":
    main()
