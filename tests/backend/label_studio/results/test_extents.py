"""Shapes other than rectangles, which are read as their axis-aligned extent."""

import json

import numpy as np
import pytest
from PIL import Image

from boxloop.label_studio.results.regions import filter_region_results, read_boxes
from support.regions import (
    BOXES_TAG,
    EXPECTED_XYXY,
    GEOMETRY,
    IMAGE_SIZE,
    IMAGE_SOURCE,
    IMAGE_TAG,
    LABEL_TAGS,
    RECTANGLE_TAG,
    create_config,
    create_result,
    create_shape_value,
    encode_rle,
)


@pytest.mark.parametrize("tool", ["polygon", "vector", "ellipse", "brush", "bitmask"])
@pytest.mark.parametrize("is_labeled_tool", [True, False])
def test_a_shape_with_a_box_label_is_read_by_its_extent(tool, is_labeled_tool):
    value = create_shape_value(tool)
    if is_labeled_tool:
        config = create_config(IMAGE_TAG, BOXES_TAG)
        results = [create_result("outline", f"{tool}labels", value | {f"{tool}labels": ["dog"]})]
    else:
        config = create_config(IMAGE_TAG, RECTANGLE_TAG, f'<Labels name="name" toName="image">{LABEL_TAGS}</Labels>')
        results = [create_result("outline", tool, value), create_result("name", "labels", value | {"labels": ["dog"]})]
    stored = json.loads(json.dumps(filter_region_results(results)))
    assert len(json.dumps(stored)) < 300 * len(results)
    for form in (results, stored, filter_region_results(stored)):
        boxes, excluded = read_boxes(form, config, IMAGE_SOURCE, IMAGE_SIZE)
        assert (boxes.xyxy_px.round(2).tolist(), boxes.classes.tolist(), excluded) == ([EXPECTED_XYXY], [1], {})


@pytest.mark.parametrize("seed", range(8))
def test_the_extent_of_a_brush_mask_is_that_of_its_pixels(seed):
    rng = np.random.default_rng(seed)
    mask = np.zeros(IMAGE_SIZE[::-1], np.uint8)
    for _ in range(3):
        row, column = rng.integers(IMAGE_SIZE[::-1])
        mask.ravel()[row * IMAGE_SIZE[0] + column :][: rng.choice([1, 2, 30, 120])] = rng.integers(1, 256)
    result = create_result("mask", "brushlabels", {"rle": encode_rle(mask), "brushlabels": ["cat"]})
    if seed % 2:
        del result["original_width"]
    boxes = read_boxes(
        filter_region_results([result]), create_config(IMAGE_TAG, BOXES_TAG), IMAGE_SOURCE, IMAGE_SIZE
    ).boxes
    assert boxes.xyxy_px.round(2).tolist() == [list(Image.fromarray(mask).getbbox())]


@pytest.mark.parametrize(("stored", "expected_classes"), [("D", [1]), ("road", [2]), ("cat", [3])])
def test_a_polygons_label_is_matched_by_its_value_not_its_alias(stored, expected_classes):
    labels = '<Label value="dog" alias="D"/><Label value="road"/><Label value="catwalk" alias="cat"/>'
    config = create_config(
        IMAGE_TAG, BOXES_TAG, f'<PolygonLabels name="outline" toName="image">{labels}</PolygonLabels>'
    )
    result = create_result("outline", "polygonlabels", create_shape_value("polygon") | {"polygonlabels": [stored]})
    boxes, excluded = read_boxes([result], config, IMAGE_SOURCE, IMAGE_SIZE)
    assert (boxes.classes.tolist(), excluded) == (expected_classes, {})


def test_an_object_with_a_rectangle_and_a_polygon_is_one_box():
    polygon = create_result("outline", "polygonlabels", create_shape_value("polygon") | {"polygonlabels": ["cat"]}, "p")
    rectangle = create_result("box", "rectanglelabels", GEOMETRY | {"x": 11, "rectanglelabels": ["cat"]})
    boxes = read_boxes([polygon, rectangle], create_config(IMAGE_TAG, BOXES_TAG), IMAGE_SOURCE, IMAGE_SIZE).boxes
    assert boxes.xyxy_px.round(2).tolist() == [[22, 20, 82, 60]]
