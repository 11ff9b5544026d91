"""Selection among several annotations of one task."""

from itertools import permutations

import pytest

from boxloop.label_studio.annotations import select_annotation


def create_results(box_count=13, label="cat", offset_pct=0.0, **fields):
    return [
        {
            "id": f"r{index}",
            "from_name": "label",
            "to_name": "image",
            "type": "rectanglelabels",
            "value": {"x": 7 * index + offset_pct, "y": 10, "width": 5, "height": 5, "rectanglelabels": [label]},
            **fields,
        }
        for index in range(box_count)
    ]


def create_annotations(*all_results, users=None):
    """Return one annotation for each result list, oldest first, by different users unless `users` is given."""
    return [
        {"id": index, "result": results, "completed_by": user, "updated_at": f"2027-01-0{index + 1}T10:00:00Z"}
        for index, (results, user) in enumerate(zip(all_results, users or range(1, 9), strict=False))
    ]


@pytest.mark.parametrize(
    "other_results",
    [
        [],
        None,
        create_results(2),
        create_results(label="dog"),
        create_results(offset_pct=3.5),
        create_results(item_index=1),
    ],
    ids=["empty", "null", "few boxes", "other label", "other positions", "other image"],
)
def test_gross_disagreement_between_two_users_is_a_conflict(other_results):
    assert select_annotation(create_annotations(create_results(), other_results)).is_conflict


@pytest.mark.parametrize(
    ("all_results", "expected_index"),
    [
        ([create_results(), create_results(11, offset_pct=0.5)], 0),
        ([create_results(), create_results(offset_pct=0.5)], 1),
        ([[], []], 1),
        ([create_results(), create_results(12), []], 0),
        ([[], [], create_results()], 1),
        ([create_results(offset_pct=offset) for offset in (0, 0.5, 1)], 1),
    ],
    ids=["more boxes", "newest", "both empty", "empty outvoted", "boxes outvoted", "median"],
)
def test_the_annotation_that_agrees_best_is_selected_in_any_order(all_results, expected_index):
    annotations = create_annotations(*all_results)
    for order in permutations(annotations):
        assert select_annotation(order) == (annotations[expected_index], False)


def test_an_even_split_is_a_conflict():
    assert select_annotation(create_annotations(create_results(), create_results(), [], [])).is_conflict


@pytest.mark.parametrize("users", [(4, 4), (4, {"id": 4, "email": "a@example.com"}), ({"email": "a"}, {"email": "a"})])
def test_a_newer_annotation_replaces_an_older_one_of_the_same_user(users):
    annotations = create_annotations(create_results(), [], users=users)
    assert select_annotation(annotations) == (annotations[1], False)


def test_annotations_without_an_author_do_not_replace_each_other():
    assert select_annotation(create_annotations(create_results(), [], users=(None, None))).is_conflict


def test_timestamps_are_compared_as_times():
    newer, older = create_annotations([], [], users=(1, 1))
    newer["updated_at"] = "2027-01-01T10:00:00.5Z"
    older["updated_at"] = "2027-01-01T10:00:00Z"
    assert select_annotation([newer, older]).annotation is newer


def test_the_ground_truth_resolves_a_conflict():
    annotations = create_annotations(create_results(), [], [])
    annotations[0]["ground_truth"] = True
    assert select_annotation(annotations) == (annotations[0], False)


@pytest.mark.parametrize(("label", "is_conflict"), [("cat", False), ("road", True)])
def test_a_polygon_is_compared_by_its_extent_if_it_has_a_box_label(label, is_conflict):
    value = {"points": [[0, 10], [5, 10], [2, 15]], "polygonlabels": [label]}
    polygon = {"id": "p", "from_name": "outline", "to_name": "image", "type": "polygonlabels", "value": value}
    assert select_annotation(create_annotations(create_results(1), [polygon])).is_conflict == is_conflict


def test_the_ground_truth_precedes_the_newest_and_a_skip_is_ignored():
    old = {"id": 1, "updated_at": "2027-01-01T10:00:00Z", "was_cancelled": False}
    new = {"id": 2, "updated_at": "2027-01-02T10:00:00Z", "was_cancelled": False}
    skip = {"id": 3, "updated_at": "2027-01-03T10:00:00Z", "was_cancelled": True}
    assert select_annotation([new, skip, old]).annotation is new
    assert select_annotation([new, old | {"ground_truth": True}]).annotation["id"] == 1
    assert select_annotation([skip]).annotation is None
