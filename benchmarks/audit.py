"""Injects a label error into 5 % of a pool's images, and counts the errors among as many top images of the audit.

For a pool of 400 images, that is the top 20. The out-of-fold models are trained once, on the unchanged annotations.
"""

import argparse
from collections import Counter, defaultdict
from pathlib import Path

import numpy as np

from boxloop_model.analysis.label_audit import find_label_issues, predict_out_of_fold
from boxloop_model.analysis.label_audit.second_opinion import collect_second_opinions
from boxloop_model.data.boxes import Boxes, compute_iou_matrix
from boxloop_model.detectors import create_trainer
from boxloop_model.detectors.settings import DetectorSettings
from common import DATA_SETS, FEATURE_CACHE, load_split, print_row
from label_errors import ERROR_KINDS, inject_errors

ERROR_FRACTION = 0.05


def compute_reference_loss(ground_truth, prediction):
    """Return a detector's usual loss: class and box terms per annotated box, and a term per unmatched prediction."""
    iou = compute_iou_matrix(ground_truth, prediction)
    if not iou.size:
        return float(-np.log1p(-prediction.confidences.clip(0, 0.99)).sum()) + 5 * len(ground_truth)
    matches = (iou * prediction.objectness).argmax(axis=1)
    matched_scores = prediction.class_scores[matches, ground_truth.classes] * (iou.max(axis=1) > 0.3)
    unmatched_scores = np.delete(prediction.confidences, matches).clip(0, 0.99)
    class_loss = -np.log(matched_scores + 0.01).sum()
    box_loss = 2 * (1 - iou[np.arange(len(ground_truth)), matches]).sum()
    background_loss = -(unmatched_scores**2 * np.log1p(-unmatched_scores)).sum()
    return (class_loss + box_loss + background_loss) / len(ground_truth)


def load_predictions(trainer, pool, path):
    """Return the out-of-fold predictions, which are computed once and stored at `path`."""
    if not path.exists():
        predictions = predict_out_of_fold(trainer, pool.labels, pool.examples)
        path.parent.mkdir(parents=True, exist_ok=True)
        np.savez(path, *(np.hstack([boxes.xyxy_px, boxes.class_scores]) for boxes in predictions))
    return [Boxes(table[:, :4], table[:, 4:]) for table in np.load(path).values()]


def rank_examples(ground_truths, predictions, second_opinions):
    """Return the example indices in the order of each ranking, by its name."""

    def rank_by_audit(opinions):
        issues = find_label_issues(ground_truths, predictions, opinions)
        return list(dict.fromkeys(issue.example_index for issue in issues))

    losses = np.array(list(map(compute_reference_loss, ground_truths, predictions, strict=True)))
    return {
        "audit": rank_by_audit(second_opinions),
        "without the second opinion": rank_by_audit(()),
        "loss": np.argsort(-losses).tolist(),
    }


def measure_audit(data_set, trainer, options):
    pool = load_split(data_set, options.split)
    predictions = load_predictions(trainer, pool, options.out / f"{data_set}-{options.split}-{options.effort}.npz")
    second_opinions = collect_second_opinions(trainer, pool.labels, pool.examples, predictions)
    error_count = round(ERROR_FRACTION * len(pool.examples))
    injected_counts = Counter()
    found_kinds = defaultdict(list)  # by ranking, one list per injection
    for seed in range(options.injections):
        examples, kinds_by_index = inject_errors(pool.examples, error_count, np.random.default_rng(seed))
        injected_counts.update(kinds_by_index.values())
        ground_truths = [example.boxes for example in examples]
        for name, ranking in rank_examples(ground_truths, predictions, second_opinions).items():
            found_kinds[name].append([kinds_by_index[i] for i in ranking[:error_count] if i in kinds_by_index])
    for name, injections in found_kinds.items():
        percentages = np.array([100 * len(kinds) / error_count for kinds in injections])
        standard_error = percentages.std(ddof=1) / len(percentages) ** 0.5
        found_counts = Counter(kind for kinds in injections for kind in kinds)
        counts = [f"{found_counts[kind]} of {injected_counts[kind]}" for kind in ERROR_KINDS]
        print_row(data_set, name, f"{percentages.mean():.0f} ± {standard_error:.0f} %", *counts)


def main():
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("data_sets", nargs="*", default=DATA_SETS)
    parser.add_argument("--split", default="pool")
    parser.add_argument("--effort", type=float, default=1.0)
    parser.add_argument("--injections", type=int, default=20)
    parser.add_argument("--out", type=Path, required=True, help="a directory that keeps the predictions for a rerun")
    options = parser.parse_args()
    trainer = create_trainer(DetectorSettings(effort=options.effort), FEATURE_CACHE).quick_trainer
    print_row("Data set", "Ranking", "Injected errors in the top 5 %", "Missing", "Wrong class", "Inexact")
    for data_set in options.data_sets:
        measure_audit(data_set, trainer, options)


if __name__ == "__main__":
    main()
