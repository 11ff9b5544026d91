"""The Pascal VOC layouts and conventions of the challenge, CVAT, Roboflow and labelImg, and malformed files."""

import pytest

from boxloop_model.data.formats.names import Split
from boxloop_model.errors import BoxloopError
from support.dataset_files import get_boxes_by_name, read_directory, write_files

DOG = ("dog", 20, 30, 80, 70)


def format_object(name="dog", xyxy=(20, 30, 80, 70), content=""):
    box = "<bndbox><xmin>{}</xmin><ymin>{}</ymin><xmax>{}</xmax><ymax>{}</ymax></bndbox>".format(*xyxy)
    return f"<object>{content}<name>{name}</name>{box}</object>"


def format_annotation(*objects, file_name="a.png", size=(200, 100), database="Unknown"):
    return (
        f"<annotation><filename>{file_name}</filename><source><database>{database}</database></source>"
        f"<size><width>{size[0]}</width><height>{size[1]}</height></size>{''.join(objects)}</annotation>"
    )


def test_the_challenge_layout_has_splits_and_the_classes_of_the_label_map():
    files = {"labelmap.txt": "# label:color_rgb:parts:actions\nbackground:0,0,0::\nzebra:1,2,3::\ndog:4,5,6::\n"}
    for name in ("a", "day 2/a", "c"):
        files[f"Annotations/{name}.xml"] = format_annotation(format_object())
        files[f"JPEGImages/{name}.png"] = None
        files[f"SegmentationClass/{name}.png"] = None
    lists = {"Train": "a\r\nday 2/a\r\n", "test": "c\n", "trainval": "a\nc\n", "dog_train": "a -1\n"}
    write_files(files | {f"ImageSets/Main/{name}.txt": text for name, text in lists.items()})
    for path in ("set", "set/Annotations"):
        train_set = read_directory(path, Split.TRAIN)
        assert [label.name for label in train_set.labels] == ["zebra", "dog"]
        assert len({example.image.key for example in train_set.examples}) == 2
        assert get_boxes_by_name(read_directory(path, Split.TEST)) == {"c.png": [DOG]}


def test_the_roboflow_layout_has_a_directory_per_split():
    write_files(
        {"train/a.png": None, "train/a.xml": format_annotation(format_object()), "config.xml": "<View/>"}
        | {"valid/a.png": None, "valid/a.xml": format_annotation()}
    )
    assert get_boxes_by_name(read_directory(split=Split.TRAIN)) == {"a.png": [DOG]}
    dataset = read_directory(split=Split.VALIDATION)
    assert get_boxes_by_name(dataset) == {"a.png": []}
    assert "config.xml, whose root element" in dataset.exclusions.format_lines()[0]


def test_the_name_of_the_xml_file_precedes_the_stated_name():
    write_files(
        {"a.png": None, "a.xml": format_annotation(format_object(), file_name="b.png")}
        | {"b.png": None, "b.xml": format_annotation(file_name="a.png")}
        | {"c.png": None, "renamed.xml": format_annotation(format_object(), file_name="C:\\photos\\c.png")}
        | {"without-image.xml": format_annotation(format_object(), file_name="b.png")}
    )
    dataset = read_directory()
    assert get_boxes_by_name(dataset) == {"a.png": [DOG], "b.png": [], "c.png": [DOG]}
    assert dataset.exclusions.format_lines()[0].startswith("Left out: without-image.xml")


ROTATION = "<attributes><attribute><name>rotation</name><value>90.0</value></attribute></attributes>"
PART = format_object("head", (1, 2, 3, 4)).replace("object>", "part>")


@pytest.mark.parametrize(
    "content",
    [
        format_annotation(format_object(xyxy=(21, 31, 81, 71)), database="roboflow.ai"),
        format_annotation(format_object(xyxy=(21, 31, 80, 70)), database="The VOC2007 Database"),
        format_annotation(format_object("\n dog ", ("20.0", " 30 ", "8e1", 70.2))),
        format_annotation(format_object(xyxy=(30, 20, 70, 80), content=ROTATION)),
        format_annotation(format_object(content=f"<difficult>1</difficult>{PART}")),
        format_annotation(format_object(xyxy=(40, 60, 160, 140)), size=(400, 200)),
        format_annotation(format_object(), size=(0, "")),
        format_annotation(format_object()).encode("utf-16"),
    ],
)
def test_each_convention_gives_the_same_box(content):
    write_files({"a.png": None, "a.xml": content})
    assert get_boxes_by_name(read_directory()) == {"a.png": [DOG]}


def test_exclusions_are_counted():
    objects = [format_object(), format_object(""), format_object(xyxy=(5, 5, 5, 9)), format_object(xyxy=[""] * 4)]
    write_files(
        {"a.png": None, "a.xml": format_annotation(*objects), "b.png": None, "b.xml": format_annotation(size=(50, 50))}
    )
    dataset = read_directory()
    assert get_boxes_by_name(dataset) == {"a.png": [DOG]}
    *count_lines, image_line = dataset.exclusions.format_lines()
    assert [line.split()[2] for line in count_lines] == ["1"] * 3
    assert "is 200×100 as displayed, but the VOC file says 50×50" in image_line


@pytest.mark.parametrize(
    ("content", "cause"),
    [
        ("<annotation><object>", "a.xml cannot be read as XML"),
        ('<!DOCTYPE annotation [<!ENTITY name "dog">]><annotation>&name;</annotation>', "cannot be read as XML"),
        (format_annotation(format_object(xyxy=("20,5", 30, 80, 70))), "bndbox/xmin is '20,5'"),
        (format_annotation(format_object(), size=("nan", 1)), "size/width is 'nan'"),
        (format_annotation(), "has no labeled boxes"),
    ],
)
def test_a_malformed_file_is_refused_with_its_cause(content, cause):
    write_files({"a.png": None, "a.xml": content})
    with pytest.raises(BoxloopError, match=cause):
        read_directory()
