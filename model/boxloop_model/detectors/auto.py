"""Training outside a live project, where `auto` selects the quick or the full model within one call."""

from collections.abc import Iterable, Sequence

from boxloop_model.data.dataset import Label, LabeledImage
from boxloop_model.detectors.registry import DetectorRegistry
from boxloop_model.evaluation.comparison import Evaluator
from boxloop_model.evaluation.splits import RANDOM_SAMPLE_INTERVAL, select_validation_set
from boxloop_model.interfaces import DetectionModel, DetectorTrainer
from boxloop_model.utils.progress import ProgressCallback, ignore_progress


class AutoTrainer(DetectorRegistry):
    """A DetectorTrainer for the detector that the settings name. With `auto`, it returns the better of two models."""

    def has_pretrained_class(self, labels: Sequence[Label]) -> bool:
        return self._primary_trainer.has_pretrained_class(labels)

    def train_preliminary(
        self,
        labels: Sequence[Label],
        examples: Sequence[LabeledImage],
        report_progress: ProgressCallback = ignore_progress,
    ) -> DetectionModel:
        return self._primary_trainer.train_preliminary(labels, examples, report_progress)

    def train(
        self,
        labels: Sequence[Label],
        examples: Sequence[LabeledImage],
        previous_models: Iterable[DetectionModel] = (),
        report_progress: ProgressCallback = ignore_progress,
    ) -> DetectionModel:
        """Train the configured detector, and also its challenger if one is due.

        The two models are compared on a validation set of up to a tenth of `examples`, on which neither is trained.
        If the quick model wins, its training continues on all examples.
        """
        challenger = self.get_challenger(self.settings.detector, len(examples))
        validation_set = _sample_validation_set(examples) if challenger else []
        if challenger is None or not validation_set:
            return self._primary_trainer.train(labels, examples, previous_models, report_progress)

        excluded = set(validation_set)
        train_set = [example for example in examples if example not in excluded]
        # The full model is trained first, because the download of its weights may fail.
        full_model = challenger.train(labels, train_set, (), report_progress)
        quick_model = self.quick_trainer.train(labels, train_set, previous_models, report_progress)
        evaluator = Evaluator(validation_set, report_progress, compares_masks=False)
        if evaluator.evaluate(full_model).is_better_than(evaluator.evaluate(quick_model)):
            return full_model
        return self.quick_trainer.train(labels, examples, [quick_model], report_progress)

    @property
    def _primary_trainer(self) -> DetectorTrainer:
        return self.get_trainer(self.settings.detector)


def _sample_validation_set(examples: Sequence[LabeledImage]) -> list[LabeledImage]:
    shuffled = sorted(examples, key=lambda example: example.image.key)  # the key is a content hash
    random_samples = shuffled[: len(examples) // RANDOM_SAMPLE_INTERVAL]
    return select_validation_set(random_samples, examples)
