"""Counts of what an annotator did to the pre-annotations."""

import pytest

from boxloop.label_studio.corrections import CorrectionCounts, count_annotation_corrections

CORRECTION_NAMES = ("accepted", "moved", "relabeled", "deleted", "drawn")
DRAFT = {"parent_prediction": None, "draft_created_at": "2027-01-02T10:00:00Z"}


def create_region(region_id="a", origin=None, **value):
    value = {"x": 10, "y": 10, "width": 5, "height": 5, "rotation": 0, "rectanglelabels": ["cat"]} | value
    return {"id": region_id, "from_name": "label", "type": "rectanglelabels", "value": value, "origin": origin}


def count_corrections(results, predicted, created_at="2027-01-01T10:00:00Z", **fields):
    """Return the non-zero counts of accepted, moved, relabeled, deleted and drawn boxes."""
    predictions = [{"id": 7, "result": predicted, "created_at": created_at}]
    counts = count_annotation_corrections({"result": results, "parent_prediction": 7} | fields, predictions)
    return {name: getattr(counts, name) for name in CORRECTION_NAMES if getattr(counts, name)}


@pytest.mark.parametrize("parent_id", [7, None])
def test_each_box_is_counted_under_one_correction(parent_id):
    predicted = [create_region(region_id) for region_id in "abcd"]
    submitted = [
        create_region("a", x=10.001),
        create_region("b", x=12),
        create_region("c", rectanglelabels=["dog"]),
        create_region("new", x=50),
    ]
    predictions = [{"id": 3, "result": predicted[:1]}, {"id": 7, "result": predicted}]
    annotation = {"result": submitted, "parent_prediction": parent_id, "lead_time": 4.5}
    counts = count_annotation_corrections(annotation, predictions)
    expected = CorrectionCounts(accepted=1, moved=1, relabeled=1, deleted=1, drawn=1, boxes=4, shown=4, seconds=4.5)
    assert counts == expected
    assert (counts.action_count, counts.unaided_action_count) == (5, 8)


@pytest.mark.parametrize(
    ("rotation", "expected"), [(15, "moved"), (359, "moved"), (360, "accepted"), (None, "accepted")]
)
def test_a_rotated_pre_annotation_is_moved(rotation, expected):
    assert count_corrections([create_region(rotation=rotation)], [create_region()]) == {expected: 1}


def test_an_added_attribute_is_not_a_new_label():
    attribute = {"id": "a", "from_name": "occluded", "type": "choices", "value": {"choices": ["yes"]}}
    assert count_corrections([create_region(), attribute], [create_region()]) == {"accepted": 1}


def test_a_reloaded_draft_without_any_remaining_pre_annotation_counts_deletions():
    assert count_corrections([create_region("new")], [create_region()], **DRAFT) == {"deleted": 1, "drawn": 1}


@pytest.mark.parametrize("fields", [DRAFT | {"created_at": "2027-01-03T10:00:00Z"}, {"parent_prediction": None}])
def test_a_prediction_that_the_editor_did_not_show_is_not_counted(fields):
    assert count_corrections([create_region("new")], [create_region()], **fields) == {"drawn": 1}


@pytest.mark.parametrize(
    "predicted", [[], [create_region(x=30), create_region("b", x=50)]], ids=["deleted", "rewritten"]
)
def test_origins_are_counted_if_the_prediction_changed_after_the_draft(predicted):
    results = [create_region(origin="prediction"), create_region("b", "prediction-changed")]
    assert count_corrections(results, predicted, **DRAFT) == {"accepted": 1, "moved": 1}
