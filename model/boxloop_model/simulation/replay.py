"""One simulated run of the loop, in which the ground truth replaces the annotator.

A round selects images, labels them, trains a model and evaluates it. Each round is stored under a hash of all its
inputs. That makes a run resumable, and lets runs share the rounds in which they have selected the same images.
"""

import inspect
import json
from collections import Counter
from collections.abc import Iterable, Iterator, Sequence
from dataclasses import dataclass
from functools import cached_property
from importlib.metadata import version
from itertools import batched, chain
from pathlib import Path
from typing import Any, TypedDict

from boxloop_model.data.dataset import Dataset, LabeledImage
from boxloop_model.data.images import compute_content_hash
from boxloop_model.data.postprocess import filter_detections
from boxloop_model.detectors import select_ranking_model
from boxloop_model.evaluation.average_precision import compute_ap, find_mask_classes
from boxloop_model.evaluation.corrections import LENIENT_ACCEPTED_IOU, count_corrections, estimate_seconds
from boxloop_model.evaluation.splits import RANDOM_SAMPLE_INTERVAL, Salt, compute_shuffle_key
from boxloop_model.interfaces import DetectionModel, DetectorTrainer, predict_all
from boxloop_model.strategies.interface import AcquisitionFeatures, Strategy
from boxloop_model.strategies.ranking import insert_random_samples, rank_items
from boxloop_model.utils.files import write_atomically
from boxloop_model.utils.hashing import compute_hash
from boxloop_model.utils.progress import ProgressCallback, Stage

SELECTIONS_DIRECTORY = "picks"
MODELS_DIRECTORY = "models"
ROUND_RESULT_FILE = "outcome.json"

CurveRow = dict[str, Any]
"""One entry of curves.json."""
Rounds = list[list[int]]
"""For each round so far, the indices of the pool's images that it selected."""


class _RoundResult(TypedDict):
    """The content of ROUND_RESULT_FILE."""

    corrections: dict[str, int]
    """The annotator's corrections to the pre-annotations of this round's images."""
    scores: dict[str, float]
    """The AP metrics on the test set after this round's training."""


