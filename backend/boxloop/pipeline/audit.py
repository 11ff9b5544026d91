"""The label audit: finds likely errors in a project's annotations. It changes none."""

from collections.abc import Sequence
from contextlib import suppress
from datetime import UTC, datetime

from filelock import FileLock, Timeout

from boxloop.label_studio.label_config import LabelConfig
from boxloop.label_studio.results.regions import read_boxes
from boxloop.pipeline.annotation_boxes import NOMINAL_SIZE, compute_fingerprint, to_audit_boxes
from boxloop.pipeline.context import ProjectContext
from boxloop.pipeline.dataset import ProjectDataset, load_dataset
from boxloop.pipeline.new_classes import search_new_classes
from boxloop.services.images import TaskImages
from boxloop.services.models import ModelCache
from boxloop.storage.audit_report import AuditIssue, AuditReport
from boxloop.storage.database import TaskDatabase
from boxloop.storage.dismissals import Dismissals
from boxloop.storage.job_state import BackgroundJob, JobStateStore
from boxloop_model.analysis.label_audit import MIN_AUDIT_IMAGES, LabelIssue, find_label_issues, predict_out_of_fold
from boxloop_model.analysis.label_audit.second_opinion import collect_second_opinions
from boxloop_model.data.boxes import Size
from boxloop_model.errors import BoxloopError

MAX_ISSUE_COUNT = 200
TOO_FEW_IMAGES_PREFIX = "An audit needs"  # identifies the stored error, also that of release 0.2.2


def audit_project(context: ProjectContext, images: TaskImages, models: ModelCache) -> AuditReport:
    """Return the most likely error of each suspect task, and the tasks that may show a class that was added later.

    The report is stored if the project has a directory.
    """
    dataset = load_dataset(context, images)
    examples = dataset.examples
    if requirement := describe_requirement(len({example.image.key for example in examples if len(example.boxes)})):
        raise BoxloopError(requirement)
    trainer = models.registry.quick_trainer
    labels = context.config.labels
    predictions = predict_out_of_fold(trainer, labels, examples, context.report_progress)
    second_opinions = collect_second_opinions(trainer, labels, examples, predictions, context.report_progress)
    ground_truths = [example.boxes for example in examples]
    issues = _select_issues(context, dataset, find_label_issues(ground_truths, predictions, second_opinions))
    new_classes = search_new_classes(context, dataset, models)
    new_class_issues = _select_issues(context, dataset, new_classes.issues)
    listed_tasks = [context.database.tasks.get(issue.task_id) for issue in issues + new_class_issues]
    report = AuditReport(
        created_at=datetime.now(UTC),
        task_count=len(dataset.by_task),
        issues=issues,
        fingerprints={task.id: compute_fingerprint(task, context.config) for task in listed_tasks},
        new_class_issues=new_class_issues,
        searched_classes=new_classes.searched_classes,
    )
    if context.directory.read_record():
        report.write(context.directory.audit_path)
        _clear_error(context.directory.get_background_state(BackgroundJob.AUDIT))
    return report


def count_auditable_images(database: TaskDatabase, config: LabelConfig, include_unread: bool) -> int:
    """Count the distinct labeled images with boxes, up to MIN_AUDIT_IMAGES, without reading any.

    With `include_unread`, images that no cycle has downloaded yet count too, and are told apart by their address.
    """
    keys = set()
    for task in filter(None, map(database.tasks.find, database.tasks.list_labeled_ids())):
        if not (task.results and (task.image_descriptions or include_unread)):
            continue
        for index, source in enumerate(task.sources):
            if len(read_boxes(task.results, config, source, NOMINAL_SIZE).boxes):
                keys.add(task.image_descriptions[index].content_hash if task.image_descriptions else source.url)
        if len(keys) >= MIN_AUDIT_IMAGES:
            return MIN_AUDIT_IMAGES
    return len(keys)


def describe_requirement(image_count: int) -> str | None:
    """Return why `image_count` distinct labeled images with boxes are too few for an audit, or None if they suffice."""
    if image_count >= MIN_AUDIT_IMAGES:
        return None
    return (
        f"{TOO_FEW_IMAGES_PREFIX} {MIN_AUDIT_IMAGES} labeled images with boxes, but found {image_count} distinct ones. "
        f"Label {MIN_AUDIT_IMAGES - image_count} more."
    )


def clear_outdated_audit_error(context: ProjectContext) -> None:
    """Clear the stored error of an audit that had too few images, once the project has enough."""
    job_state = context.directory.get_background_state(BackgroundJob.AUDIT)
    state = job_state.read_state()
    had_too_few = state.failing and (state.last_error or "").startswith(TOO_FEW_IMAGES_PREFIX)
    if (
        had_too_few
        and count_auditable_images(context.database, context.config, include_unread=False) >= MIN_AUDIT_IMAGES
    ):
        _clear_error(job_state)


def _select_issues(context: ProjectContext, dataset: ProjectDataset, issues: Sequence[LabelIssue]) -> list[AuditIssue]:
    """Return the first of each task's `issues`, for MAX_ISSUE_COUNT tasks.

    Tasks with a dismissal do not count, or they would in time displace all others.
    """
    examples = dataset.examples
    locations = [(task_id, index) for task_id, of_task in dataset.by_task.items() for index in range(len(of_task))]
    dismissals = Dismissals.read_if_valid(context.directory.dismissals_path) or Dismissals()
    dismissed_ids = {dismissal.task_id for dismissal in dismissals.entries}
    selected: dict[int, AuditIssue] = {}
    for issue in issues:
        if len(selected.keys() - dismissed_ids) >= MAX_ISSUE_COUNT:
            break
        task_id, image_index = locations[issue.example_index]
        if task_id not in selected:
            size = examples[issue.example_index].image.size
            selected[task_id] = _to_audit_issue(context, issue, task_id, image_index, size)
    return list(selected.values())


def _to_audit_issue(
    context: ProjectContext, issue: LabelIssue, task_id: int, image_index: int, size: Size
) -> AuditIssue:
    [suggested] = to_audit_boxes(issue.suggested, size, context.config.labels)
    labeled = next(iter(to_audit_boxes(issue.labeled, size, context.config.labels)), None)
    if issue.kind == "new_class":
        text = f"May show {suggested.label}, which was added after this annotation"
    elif labeled is None:
        text = f"A box for {suggested.label} may be missing"
    elif issue.kind == "class":
        text = f"Labeled {labeled.label}, but looks like {suggested.label}"
    else:
        text = f"The box of {labeled.label} may not fit"
    return AuditIssue(
        task_id=task_id,
        image_index=image_index,
        kind=issue.kind,
        score=round(issue.score, 3),
        text=text,
        labeled=labeled,
        suggested=suggested,
        url=context.settings.get_task_url(context.directory.id, task_id),
    )


def _clear_error(job_state: JobStateStore) -> None:
    """Do nothing while a background audit holds the lock, since it records its own outcome."""
    if job_state.read_state().failing:
        with suppress(Timeout), FileLock(job_state.lock_path, timeout=0):
            job_state.update(failing=False)
