"""Polygons, masks and rotated boxes: round trips, the choice of a tool, edits and malformed regions."""

import json

import numpy as np
import pytest

from boxloop.label_studio.corrections import count_annotation_corrections
from boxloop.label_studio.results.masks import MAX_BRUSH_BYTES, decode_brush
from boxloop.label_studio.results.regions import (
    STORED_OUTLINE_KEY,
    filter_region_results,
    get_bindings,
    read_boxes,
    write_regions,
)
from boxloop.storage.input_hashes import compute_config_hash
from boxloop_model.data.boxes import Boxes
from boxloop_model.data.contours import convert_outline
from boxloop_model.data.outlined_boxes import OutlinedBoxes, attach_outlines, get_outline
from boxloop_model.data.outlines import compute_mask_iou
from boxloop_model.data.shapes import Shape
from support.outlines import create_random_mask, create_random_polygon
from support.regions import (
    BOXES_TAG,
    GEOMETRY,
    IMAGE_SIZE,
    IMAGE_SOURCE,
    IMAGE_TAG,
    LABEL_TAGS,
    create_config,
    create_result,
    create_shape_value,
    encode_rle,
)

SHAPE_BY_TAG = {"Rectangle": Shape.ROTATED, "Polygon": Shape.POLYGON, "Brush": Shape.MASK, "Bitmask": Shape.MASK}


def create_labeled_tag(tool, attributes="", labels=LABEL_TAGS):
    return f'<{tool}Labels name="{tool}" toName="image" {attributes}>{labels}</{tool}Labels>'


def write_outline(config, outline):
    box = Boxes.from_classes(outline.to_mask(IMAGE_SIZE).extent_px, [1], len(config.labels))
    boxes = attach_outlines(box, [outline], IMAGE_SIZE)
    return write_regions(boxes, get_bindings(config.labels, config, IMAGE_SOURCE), IMAGE_SOURCE, IMAGE_SIZE, "p")


def create_random_outline(rng, shape):
    if shape == Shape.MASK:
        return create_random_mask(rng, IMAGE_SIZE)
    return convert_outline(create_random_polygon(rng), shape, IMAGE_SIZE)


@pytest.mark.parametrize("tool", SHAPE_BY_TAG)
@pytest.mark.parametrize("is_bare", [False, True])
def test_a_written_outline_is_read_back_and_only_an_edit_counts_as_one(tool, is_bare):
    bare_tags = f'<{tool} name="tool" toName="image"/><Labels name="name" toName="image">{LABEL_TAGS}</Labels>'
    config = create_config(IMAGE_TAG, bare_tags if is_bare else create_labeled_tag(tool))
    for seed in range(10):
        rng = np.random.default_rng(seed)
        outline = create_random_outline(rng, SHAPE_BY_TAG[tool])
        results = write_outline(config, outline)
        stored = json.loads(json.dumps(filter_region_results(results, with_outlines=True)))
        for form in (results, stored):
            boxes, excluded = read_boxes(form, config, IMAGE_SOURCE, IMAGE_SIZE)
            actual = get_outline(boxes, 0)
            assert (boxes.classes.tolist(), actual.shape, excluded) == ([1], outline.shape, {})
            if outline.shape == Shape.MASK:
                assert actual == outline
            else:
                assert actual.to_pixels(IMAGE_SIZE) == pytest.approx(outline.to_pixels(IMAGE_SIZE), abs=0.01)
        predictions = [{"id": 1, "result": results}]
        edited = write_outline(config, create_random_outline(rng, outline.shape))
        assert count_annotation_corrections({"result": results}, predictions)[:5] == (1, 0, 0, 0, 0)
        assert count_annotation_corrections({"result": edited}, predictions)[:5] == (0, 1, 0, 0, 0)


def test_a_brush_stream_with_literal_values_is_decoded():
    mask = create_random_mask(np.random.default_rng(0), IMAGE_SIZE)
    assert decode_brush(encode_rle(mask.to_bitmap() * np.uint8(153)), IMAGE_SIZE) == mask


