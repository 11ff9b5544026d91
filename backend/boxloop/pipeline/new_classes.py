"""Searches old annotations for objects of the classes that the label config gained later.

The model in use does that, not the audit's own: it has every example of a new class, may find the class by its name,
and was not trained to miss it on those images.
"""

from typing import NamedTuple

import numpy as np

from boxloop.pipeline.box_preannotation import BoxPreannotator
from boxloop.pipeline.context import ProjectContext
from boxloop.pipeline.dataset import ProjectDataset
from boxloop.services.models import ModelCache
from boxloop_model.analysis.label_audit import LabelIssue
from boxloop_model.utils.progress import track_progress

STAGE = "searching for added classes"


class NewClassSearch(NamedTuple):
    issues: list[LabelIssue]
    """The most confident detection of each image, by descending confidence."""
    searched_classes: list[str]


def search_new_classes(context: ProjectContext, dataset: ProjectDataset, models: ModelCache) -> NewClassSearch:
    """The `example_index` of each issue refers to `dataset.examples`."""
    model = models.load_current(context.versions).model
    if model is None:
        return NewClassSearch([], [])
    preannotator = BoxPreannotator(model, context.config, context.settings.threshold)
    examples = dataset.examples
    sources = [source for task_id in dataset.task_ids for source in context.database.tasks.get(task_id).sources]
    old_indices = [index for index, example in enumerate(examples) if example.unannotated_classes]
    issues = []
    for index in track_progress(old_indices, STAGE, context.report_progress):
        boxes = preannotator.predict(sources[index], examples[index].image)
        boxes = boxes[np.isin(boxes.classes, list(examples[index].unannotated_classes))]
        if len(boxes):
            confidence = float(boxes.confidences[0])
            issues.append(LabelIssue(index, "new_class", confidence, labeled=boxes[:0], suggested=boxes[:1]))
    issues.sort(key=lambda issue: -issue.score)
    return NewClassSearch(issues, [label.name for label in model.labels])
