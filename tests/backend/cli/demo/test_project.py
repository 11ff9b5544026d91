"""The demo's label config."""

from pathlib import Path

from boxloop.cli.demo.project import create_label_config
from boxloop.cli.demo.samples import SHAPES
from boxloop.label_studio.label_config import parse_config


def test_the_example_config_equals_the_demo_config():
    example = (Path(__file__).parents[4] / "label_config.xml").read_text()
    assert parse_config("\ufeff" + example.replace("\n", "\r\n")) == parse_config(create_label_config(SHAPES))


def test_label_names_are_escaped():
    names = ['a"/><Label value="b', "x & <y>"]
    assert [label.name for label in parse_config(create_label_config(names)).labels] == names
