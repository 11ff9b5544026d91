"""The image URLs in a task's data."""

import pytest

from support.regions import (
    BOXES_TAG,
    create_config,
)


@pytest.mark.parametrize(
    ("key", "data", "expected"),
    [
        ('value="$photo"', {"photo": "a", "other": "b"}, [(None, "a")]),
        ('value="$photo"', {"$undefined$": "a"}, [(None, "a")]),
        ('value="$scan.pages[1]"', {"scan": {"pages": ["a", "b"]}}, [(None, "b")]),
        ('valueList="$photo"', {"photo": ["a", "b"]}, [(0, "a"), (1, "b")]),
        ('value="$photo"', {"photo": 7}, []),
    ],
)
def test_a_data_key_is_resolved_to_image_urls(key, data, expected):
    config = create_config(f'<Image name="image" {key}/>', BOXES_TAG)
    assert [(source.item_index, source.url) for source in config.get_sources(data)] == expected


@pytest.mark.parametrize(
    ("value", "data", "expected_urls"),
    [
        ("https://cdn/$file", {"file": "a b.jpg"}, ["https://cdn/a b.jpg"]),
        ("$base/$file?size=2", {"base": "https://cdn", "file": "$base"}, ["https://cdn/$base?size=2"]),
        ("https://cdn/$scan.pages[1]/full.png", {"scan": {"pages": [1, 2.0]}}, ["https://cdn/2/full.png"]),
        ("https://cdn/$id-large.jpg", {"id": 0}, ["https://cdn/0-large.jpg"]),
        ("https://cdn/plan.png", {"text": "a"}, ["https://cdn/plan.png"]),
        ("https://cdn/$file", {"other": "a.jpg"}, []),
        ("$image-url", {"image-url": "a.jpg"}, ["a.jpg"]),
    ],
)
def test_a_url_template_is_filled_from_task_data(value, data, expected_urls):
    config = create_config(f'<Image name="image" value="{value}"/>', BOXES_TAG)
    assert [source.url for source in config.get_sources(data)] == expected_urls
