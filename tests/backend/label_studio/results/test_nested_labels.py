"""Labels that nested Choices and Taxonomy controls store as paths."""

import pytest

from boxloop.label_studio.results.regions import filter_region_results, get_bindings, read_boxes, write_regions
from boxloop_model.data.boxes import Boxes
from support.regions import (
    EXPECTED_XYXY,
    GEOMETRY,
    IMAGE_SIZE,
    IMAGE_SOURCE,
    IMAGE_TAG,
    RECTANGLE_TAG,
    create_config,
    create_result,
)

NESTED_CHOICE_TAGS = """<Choice value="animal" alias="A"><Choice value="cat"/><Choice value="other"/></Choice>
<Choice value="vehicle"><Choice value="other"/></Choice><Choice value="tree"/>"""


@pytest.mark.parametrize(
    ("tag", "attribute", "parent_paths"),
    [
        ("Choices", 'allowNested="true"', []),
        ("Taxonomy", 'leafsOnly="true"', []),
        ("Taxonomy", "", [["A"], ["vehicle"]]),
    ],
)
def test_nested_labels_are_written_and_read_as_paths(tag, attribute, parent_paths):
    config = create_config(
        IMAGE_TAG,
        RECTANGLE_TAG,
        f'<{tag} name="kind" toName="image" perRegion="true" {attribute}>{NESTED_CHOICE_TAGS}</{tag}>',
    )
    classes = list(range(len(config.labels)))
    boxes = Boxes.from_classes([EXPECTED_XYXY] * len(classes), classes, len(classes))
    results = write_regions(boxes, get_bindings(config.labels, config, IMAGE_SOURCE), IMAGE_SOURCE, IMAGE_SIZE, "p")
    paths = [path for result in results for path in result["value"].get(tag.lower(), [])]
    assert sorted(paths) == sorted([["A", "cat"], ["A", "other"], ["vehicle", "other"], ["tree"], *parent_paths])
    assert (
        read_boxes(filter_region_results(results), config, IMAGE_SOURCE, IMAGE_SIZE).boxes.classes.tolist() == classes
    )


@pytest.mark.parametrize("stored", [[["A"], ["A", "cat"]], [["cat"]]])
def test_the_deepest_selected_label_names_the_box(stored):
    config = create_config(
        IMAGE_TAG,
        RECTANGLE_TAG,
        f'<Taxonomy name="kind" toName="image" perRegion="true">{NESTED_CHOICE_TAGS}</Taxonomy>',
    )
    results = [create_result("box", "rectangle", GEOMETRY), create_result("kind", "taxonomy", {"taxonomy": stored})]
    assert [
        config.labels[index].name for index in read_boxes(results, config, IMAGE_SOURCE, IMAGE_SIZE).boxes.classes
    ] == ["cat"]