@dataclass(frozen=True)
class Replay:
    pool: Dataset
    test_set: Dataset
    trainer: DetectorTrainer
    trainer_settings: str
    """The trainer's serialized settings, which are part of each round's hash."""
    seed: int
    candidate_pool_size: int
    """The number of unlabeled images that the strategy ranks in each round."""
    directory: Path
    """The directory in which the rounds are stored."""
    report_progress: ProgressCallback

    def run(self, strategy: Strategy, budgets: Sequence[int], with_random_samples: bool) -> Iterator[CurveRow]:
        """Yield a row for each budget, which is a total number of labeled images. A row's costs are cumulative.

        If `with_random_samples` is true, one image in ten is a random sample, as in a live project.
        """
        selection_inputs = (
            _hash_strategy_sources(strategy),
            strategy.settings.model_dump(),
            with_random_samples,
            self.candidate_pool_size,
        )
        rounds: Rounds = []
        corrections = Counter[str]()
        unaided_corrections = Counter[str]()  # without pre-annotations
        missing_classes = set(range(len(self.pool.labels)))
        for budget in budgets:
            selection_path = self._get_path(SELECTIONS_DIRECTORY, rounds, selection_inputs, budget).with_suffix(".json")
            if not selection_path.exists():
                selection = self._select_images(strategy, rounds, budget, with_random_samples)
                write_atomically(selection_path, json.dumps(selection).encode())
            selection = json.loads(selection_path.read_bytes())
            rounds.append(selection)

            result = self._get_round_result(rounds)
            corrections.update(result["corrections"])
            for example in self._list_examples(selection):
                missing_classes.difference_update(example.boxes.classes.tolist())
                no_predictions = example.boxes[:0]
                unaided_corrections.update(count_corrections(no_predictions, example.boxes))
            yield {
                "seed": self.seed,
                "images": budget,
                "boxes": unaided_corrections["drawn"],
                "missing_classes": len(missing_classes),
                **result["scores"],
                **corrections,
                "seconds": estimate_seconds(corrections),
                "unaided_actions": unaided_corrections["actions"],
                "unaided_seconds": estimate_seconds(unaided_corrections),
                "picked": selection,
            }

    def load_model(self, rounds: Rounds) -> DetectionModel:
        """Return the model that was trained in the last of `rounds`, or the untrained one if there is no round."""
        if not rounds:
            return self.trainer.train(self.pool.labels, [])
        return self.trainer.load(self._get_path(MODELS_DIRECTORY, rounds))

    def _select_images(self, strategy: Strategy, rounds: Rounds, budget: int, with_random_samples: bool) -> list[int]:
        """Return the indices of the next round's images. The strategy never gets an unlabeled image's boxes."""
        labeled_indices = sorted(chain.from_iterable(rounds))
        labeled_count = len(labeled_indices)
        selection_size = budget - labeled_count
        unlabeled_indices = set(range(len(self.pool.examples))).difference(labeled_indices)
        shuffled_indices = self._shuffle_indices(unlabeled_indices, Salt.POOL)
        shuffled_indices = shuffled_indices[: max(self.candidate_pool_size, selection_size)]
        # Random samples come from the front of `shuffled_indices`, so ties are broken by another permutation.
        candidate_indices = self._shuffle_indices(shuffled_indices, Salt.TIES)

        model = select_ranking_model(self.load_model(rounds))
        features_by_index: dict[int, list[AcquisitionFeatures]] = {}
        labeled_features = []
        if model.can_detect or strategy.starts_untrained:
            features_by_index = self._compute_acquisition_features(strategy, model, candidate_indices)
            labeled_features = strategy.recall_all(model, self._list_examples(labeled_indices))
        ranked_indices = rank_items(
            strategy, candidate_indices, features_by_index, labeled_features, selection_size, batch_size=selection_size
        )
        if not with_random_samples:
            return ranked_indices
        sample_count = labeled_count // RANDOM_SAMPLE_INTERVAL
        queue = insert_random_samples(ranked_indices, shuffled_indices, labeled_count, sample_count)
        return [entry.id for entry in queue[:selection_size]]

    def _shuffle_indices(self, indices: Iterable[int], salt: Salt) -> list[int]:
        return sorted(indices, key=lambda index: compute_shuffle_key(index, f"{salt} {self.seed}"))

    def _compute_acquisition_features(
        self, strategy: Strategy, model: DetectionModel, indices: Sequence[int]
    ) -> dict[int, list[AcquisitionFeatures]]:
        features_by_index: dict[int, list[AcquisitionFeatures]] = {}
        for batch in batched(indices, model.batch_size, strict=False):
            self.report_progress(Stage.RANKING, len(features_by_index), len(indices))
            images = [self.pool.examples[index].image for index in batch]
            for index, features in zip(batch, strategy.assess_batch(model, images), strict=True):
                features_by_index[index] = [features]
        self.report_progress(Stage.RANKING, len(indices), len(indices))
        return features_by_index

    def _get_round_result(self, rounds: Rounds) -> _RoundResult:
        """Return the stored result of the last of `rounds`, after running that round if it is not stored."""
        model_directory = self._get_path(MODELS_DIRECTORY, rounds)
        result_path = model_directory / ROUND_RESULT_FILE
        if not result_path.exists():
            write_atomically(result_path, json.dumps(self._run_round(rounds, model_directory)).encode())
        return json.loads(result_path.read_bytes())

    def _run_round(self, rounds: Rounds, model_directory: Path) -> _RoundResult:
        """Count the corrections for the last round's images, then train, save and evaluate a model."""
        previous_model = self.load_model(rounds[:-1])
        corrections = Counter[str]()
        for example in self._list_examples(rounds[-1]):
            preannotations = filter_detections(previous_model.predict(example.image), previous_model.thresholds)
            corrections.update(count_corrections(preannotations, example.boxes))
            lenient_corrections = count_corrections(preannotations, example.boxes, LENIENT_ACCEPTED_IOU)
            corrections["lenient_actions"] += lenient_corrections["actions"]
        train_set = self._list_examples(chain.from_iterable(rounds))
        model = self.trainer.train(self.pool.labels, train_set, [previous_model], self.report_progress)
        model.save(model_directory)
        return _RoundResult(corrections=corrections, scores=self._evaluate_model(model))

    def _evaluate_model(self, model: DetectionModel) -> dict[str, float]:
        examples = self.test_set.examples
        predictions = predict_all(model, [example.image for example in examples], Stage.SCORING, self.report_progress)
        ground_truths = [example.boxes for example in examples]
        scores_by_prefix = {"": compute_ap(ground_truths, predictions)}
        if mask_classes := find_mask_classes(ground_truths):
            scores_by_prefix["mask_"] = compute_ap(ground_truths, predictions, mask_classes)
        return {
            prefix + name: round(getattr(scores, name), 2)
            for prefix, scores in scores_by_prefix.items()
            for name in ("ap", "ap50", "ap75")
        }

    def _list_examples(self, indices: Iterable[int]) -> list[LabeledImage]:
        return [self.pool.examples[index] for index in indices]

    def _get_path(self, subdirectory: str, *inputs: object) -> Path:
        return self.directory / subdirectory / compute_hash(self._input_hash, inputs)

    @cached_property
    def _input_hash(self) -> str:
        """The hash of the inputs that all rounds share."""
        labels = [(label.name, label.pretrained_classes, label.shape) for label in self.pool.labels]
        fingerprints = [[example.fingerprint for example in dataset.examples] for dataset in (self.pool, self.test_set)]
        return compute_hash(version("boxloop"), labels, fingerprints, self.trainer_settings, self.seed)


def _hash_strategy_sources(strategy: Strategy) -> list[str]:
    """Hash the source files of the strategy's class and base classes, so that an edit invalidates stored selections."""
    hashes = []
    for strategy_class in type(strategy).__mro__:
        if issubclass(strategy_class, Strategy):
            source = Path(inspect.getfile(strategy_class)).read_bytes()
            hashes.append(f"{strategy_class.__qualname__} {compute_content_hash(source)}")
    return hashes
