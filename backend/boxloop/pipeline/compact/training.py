"""Trains a project's compact model by a stored plan. Any stage can be interrupted, and continues at the next call."""

from collections.abc import Sequence
from contextlib import suppress
from datetime import UTC, datetime
from pathlib import Path

from boxloop.pipeline.context import ProjectContext
from boxloop.pipeline.dataset import ProjectDataset, split_dataset
from boxloop.services.images import TaskImages
from boxloop.services.models import ModelCache
from boxloop.services.validation import compute_model_score
from boxloop.storage.compact_store import CompactPlan, CompactRecord, CompactStore, CompactSummary, ModelMeasurements
from boxloop.storage.pinned_test_set import PinnedTestSetStore
from boxloop.storage.version_records import Version
from boxloop_model.data.dataset import LabeledImage
from boxloop_model.data.images import LazyImage
from boxloop_model.detectors.compact.pseudo_labels import compute_unlabeled_limit, create_pseudo_labels
from boxloop_model.errors import WeightsError
from boxloop_model.interfaces import DetectionModel
from boxloop_model.utils.cache import Cache
from boxloop_model.utils.hashing import compute_hash
from boxloop_model.utils.progress import Stage, add_stage_prefix


def compute_config_hash(context: ProjectContext) -> str:
    settings = context.settings
    labels = [[label.name, label.pretrained_classes] for label in context.config.labels]
    return compute_hash(labels, settings.compact_backbone, settings.effort, settings.image_size, settings.seed)


