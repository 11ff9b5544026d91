"""The classes of a label config, and the configs that are refused."""

import pytest

from boxloop.label_studio.label_config import ConfigError, ImageSource, parse_config
from boxloop.label_studio.results.regions import get_bindings
from boxloop_model.data.dataset import Label
from support.regions import (
    BOXES_TAG,
    IMAGE_TAG,
    LABEL_TAGS,
    RECTANGLE_TAG,
    create_config,
)

UNRELATED_TAGS = (
    '<Choices name="weather" toName="image"><Choice value="sun"/></Choices><TextArea name="t" toName="image"/>'
)


def test_a_shared_label_name_is_one_class_across_images_and_two_on_one():
    second_control = BOXES_TAG.replace('"box"', '"second"')
    assert len(create_config(IMAGE_TAG, BOXES_TAG, second_control).labels) == 4
    second_image = (IMAGE_TAG + second_control).replace('"image"', '"right"')
    config = create_config(IMAGE_TAG, BOXES_TAG, second_image)
    assert len(config.labels) == 2
    bindings = get_bindings([Label("removed"), Label("dog")], config, ImageSource("right", None, ""))
    assert bindings[1].control == "second"


@pytest.mark.parametrize(
    ("xml", "cause"),
    [
        (f"<View>{IMAGE_TAG}{UNRELATED_TAGS}</View>", "has Choices, Image, TextArea.*RectangleLabels"),
        ("<View>", "not valid XML"),
        ('<!DOCTYPE v [<!ENTITY a "aa">]><View>&a;</View>', "DOCTYPE"),
        ("<View>" + " " * 2_000_000 + "</View>", "longer than"),
        (f'<View>{IMAGE_TAG}<Rectangle name="r" toName="image" model_score_threshold="40"/></View>', "from 0 to 1"),
    ],
    ids=range(5),
)
def test_a_config_that_cannot_be_used_names_the_cause(xml, cause):
    with pytest.raises(ConfigError, match=cause):
        parse_config(xml)


@pytest.mark.parametrize(
    ("tags", "message"),
    [
        (f'<Repeater on="$pages">{IMAGE_TAG}{BOXES_TAG}</Repeater>', "Repeater.*valueList"),
        (f'{IMAGE_TAG}<Repeater on="$pages">{BOXES_TAG}</Repeater>', "Repeater.*valueList"),
        (f'{IMAGE_TAG}<RectangleLabels name="box" toName="image" value="$kinds"/>', r'"box".*task data.*\$kinds.*List'),
        (
            f'{IMAGE_TAG}{RECTANGLE_TAG}<Labels name="n" toName="image"><Label value="$kind"/></Labels>',
            r"task data.*\$kind",
        ),
        (f'{IMAGE_TAG}{RECTANGLE_TAG}<Taxonomy name="n" toName="image" perRegion="true" apiUrl="/t.json"/>', "apiUrl"),
    ],
)
def test_an_unsupported_config_is_refused_by_name(tags, message):
    with pytest.raises(ConfigError, match=message):
        create_config(tags)


def test_a_mixed_config_lists_the_controls_without_pre_annotations():
    ellipses = f'<EllipseLabels name="outline" toName="image">{LABEL_TAGS}</EllipseLabels>'
    boxes = BOXES_TAG.replace('name="box"', 'name="box" value="$more"')
    assert create_config(IMAGE_TAG, BOXES_TAG).ignored_tags == ()
    assert create_config(IMAGE_TAG, ellipses, boxes, '<TextArea name="note" toName="image"/>').ignored_tags == (
        'EllipseLabels "outline"',
        'the labels that RectangleLabels "box" takes from task data (value="$more")',
        'TextArea "note"',
    )
