"""The regions that trigger suggestions in the editor's interactive mode."""

import pytest
from PIL import Image

from boxloop.services.interactive import extend_context, find_clicks, suggest_regions
from support.images import (
    to_lazy_image,
)
from support.regions import (
    BOXES_TAG,
    GEOMETRY,
    IMAGE_SIZE,
    IMAGE_SOURCE,
    IMAGE_TAG,
    create_config,
    create_result,
    create_shape_value,
)


@pytest.mark.parametrize("tool", ["polygon", "brush"])
def test_an_interactive_call_from_another_tool_gets_no_suggestions(tool):
    context = [create_result("outline", f"{tool}labels", create_shape_value(tool) | {f"{tool}labels": ["cat"]})]
    image = to_lazy_image(Image.new("RGB", IMAGE_SIZE))
    assert (
        suggest_regions(context, create_config(IMAGE_TAG, BOXES_TAG), [IMAGE_SOURCE], [image], pytest.fail, None)
        is None
    )


def test_points_whose_region_the_draft_has_as_accepted_are_no_clicks():
    points = [create_result("click", "keypoint", {"x": 5, "y": 5}, name) | {"is_positive": True} for name in "abc"]
    manual_point = create_result("click", "keypoint", {"x": 5, "y": 5}, "d")
    accepted = create_result("box", "rectanglelabels", GEOMETRY, "click-b")
    context = extend_context([*points, manual_point], [{"result": [*points[:2], accepted]}], [], [])
    assert [click.shape["id"] for click in find_clicks(context, create_config(IMAGE_TAG, BOXES_TAG))] == ["c"]