class CompactTraining:
    """The caller holds the store's work lock."""

    def __init__(
        self, context: ProjectContext, images: TaskImages, models: ModelCache, dataset: ProjectDataset
    ) -> None:
        self._context = context
        self._images = images
        self._registry = models.registry
        self._dataset = dataset
        self._split = split_dataset(dataset, context.versions)
        self._store = CompactStore(context.directory)
        self.image_errors: list[str] = []
        """One message for each unlabeled image that the last training left out."""

    def resume(self) -> CompactRecord | None:
        """Finish an interrupted training. Return None if there is none, or its annotations have since changed."""
        plan = self._store.read_plan()
        if plan is None or not self._is_valid(plan):
            return None
        teacher = self._load_if_valid(self._store.teacher_directory)
        return self._run(plan, teacher) if teacher else None

    def start(self, teacher: Version) -> CompactRecord:
        """Train on all labeled tasks but the validation set. `teacher` must have the project's labels."""
        settings = self._context.settings
        train_set = self._split.train_set
        limit = compute_unlabeled_limit(settings.effort)
        # The candidates are already encoded. Those at the front are the next random samples, and so come last.
        shortlist = self._context.database.acquisition.get_shortlist(max(settings.shortlist, limit))
        pinned_ids = set(PinnedTestSetStore(self._context.directory).read().task_ids)
        candidate_ids = [task_id for task_id in shortlist if task_id not in pinned_ids]
        plan = CompactPlan(
            teacher=teacher,
            config_hash=compute_config_hash(self._context),
            task_ids=train_set.task_ids,
            annotation_hash=_compute_annotation_hash(train_set),
            box_count=train_set.box_count,
            unlabeled_task_ids=candidate_ids[::-1][:limit],
        )
        self._store.start_plan(plan)
        return self._run(plan, self._registry.load(self._store.teacher_directory))

    def is_up_to_date(self, record: CompactRecord, teacher: Version) -> bool:
        has_all_tasks = record.plan.task_ids == self._split.train_set.task_ids
        return has_all_tasks and record.plan.teacher == teacher and self._is_valid(record.plan)

    def load_model(self, record: CompactRecord) -> DetectionModel | None:
        return self._load_if_valid(self._store.get_directory(record))

    def _load_if_valid(self, directory: Path) -> DetectionModel | None:
        """Return None if the files are damaged, since a new training replaces them."""
        with suppress(WeightsError):
            return self._registry.load(directory)
        return None

    def _is_valid(self, plan: CompactPlan) -> bool:
        has_same_annotations = plan.annotation_hash == _compute_annotation_hash(self._dataset.select(plan.task_ids))
        has_same_config = plan.config_hash == compute_config_hash(self._context)
        return has_same_annotations and has_same_config and not self._has_test_task(plan)

    def _has_test_task(self, plan: CompactPlan) -> bool:
        return not set(plan.task_ids).isdisjoint(self._dataset.list_test_task_ids())

    def _run(self, plan: CompactPlan, teacher: DetectionModel) -> CompactRecord:
        store = self._store
        report_progress = self._context.report_progress
        trainer = self._registry.compact_trainer
        trainer.find_backbone()  # fails now rather than after the teacher's predictions
        self.image_errors = []
        pseudo_labels = create_pseudo_labels(
            teacher,
            self._read_unlabeled_images(plan),
            add_stage_prefix(report_progress, "teacher"),
            Cache(store.pseudo_label_directory),
        )
        self.image_errors += pseudo_labels.image_errors
        previous_record = store.read_record()
        previous_model = None
        if previous_record and not self._has_test_task(previous_record.plan):
            previous_model = self.load_model(previous_record)
        warm_starts = [previous_model, teacher] if previous_model else [teacher]
        examples = self._dataset.select(plan.task_ids).examples
        model = trainer.train(
            self._context.config.labels,
            examples,
            warm_starts,
            report_progress,
            pseudo_labels.examples,
            store.checkpoint_path,
        )
        store.save_result(model)

        validation_examples = self._split.validation_set.exclude([*plan.task_ids, *plan.teacher.task_ids]).examples
        summary = CompactSummary(
            teacher_version=plan.teacher.number,
            trained_at=datetime.now(UTC),
            labels_used=len(plan.task_ids),
            unlabeled_images=len(pseudo_labels.examples),
            student=self._measure(model, store.result_directory, validation_examples, examples[0].image),
            teacher=self._measure(teacher, store.teacher_directory, validation_examples, examples[0].image),
        )
        record = CompactRecord(plan=plan, summary=summary)
        store.finish_plan(record)
        return record

    def _read_unlabeled_images(self, plan: CompactPlan) -> list[LazyImage]:
        """Return the distinct images of the plan's unlabeled tasks, without copies of labeled images."""
        task_ids = plan.unlabeled_task_ids
        self._images.invalidate_uncached(task_ids)  # an image that is gone is left out now, and fails no later step
        images_by_key: dict[str, LazyImage] = {}
        for position, _, images in self._images.iterate_images(
            task_ids, lambda task_id, error: self.image_errors.append(f"task {task_id}: {error}")
        ):
            self._context.report_progress(Stage.READING_IMAGES, position + 1, len(task_ids))
            images_by_key |= {image.key: image for image in images}
        test_examples = self._dataset.test_set.examples if self._dataset.test_set else []
        labeled_keys = {example.image.key for example in (*self._dataset.examples, *test_examples)}
        images = [image for key, image in images_by_key.items() if key not in labeled_keys]
        return images[: compute_unlabeled_limit(self._context.settings.effort)]

    def _measure(
        self, model: DetectionModel, directory: Path, validation_examples: Sequence[LabeledImage], image: LazyImage
    ) -> ModelMeasurements:
        from boxloop_model.analysis.model_cost import measure_prediction_ms, measure_weight_bytes

        return ModelMeasurements(
            score=compute_model_score(
                model,
                validation_examples,
                self._context.report_progress,
                self._split.has_test_set,
                compares_masks=False,
            ),
            megabytes=round(measure_weight_bytes(model, directory) / 10**6, 1),
            latency_ms=round(measure_prediction_ms(model, image, self._context.report_progress), 1),
        )


def _compute_annotation_hash(dataset: ProjectDataset) -> str:
    return compute_hash([example.fingerprint for example in dataset.examples])
