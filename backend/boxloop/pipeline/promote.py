"""Promote: stores a candidate as a version, and makes it current unless it is worse than what the project has."""

import logging
from dataclasses import dataclass
from datetime import UTC, datetime
from typing import NamedTuple

from boxloop.pipeline.context import ProjectContext
from boxloop.pipeline.train import Candidate
from boxloop.services.models import ModelCache
from boxloop.services.validation import compute_model_score
from boxloop.storage.input_hashes import compute_display_hash
from boxloop.storage.version_records import CHALLENGER_HASH, Version
from boxloop_model.detectors.settings import AUTO
from boxloop_model.errors import WeightsError
from boxloop_model.evaluation.comparison import EvaluationResult, Evaluator, check_training_fit
from boxloop_model.evaluation.splits import has_enough_samples

# A preliminary model must serve within seconds, so it is compared on a part of a pinned test set, and gets no score.
MAX_PRELIMINARY_TEST_IMAGES = 20
log = logging.getLogger(__name__)


class PromotionDecision(NamedTuple):
    rejection_reason: str | None = None
    is_outperformed: bool = False
    """True if the only reason is that another detector is ahead."""


@dataclass(frozen=True)
class ModelComparison:
    candidate: EvaluationResult
    baseline: EvaluationResult
    baseline_version: Version
    image_count: int

    @property
    def is_regression(self) -> bool:
        return self.candidate.is_worse_than(self.baseline)

    @property
    def is_improvement(self) -> bool:
        return self.candidate.is_better_than(self.baseline)

    def describe(self) -> str:
        baseline_name = f"version {self.baseline_version.number} ({self.baseline_version.detector})"
        return (
            f"it has {self.candidate.scores.ap:.1f} AP on {self.image_count} validation images, "
            f"where {baseline_name} has {self.baseline.scores.ap:.1f}"
        )


def promote_candidate(context: ProjectContext, models: ModelCache, candidate: Candidate) -> Version:
    """Return the stored version. It is current if it has no `rejection_reason`."""
    decision = decide_promotion(context, models, candidate)
    run = candidate.run
    is_broken = bool(decision.rejection_reason) and not decision.is_outperformed
    score = None
    if run.validation_set.box_count or not is_broken:
        examples = [] if run.has_test_set and run.is_preliminary else run.validation_set.examples
        score = compute_model_score(candidate.model, examples, context.report_progress, run.has_test_set)
    version = Version(
        number=context.versions.get_next_number(),
        created_at=datetime.now(UTC),
        detector=candidate.model.name,
        input_hash=run.input_hash,
        display_hash=compute_display_hash(context.config, context.settings.threshold),
        task_ids=run.train_set.task_ids,
        random_sample_task_ids=sorted(run.train_set.random_sample_ids),
        validation_task_ids=[task_id for task_id in run.validation_set.task_ids if task_id > 0],
        lost_task_ids=list(run.lost_task_ids),
        box_count=run.train_set.box_count,
        excluded_box_count=run.train_set.excluded_box_count,
        training_seconds=round(candidate.training_seconds, 1),
        score=score,
        rejection_reason=decision.rejection_reason,
        is_outperformed=decision.is_outperformed,
        is_preliminary=run.is_preliminary,
    )
    context.versions.add(version, candidate.model, context.settings.keep_versions)
    log.log(
        logging.WARNING if is_broken else logging.INFO,
        "Project %d: version %d (%s) learned %d tasks with %d boxes in %.0f s.%s",
        context.directory.id,
        version.number,
        f"{version.detector}, preliminary" if version.is_preliminary else version.detector,
        len(version.task_ids),
        version.box_count,
        version.training_seconds,
        f" It is not used: {version.rejection_reason}." if version.rejection_reason else "",
    )
    return version


def decide_promotion(context: ProjectContext, models: ModelCache, candidate: Candidate) -> PromotionDecision:
    """A model of the same detector must be no worse than the current and the best version. Another must be better."""
    is_challenger = candidate.run.input_hash == CHALLENGER_HASH
    current_model = models.load_current(context.versions).model
    if current_model and list(current_model.labels) != list(candidate.model.labels):
        current_model = None  # it cannot predict the labels that are needed now
    if reason := check_training_fit(candidate.model, current_model, candidate.run.train_set.examples):
        return PromotionDecision(reason, is_outperformed=is_challenger)
    if current_model is None:
        return PromotionDecision()

    current_version = context.versions.get_current()
    comparison = _compare(context, models, candidate, current_version)
    if is_challenger and not comparison:
        return PromotionDecision("the validation set is too small to compare it with the model in use", True)
    if is_challenger or (context.settings.detector == AUTO and candidate.model.name != current_model.name):
        if comparison and not comparison.is_improvement:
            return PromotionDecision(comparison.describe(), is_outperformed=True)
        return PromotionDecision()

    best_version = context.versions.find_best(candidate.model.labels)
    if best_version != current_version and not (comparison and comparison.is_regression):
        # Otherwise many small losses, each within the noise, could add up.
        comparison = _compare(context, models, candidate, best_version)
    return PromotionDecision(comparison.describe() if comparison and comparison.is_regression else None)


def _compare(
    context: ProjectContext, models: ModelCache, candidate: Candidate, baseline_version: Version | None
) -> ModelComparison | None:
    """Evaluate both on the validation images that neither was trained on. None if they cannot be compared."""
    if baseline_version is None:
        return None
    examples = candidate.run.validation_set.exclude(baseline_version.task_ids).examples
    if candidate.run.has_test_set and candidate.run.is_preliminary:
        image_count = min(MAX_PRELIMINARY_TEST_IMAGES, len(candidate.run.train_set.task_ids))
        examples = sorted(examples, key=lambda example: (not len(example.boxes), example.image.key))[:image_count]
    if not has_enough_samples(examples):
        return None
    try:
        baseline = models.load_version(context.versions, baseline_version.number)
        if list(baseline.labels) != list(candidate.model.labels):
            return None
        evaluator = Evaluator(examples, context.report_progress)
        candidate_result = evaluator.evaluate(candidate.model)
        return ModelComparison(candidate_result, evaluator.evaluate(baseline), baseline_version, len(examples))
    except WeightsError, FileNotFoundError:
        return None
