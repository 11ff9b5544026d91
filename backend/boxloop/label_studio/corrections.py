"""Counts the corrections that an annotator made to the pre-annotations of a task."""

from collections.abc import Sequence
from typing import Any, NamedTuple

from boxloop.label_studio.annotations import parse_timestamp
from boxloop.label_studio.results.codecs import CODECS
from boxloop.label_studio.results.regions import Region, group_regions
from boxloop_model.evaluation.corrections import DRAW_ACTIONS, count_actions

UNCHANGED_ORIGIN = "prediction"
CHANGED_ORIGIN = "prediction-changed"
"""The values of `origin` with which the editor marks a region that started as a pre-annotation."""


class CorrectionCounts(NamedTuple):
    """The regions of one annotation, by correction. One that is both moved and relabeled counts under both.

    The database stores the fields by position, and the dashboard uses their names as JSON keys.
    """

    accepted: int
    moved: int
    relabeled: int
    deleted: int
    drawn: int
    boxes: int
    """The number of submitted regions."""
    shown: int
    """The number of pre-annotated regions."""
    seconds: float | None
    """The time that the annotator spent on the task."""

    @property
    def action_count(self) -> int:
        """The number of editor actions that the corrections took."""
        return count_actions(self.moved, self.relabeled, self.deleted, self.drawn)

    @property
    def unaided_action_count(self) -> int:
        """The number of editor actions that drawing every submitted region would take."""
        return DRAW_ACTIONS * self.boxes


class _Correction(NamedTuple):
    is_moved: bool
    is_relabeled: bool


def count_annotation_corrections(annotation: dict[str, Any], predictions: Sequence[dict[str, Any]]) -> CorrectionCounts:
    """Count the corrections in `annotation` against the one of `predictions` that it started from."""
    submitted = _index_regions(annotation.get("result"))
    predicted = _find_preannotated_regions(annotation, submitted, predictions)
    is_from_draft = bool(annotation.get("draft_created_at"))
    corrections = []
    for region_id, region in submitted.items():
        origin = region.shape.get("origin")
        # The stored prediction may have been rewritten or deleted since a draft was saved; `origin` stays correct.
        if origin == UNCHANGED_ORIGIN and (is_from_draft or region_id not in predicted):
            is_relabeled = region_id in predicted and _is_only_relabeled(predicted[region_id], region)
            corrections.append(_Correction(is_moved=False, is_relabeled=is_relabeled))
        elif region_id in predicted:
            corrections.append(_compare_regions(predicted[region_id], region))
        elif origin == CHANGED_ORIGIN:
            corrections.append(_Correction(is_moved=True, is_relabeled=False))
    deleted_count = len(predicted.keys() - submitted.keys())
    return CorrectionCounts(
        accepted=sum(not any(correction) for correction in corrections),
        moved=sum(correction.is_moved for correction in corrections),
        relabeled=sum(correction.is_relabeled for correction in corrections),
        deleted=deleted_count,
        drawn=len(submitted) - len(corrections),
        boxes=len(submitted),
        shown=len(corrections) + deleted_count,
        seconds=annotation.get("lead_time"),
    )


def _find_preannotated_regions(
    annotation: dict[str, Any], submitted: dict[str, Region], predictions: Sequence[dict[str, Any]]
) -> dict[str, Region]:
    """Return the regions of the prediction that the editor opened the task with.

    An annotation from a reloaded draft has no `parent_prediction`. Its prediction is then the newest one that shares
    a region id with it or, if every pre-annotation was deleted, the newest one that is older than the draft.
    """
    newest_first = sorted(predictions, key=lambda prediction: prediction["id"], reverse=True)
    regions_by_id = {prediction["id"]: _index_regions(prediction.get("result")) for prediction in newest_first}
    parent_id = annotation.get("parent_prediction")
    candidates = [regions_by_id.get(parent_id, {})]
    candidates += [regions for regions in regions_by_id.values() if regions.keys() & submitted.keys()]
    if parent_id is None and annotation.get("draft_created_at"):
        draft_time = parse_timestamp(annotation["draft_created_at"])
        for prediction in newest_first:
            if parse_timestamp(prediction.get("created_at")) <= draft_time:
                candidates.append(regions_by_id[prediction["id"]])
    return next(filter(None, candidates), {})


def _index_regions(results: object) -> dict[str, Region]:
    """Return the regions by region id, which the editor preserves."""
    regions = [region for region in group_regions(results) if region.tool in CODECS]
    return {str(region.shape.get("id") or f" {index}"): region for index, region in enumerate(regions)}


def _compare_regions(predicted: Region, submitted: Region) -> _Correction:
    """Compare a pre-annotation with its submitted form.

    A value from a control that `predicted` does not use is an added attribute, not a new label.
    """
    is_moved = predicted.tool != submitted.tool or CODECS[predicted.tool].is_edited(predicted.shape, submitted.shape)
    predicted_keys = predicted.get_label_keys()
    submitted_keys = submitted.get_label_keys()
    controls = {str(control) for control, _ in predicted_keys}
    is_relabeled = any(
        _get_first_label(predicted_keys, control) != _get_first_label(submitted_keys, control) for control in controls
    )
    return _Correction(is_moved=is_moved, is_relabeled=is_relabeled)


def _is_only_relabeled(predicted: Region, submitted: Region) -> bool:
    correction = _compare_regions(predicted, submitted)
    return correction.is_relabeled and not correction.is_moved


def _get_first_label(keys: Sequence[tuple[Any, str | None]], control: str) -> str | None:
    return next((stored for name, stored in keys if str(name) == control), None)