def test_a_label_of_several_tools_is_one_class_and_is_written_with_the_tool_of_its_shape():
    road = create_labeled_tag("Brush", labels='<Label value="dog" alias="D"/><Label value="road"/>')
    config = create_config(IMAGE_TAG, create_labeled_tag("Polygon"), BOXES_TAG, road)
    assert [(label.name, label.shape) for label in config.labels] == [("cat", "box"), ("dog", "box"), ("road", "mask")]
    rng = np.random.default_rng(0)
    expected_types = {Shape.ROTATED: "rectanglelabels", Shape.POLYGON: "polygonlabels", Shape.MASK: "brushlabels"}
    for shape, expected_type in expected_types.items():
        outline = create_random_outline(rng, shape)
        (result,) = write_outline(config, outline)
        boxes = read_boxes([result], config, IMAGE_SOURCE, IMAGE_SIZE).boxes
        assert (result["type"], boxes.classes.tolist()) == (expected_type, [1])
        assert compute_mask_iou(get_outline(boxes, 0).to_mask(IMAGE_SIZE), outline.to_mask(IMAGE_SIZE)) > 0.99


def test_smart_tools_beside_a_brush_are_prompts():
    prompts = [create_labeled_tag("KeyPoint", 'smart="true"'), create_labeled_tag("Rectangle", 'smart="true"')]
    config = create_config(IMAGE_TAG, *prompts, create_labeled_tag("Brush"))
    assert ([label.shape for label in config.labels], config.ignored_tags) == ([Shape.MASK] * 2, ())
    assert config.has_smart_point
    corners = create_labeled_tag("KeyPoint", labels='<Label value="corner"/>')
    assert not create_config(IMAGE_TAG, BOXES_TAG, corners).has_smart_point


def test_a_box_project_keeps_no_outlines_and_a_smart_point_does_not_change_its_hash():
    config = create_config(IMAGE_TAG, BOXES_TAG)
    polygon = create_result("outline", "polygonlabels", create_shape_value("polygon") | {"polygonlabels": ["cat"]})
    rectangle = create_result("box", "rectanglelabels", GEOMETRY | {"rotation": 90, "rectanglelabels": ["dog"]}, "b")
    boxes = read_boxes([polygon, rectangle], config, IMAGE_SOURCE, IMAGE_SIZE).boxes
    assert (len(boxes), isinstance(boxes, OutlinedBoxes)) == (2, False)
    with_point = create_config(IMAGE_TAG, BOXES_TAG, '<KeyPoint name="click" toName="image" smartOnly="true"/>')
    assert compute_config_hash(with_point) == compute_config_hash(config)


@pytest.mark.parametrize(
    ("tool", "value"),
    [
        ("Polygon", {"points": [[5, 5], [9, 9]]}),
        ("Polygon", {"points": [[5, 5], [9, 9], [5, 9]] * 33_334}),
        ("Polygon", {"points": [[5, 5], [1e12, 9], [5, 9]]}),
        ("Polygon", {"points": [[5, 5], [9, None], [5, 9]], STORED_OUTLINE_KEY: {"size": [9, 9], "counts": "0"}}),
        ("Brush", {"rle": encode_rle(np.ones((10, 10), np.uint8))}),
        ("Brush", {"rle": create_shape_value("brush")["rle"][:-9]}),
        ("Brush", {"rle": [256]}),
        ("Brush", {"rle": create_shape_value("brush")["rle"] + [0] * MAX_BRUSH_BYTES}),
        ("Bitmask", {"imageDataURL": create_shape_value("bitmask")["imageDataURL"][:-100]}),
    ],
    ids=range(9),
)
def test_a_malformed_region_is_counted_and_the_others_are_read(tool, value):
    config = create_config(IMAGE_TAG, create_labeled_tag(tool))
    result_type = f"{tool.lower()}labels"
    results = [
        create_result(tool, result_type, each | {result_type: ["cat"]}, str(index))
        for index, each in enumerate([value, create_shape_value(tool.lower())])
    ]
    stored = filter_region_results(results, with_outlines=True)
    reading = read_boxes(stored, config, IMAGE_SOURCE, IMAGE_SIZE)
    assert (len(reading.boxes), reading.excluded.total(), reading.malformed_count) == (1, 1, 1)
