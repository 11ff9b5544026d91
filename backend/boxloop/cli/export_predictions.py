"""`boxloop export --include-predictions`: selects the unlabeled tasks on which a model is confident."""

from typing import NamedTuple

from boxloop.cli.export_annotations import TaskBoxes
from boxloop.pipeline.box_preannotation import BoxPreannotator
from boxloop.pipeline.snapshot import Snapshot
from boxloop_model.analysis.model_labeling import is_task_selected
from boxloop_model.data.dataset import LabeledImage
from boxloop_model.errors import BoxloopError, ImageError
from boxloop_model.interfaces import DetectionModel
from boxloop_model.utils.progress import Stage


class ConfidentTasks(NamedTuple):
    tasks: list[TaskBoxes]
    messages: list[str]


def select_confident_tasks(snapshot: Snapshot, model: DetectionModel, min_confidence: float) -> ConfidentTasks:
    """Return the unlabeled tasks that have pre-annotations, all with at least `min_confidence`."""
    context = snapshot.context
    model_names = {label.name for label in model.labels}
    if missing_names := [label.name for label in context.config.labels if label.name not in model_names]:
        raise BoxloopError(
            f"The model lacks the label {missing_names[0]!r}, so its objects would be missing from the predictions. "
            "Wait for a model with the current labels, or remove --include-predictions."
        )
    preannotator = BoxPreannotator(model, context.config, context.settings.threshold)
    task_ids = sorted(context.database.acquisition.get_candidates(context.database.tasks.count_all()))
    tasks = []
    unreadable_ids: list[int] = []
    for position, task, images in snapshot.images.iterate_images(task_ids, lambda i, _: unreadable_ids.append(i)):
        context.report_progress(Stage.PREDICTING, position + 1, len(task_ids))
        try:
            pairs = zip(task.sources, images, strict=True)
            examples = [LabeledImage(image, preannotator.predict(source, image)) for source, image in pairs]
        except ImageError:
            unreadable_ids.append(task.id)
            continue
        if is_task_selected([example.boxes for example in examples], min_confidence):
            tasks.append(TaskBoxes(task.id, examples, is_predicted=True))
    messages = [
        f"{len(tasks)} of {len(task_ids)} unlabeled tasks have boxes that all reach the confidence {min_confidence:g}. "
        "They are marked as model-labelled."
    ]
    if unreadable_ids:
        messages.append(f"Left out {len(unreadable_ids)} unlabeled tasks whose image cannot be read.")
    return ConfidentTasks(tasks, messages)
