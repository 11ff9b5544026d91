"""Conversion between rectangles and boxes, and the reasons for excluding a region."""

import numpy as np
import pytest

from boxloop.label_studio.annotations import select_annotation
from boxloop.label_studio.corrections import count_annotation_corrections
from boxloop.label_studio.results.regions import filter_region_results, get_bindings, read_boxes, write_regions
from boxloop_model.data.dataset import Label
from boxloop_model.data.exclusions import ExclusionReason
from support.images import (
    create_random_boxes,
)
from support.regions import (
    BOXES_TAG,
    GEOMETRY,
    IMAGE_SIZE,
    IMAGE_SOURCE,
    IMAGE_TAG,
    create_config,
    create_result,
)

ALIASED_LABEL_TAGS = '<Label value="big cat" alias="C"/><Label value="犬" predicted_values="dog, wolf"/>'
CONTROL_TAGS = {
    "rectanglelabels": f'<RectangleLabels name="bbox" toName="image">{ALIASED_LABEL_TAGS}</RectangleLabels>',
    "labels": f'<Rectangle name="r" toName="image"/><Labels name="bbox" toName="image">{ALIASED_LABEL_TAGS}</Labels>',
    "choices": '<Rectangle name="r" toName="image"/><Choices name="bbox" toName="image" perRegion="true">'
    f"{ALIASED_LABEL_TAGS.replace('<Label', '<Choice')}</Choices>",
}
UNRELATED_TAGS = (
    '<Choices name="weather" toName="image"><Choice value="sun"/></Choices><TextArea name="t" toName="image"/>'
)
LARGE_IMAGE_SIZE = (1000, 500)


def create_rectangle(**value):
    value = {"x": 20, "y": 20, "width": 30, "height": 20, "rectanglelabels": ["C"]} | value
    return {"id": "a", "from_name": "bbox", "to_name": "image", "type": "rectanglelabels", "value": value}


@pytest.mark.parametrize("control_type", CONTROL_TAGS)
@pytest.mark.parametrize("seed", range(5))
def test_written_boxes_are_read_back(control_type, seed):
    config = create_config(IMAGE_TAG, UNRELATED_TAGS, "<View>", CONTROL_TAGS[control_type], "</View>")
    assert config.labels == [Label("big cat"), Label("犬", ("dog", "wolf"))]
    boxes = create_random_boxes(np.random.default_rng(seed), 3, classes=2, size=LARGE_IMAGE_SIZE)
    results = write_regions(
        boxes, get_bindings(config.labels, config, IMAGE_SOURCE), IMAGE_SOURCE, LARGE_IMAGE_SIZE, "p"
    )
    assert len({result["id"] for result in results}) == 3
    stored_labels = [result["value"][control_type] for result in results if result["type"] == control_type]
    assert stored_labels == [[("C", "犬")[class_index]] for class_index in boxes.classes]
    results.append(
        {"id": "w", "from_name": "weather", "to_name": "image", "type": "choices", "value": {"choices": ["sun"]}}
    )
    actual, excluded = read_boxes(results, config, IMAGE_SOURCE, LARGE_IMAGE_SIZE)
    assert actual.xyxy_px == pytest.approx(boxes.xyxy_px, abs=0.01)
    assert (actual.classes.tolist(), excluded.total()) == (boxes.classes.tolist(), 0)


@pytest.mark.parametrize(
    ("value", "expected"),
    [
        ({}, [200, 100, 500, 200]),
        ({"rotation": 90}, [100, 100, 200, 400]),
        ({"rotation": None, "x": "20"}, [200, 100, 500, 200]),
        ({"x": -0.4, "width": 101}, [0, 100, 1000, 200]),
        ({"x": 50, "width": -30}, [200, 100, 500, 200]),
        ({"x": 100}, None),
        ({"width": 0, "rotation": 30}, None),
        ({"y": None}, None),
        ({"y": "nan"}, None),
        ({"rectanglelabels": ["removed"]}, None),
        ({"rectanglelabels": []}, None),
    ],
)
def test_a_rectangle_is_read_or_excluded(value, expected):
    boxes, excluded = read_boxes(
        [create_rectangle(**value)],
        create_config(IMAGE_TAG, CONTROL_TAGS["rectanglelabels"]),
        IMAGE_SOURCE,
        LARGE_IMAGE_SIZE,
    )
    assert (boxes.xyxy_px.round(2).tolist(), excluded.total()) == (([expected], 0) if expected else ([], 1))


