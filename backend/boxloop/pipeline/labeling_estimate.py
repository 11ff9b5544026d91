"""Estimates on the random sample how many unlabeled tasks the model in use would get wholly right."""

from collections.abc import Callable, Sequence
from datetime import UTC, datetime
from functools import partial

from boxloop.label_studio.label_config import LabelConfig
from boxloop.pipeline.box_preannotation import BoxPreannotator
from boxloop.pipeline.dataset import ProjectDataset, load_dataset
from boxloop.pipeline.snapshot import Snapshot
from boxloop.services.container import Services
from boxloop.storage.database.tasks import Task, TaskState
from boxloop.storage.input_hashes import compute_display_hash
from boxloop.storage.labeling_estimate import LabelingEstimate
from boxloop.storage.project_directory import ProjectDirectory
from boxloop.storage.version_records import Version
from boxloop_model.analysis.model_labeling import SampleTask, estimate_labeling_rates
from boxloop_model.data.boxes import Boxes
from boxloop_model.data.images import LazyImage
from boxloop_model.errors import BoxloopError
from boxloop_model.evaluation.splits import RANDOM_SAMPLE_INTERVAL
from boxloop_model.utils.progress import Stage, track_progress

MIN_SAMPLE_COUNT = 10
MIN_CONFIDENCES = [step / 20 for step in range(20)]

TaskJob = Callable[[Services, int, Task, list[LazyImage]], list[Boxes]]
"""Takes a project's id, one of its tasks and that task's images, and needs torch."""
TaskRunner = Callable[[TaskJob, int], list[Boxes]]
"""Runs a TaskJob for a task id. The server does that in its prediction process."""


def estimate_labeling(
    snapshot: Snapshot, run_job: TaskRunner, extra_confidences: Sequence[float] = ()
) -> LabelingEstimate:
    """Return the rates at MIN_CONFIDENCES and `extra_confidences`, and store them."""
    context = snapshot.context
    version = _get_evaluable_version(context.directory)
    dataset = load_dataset(context, snapshot.images)
    task_ids = _select_sample(dataset, version)
    if len(task_ids) < MIN_SAMPLE_COUNT:
        raise BoxloopError(
            f"The estimate needs {MIN_SAMPLE_COUNT} labeled tasks of the random sample that version {version.number} "
            f"was not trained on, but found {len(task_ids)}. Label more: one task in {RANDOM_SAMPLE_INTERVAL} is a "
            f"random sample, and they are held out from about {MIN_SAMPLE_COUNT * RANDOM_SAMPLE_INTERVAL} tasks on, "
            "unless a test set is pinned."
        )
    threshold = context.settings.threshold
    job = partial(_predict_task, version_number=version.number, config=context.config, threshold=threshold)
    sample = [
        SampleTask(run_job(job, task_id), [example.boxes for example in dataset.by_task[task_id]])
        for task_id in track_progress(task_ids, Stage.PREDICTING, context.report_progress)
    ]
    estimate = LabelingEstimate(
        created_at=datetime.now(UTC),
        version=version.number,
        display_hash=compute_display_hash(context.config, threshold),
        sample_task_ids=task_ids,
        unlabeled_task_count=context.database.tasks.count_by_state()[TaskState.UNLABELED],
        rates=estimate_labeling_rates(sample, sorted({*MIN_CONFIDENCES, *extra_confidences})),
    )
    estimate.write(context.directory.estimate_path)
    return estimate


def _get_evaluable_version(directory: ProjectDirectory) -> Version:
    version = directory.versions.get_current()
    if version is None:
        raise BoxloopError(f"Project {directory.id} has no model yet. Annotate tasks first.")
    if version.is_preliminary:  # it continues from earlier versions, whose training sets are not all on record
        raise BoxloopError(
            f"Version {version.number} is preliminary, and may have seen the random sample. "
            "Wait for the full training, which starts when annotating pauses, or click Train now."
        )
    return version


def _select_sample(dataset: ProjectDataset, version: Version) -> list[int]:
    """Return the random samples that are annotated for every class, and whose images `version` was not trained on."""
    train_hashes = {example.image.key for example in dataset.select(version.task_ids).examples}
    is_validated_at_random = not (version.score and version.score.basis == "test")
    sample_ids = dataset.random_sample_ids.union(version.validation_task_ids if is_validated_at_random else ())
    sample = dataset.select(sample_ids).exclude(version.task_ids)
    return [
        task_id
        for task_id, examples in sample.by_task.items()
        if not any(example.unannotated_classes or example.image.key in train_hashes for example in examples)
    ]


def _predict_task(
    services: Services,
    project_id: int,
    task: Task,
    images: list[LazyImage],
    version_number: int,
    config: LabelConfig,
    threshold: float | None,
) -> list[Boxes]:
    model = services.models.load_version(services.data.get_project(project_id).versions, version_number)
    preannotator = BoxPreannotator(model, config, threshold)
    return [preannotator.predict(source, image) for source, image in zip(task.sources, images, strict=True)]
