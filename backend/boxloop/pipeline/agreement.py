"""The agreement between annotators. It is read from Label Studio, since a sync keeps one annotation per task."""

from collections import defaultdict
from collections.abc import Iterator, Sequence
from dataclasses import dataclass
from functools import cached_property
from itertools import combinations
from statistics import fmean

from pydantic import BaseModel

from boxloop.label_studio.annotations import MIN_AGREEMENT_F1, Annotation, match_boxes, select_annotation
from boxloop.label_studio.client import Filter, Json, LabelStudioClient, TaskPage
from boxloop.label_studio.label_config import ImageSource, LabelConfig
from boxloop.label_studio.results.regions import filter_region_results, group_regions, read_boxes
from boxloop.pipeline.annotation_boxes import NOMINAL_SIZE, to_audit_boxes
from boxloop.storage.audit_report import AuditBox
from boxloop_model.data.boxes import Boxes

FIELDS = "id,data,annotations,result,was_cancelled,completed_by,updated_at"
SEVERAL_ANNOTATIONS: Filter = ("total_annotations", "greater", "Number", 1)


class Annotator(BaseModel):
    """The field names of this and the following models are keys of `boxloop review --json`."""

    name: str
    boxes: list[list[AuditBox]]
    """One list per image of the task."""


class PairAgreement(BaseModel):
    annotators: list[str]
    agreement: float
    """The F1 score of the two annotators' matched boxes, from 0 to 1."""


class TaskAgreement(BaseModel):
    task_id: int
    annotators: list[Annotator]
    pairs: list[PairAgreement]


class PairSummary(PairAgreement):
    """`agreement` is the mean over the tasks that both have annotated."""

    task_count: int
    disagreement_count: int
    """The tasks on which the agreement is below MIN_AGREEMENT_F1."""


class ProjectAgreement(BaseModel):
    pairs: list[PairSummary]
    """By ascending agreement."""
    task_count: int
    """The tasks with several annotations that were compared: at most one page."""
    total_task_count: int


@dataclass(frozen=True)
class AgreementReader:
    client: LabelStudioClient
    project_id: int
    config: LabelConfig

    def read_tasks(self, task_ids: Sequence[int]) -> list[TaskAgreement]:
        """Compare the annotators of each task that still exists. `task_ids` must fit into one URL."""
        if not task_ids:
            return []
        pages = self.client.iterate_task_pages(self.project_id, FIELDS, [("id", "in_list", "Number", list(task_ids))])
        return [self._compare_annotators(task) for page in pages for task in page.tasks]

    def read_project(self) -> ProjectAgreement:
        pages = self.client.iterate_task_pages(self.project_id, FIELDS, [SEVERAL_ANNOTATIONS])
        page = next(pages, TaskPage([], 0))
        scores_by_pair = defaultdict(list)
        for task in page.tasks:
            for pair in _iterate_pairs(self._read_boxes_by_annotator(task)):
                scores_by_pair[tuple(pair.annotators)].append(pair.agreement)
        pairs = [
            PairSummary(
                annotators=list(names),
                agreement=round(fmean(scores), 3),
                task_count=len(scores),
                disagreement_count=sum(score < MIN_AGREEMENT_F1 for score in scores),
            )
            for names, scores in scores_by_pair.items()
        ]
        pairs.sort(key=lambda pair: pair.agreement)
        return ProjectAgreement(pairs=pairs, task_count=len(page.tasks), total_task_count=page.remaining_count)

    def _compare_annotators(self, task: Json) -> TaskAgreement:
        boxes_by_annotator = self._read_boxes_by_annotator(task)
        annotators = [
            Annotator(name=name, boxes=[to_audit_boxes(boxes, NOMINAL_SIZE, self.config.labels) for boxes in by_image])
            for name, by_image in boxes_by_annotator.items()
        ]
        return TaskAgreement(task_id=task["id"], annotators=annotators, pairs=list(_iterate_pairs(boxes_by_annotator)))

    def _read_boxes_by_annotator(self, task: Json) -> dict[str, list[Boxes]]:
        """Return the boxes on each image of the annotation that counts for each user, sorted by the users' names."""
        annotations_by_name = defaultdict(list)
        for annotation in task["annotations"]:
            annotations_by_name[self._get_author_name(annotation)].append(annotation)
        sources = self.config.get_sources(task["data"])
        boxes_by_annotator = {}
        for name, annotations in sorted(annotations_by_name.items()):
            if selected := select_annotation(annotations).annotation:
                boxes_by_annotator[name] = [self._read_nominal_boxes(selected, source) for source in sources]
        return boxes_by_annotator

    def _read_nominal_boxes(self, annotation: Annotation, source: ImageSource) -> Boxes:
        """Return the boxes on one image, scaled to NOMINAL_SIZE. The extent of a rotated one needs the real size."""
        results = filter_region_results(annotation["result"] or [])
        shapes = [region.shape for region in group_regions(results) if region.is_on(source)]
        sizes = ((shape.get("original_width") or 0, shape.get("original_height") or 0) for shape in shapes)
        size = next((size for size in sizes if all(isinstance(side, int) and side > 0 for side in size)), NOMINAL_SIZE)
        return read_boxes(results, self.config, source, size).boxes.resize(size, NOMINAL_SIZE)

    def _get_author_name(self, annotation: Annotation) -> str:
        user_id = annotation.get("completed_by")
        if user_id is None:
            return f"annotation {annotation['id']}"
        return self._emails_by_user_id.get(user_id) or f"user {user_id}"

    @cached_property
    def _emails_by_user_id(self) -> dict[int, str]:
        """Email addresses, because Label Studio requires neither a name nor a unique one."""
        return {user["id"]: user["email"] for user in self.client.call("GET", "/api/users/")}


def _iterate_pairs(boxes_by_annotator: dict[str, list[Boxes]]) -> Iterator[PairAgreement]:
    for first, second in combinations(boxes_by_annotator, 2):
        image_pairs = list(zip(boxes_by_annotator[first], boxes_by_annotator[second], strict=True))
        box_count = sum(len(boxes) for image_pair in image_pairs for boxes in image_pair)
        match_count = sum(len(match_boxes(*image_pair)) for image_pair in image_pairs)
        agreement = 2 * match_count / box_count if box_count else 1.0
        yield PairAgreement(annotators=[first, second], agreement=round(agreement, 3))