def test_imported_regions_that_share_an_id_are_all_read():
    boxes, _ = read_boxes(
        [create_rectangle(), create_rectangle(x=60)],
        create_config(IMAGE_TAG, CONTROL_TAGS["rectanglelabels"]),
        IMAGE_SOURCE,
        LARGE_IMAGE_SIZE,
    )
    assert len(boxes) == 2


def test_a_bare_rectangle_is_one_class():
    config = create_config(IMAGE_TAG, '<Rectangle name="thing" toName="image"/>', UNRELATED_TAGS)
    boxes = create_random_boxes(np.random.default_rng(0), 2, classes=1)
    results = write_regions(boxes, config.bindings, IMAGE_SOURCE, LARGE_IMAGE_SIZE, "p")
    assert (config.labels, [result["type"] for result in results]) == ([Label("thing")], ["rectangle"] * 2)
    assert len(read_boxes(results, config, IMAGE_SOURCE, LARGE_IMAGE_SIZE).boxes) == 2


@pytest.mark.parametrize(
    ("result_type", "value", "reason"),
    [
        ("rectanglelabels", GEOMETRY | {"rectanglelabels": []}, ExclusionReason.NO_LABEL),
        ("rectangle", GEOMETRY, ExclusionReason.NO_LABEL),
        ("rectanglelabels", GEOMETRY | {"rectanglelabels": ["bird"]}, ExclusionReason.UNKNOWN_LABEL),
        ("rectanglelabels", GEOMETRY | {"width": 0}, ExclusionReason.NO_AREA),
        ("rectanglelabels", GEOMETRY | {"x": 120}, ExclusionReason.NO_AREA),
        ("rectanglelabels", GEOMETRY | {"x": None}, ExclusionReason.NO_EXTENT),
        ("polygonlabels", {"points": [[5, 5], [9, 5]]}, ExclusionReason.NO_AREA),
        ("polygonlabels", {"points": [5, "a"]}, ExclusionReason.NO_EXTENT),
        ("brushlabels", {"rle": [0, 1, 56, 128, 57]}, ExclusionReason.NO_EXTENT),
        ("bitmasklabels", {"imageDataURL": "data:image/png;base64,AAAA"}, ExclusionReason.NO_EXTENT),
    ],
)
def test_an_excluded_region_is_counted_by_its_reason(result_type, value, reason):
    results = filter_region_results([create_result("box", result_type, {result_type: ["cat"]} | value)])
    boxes, excluded = read_boxes(results, create_config(IMAGE_TAG, BOXES_TAG), IMAGE_SOURCE, IMAGE_SIZE)
    assert (len(boxes), excluded) == (0, {reason: 1})


@pytest.mark.parametrize("types", [["keypoint"], ["keypointlabels"], ["keypoint", "labels"]])
def test_a_point_that_a_click_left_behind_changes_no_box_count_or_agreement(types):
    box = create_result("box", "rectanglelabels", GEOMETRY | {"rectanglelabels": ["cat"]}, "click-b")
    value = {"x": 5, "y": 5, "width": 0.5, "labels": ["cat"], "keypointlabels": ["cat"]}
    points = [create_result(each, each, value, name) | {"is_positive": True} for name in "abc" for each in types]
    annotation = {"result": [*points, box]}
    results = filter_region_results(annotation["result"])
    boxes, excluded = read_boxes(results, create_config(IMAGE_TAG, BOXES_TAG), IMAGE_SOURCE, IMAGE_SIZE)
    assert (len(boxes), excluded) == (1, {})
    assert count_annotation_corrections(annotation, []) == count_annotation_corrections({"result": [box]}, [])
    assert not select_annotation([annotation, {"result": [box]}]).is_conflict
