"""The YOLO layouts of Ultralytics, Roboflow, CVAT, Label Studio and labelImg, and malformed files."""

from pathlib import Path

import pytest

from boxloop_model.data.exclusions import ExclusionReason
from boxloop_model.data.formats.names import SCORING_SPLITS, Split
from boxloop_model.data.formats.reader import read_annotation_index
from boxloop_model.data.outlined_boxes import list_outlines
from boxloop_model.data.outlines import MAX_VERTEX_COUNT
from boxloop_model.errors import BoxloopError
from support.dataset_files import create_noise_image, get_boxes_by_name, read_directory, write_files
from support.images import encode_image

DOG_LINE = "1 0.25 0.5 0.3 0.4\n"
CAT_LINE = "0 0.5 0.5 1 1\n"
DOG = ("dog", 20, 30, 80, 70)
CAT = ("cat", 0, 0, 200, 100)
NAMES = "names: [cat, dog]\n"
CLASS_LIST = "cat\ndog\n"
# In each layout, both splits have an image of the same name.
ULTRALYTICS = {"images/train/a.png": None, "labels/train/a.txt": DOG_LINE}
ULTRALYTICS |= {"images/val/a.png": None, "labels/val/a.txt": CAT_LINE}
ROBOFLOW = {"train/images/a.png": None, "train/labels/a.txt": DOG_LINE, "README.roboflow.txt": "Exported"}
ROBOFLOW |= {"valid/images/a.png": None, "valid/labels/a.txt": CAT_LINE}
DARKNET = {"obj_train_data/a.png": None, "obj_train_data/a.txt": DOG_LINE, "train.txt": "data/obj_train_data/a.png"}
DARKNET |= {"obj_valid_data/a.png": None, "obj_valid_data/a.txt": CAT_LINE, "valid.txt": "data/obj_valid_data/a.png"}
LAYOUTS = {
    "ultralytics": ULTRALYTICS
    | {"data.yaml": "path: ../datasets/pets\ntrain: images/train\nval: [images/val]\ntest:\nnames:\n 1: dog\n 0: cat"},
    "roboflow": ROBOFLOW
    | {"data.yaml": f"train: ../train/images\nval: ../valid/images\ntest: ../test/images\nnc: 2\n{NAMES}"},
    "another machine": ROBOFLOW | {"pets.yml": f"train: C:\\pets\\train\\images\nval: /old/pets/valid/images\n{NAMES}"},
    "cvat": ULTRALYTICS
    | {"data.yaml": f"path: .\nTrain: Train.txt\nValidation: Validation.txt\n{NAMES}"}
    | {"Train.txt": "data/images/train/a.png\r\n", "Validation.txt": "./images/val/a.png\n\n"},
    "darknet": DARKNET
    | {"obj.data": "classes = 2\ntrain = data/train.txt\nvalid = data/valid.txt\nnames = data/obj.names\n"}
    | {"obj.names": CLASS_LIST},
    "split directories": ROBOFLOW | {"data.yaml": f"train: train\nval: valid\n{NAMES}"},
    "class list": ULTRALYTICS | {"classes.txt": CLASS_LIST},
}


def write_single_image(label_text, config=NAMES):
    write_files({"data.yaml": config, "images/a.png": None, "labels/a.txt": label_text})


@pytest.mark.parametrize("layout", LAYOUTS)
def test_each_split_has_its_own_image_and_boxes(layout):
    write_files(LAYOUTS[layout])
    train_set = read_directory(split=Split.TRAIN)
    scoring_set = read_directory(split=read_annotation_index(Path("set")).find_split(SCORING_SPLITS))
    assert [label.name for label in train_set.labels] == ["cat", "dog"]
    assert get_boxes_by_name(train_set) == {"a.png": [DOG]}
    assert get_boxes_by_name(scoring_set) == {"a.png": [CAT]}
    assert train_set.examples[0].image.key != scoring_set.examples[0].image.key
    assert train_set.exclusions.format_lines()[-1] == "Read the split train: 1 of 2 images."
    assert len(read_directory().examples) == 2
    with pytest.raises(BoxloopError, match="Give one of train, val, all as --split"):
        read_directory(split=Split.TEST)


@pytest.mark.parametrize(
    ("layout", "path", "image_directory"),
    [
        ("ultralytics", "set/labels/val", None),
        ("ultralytics", "set/labels/val", "set/images/val"),
        ("roboflow", "set/valid", None),
        ("roboflow", "set/valid/labels", "set/valid/images"),
    ],
)
def test_the_directory_of_one_split_takes_its_classes_from_above(layout, path, image_directory):
    write_files(LAYOUTS[layout])
    dataset = read_directory(path, image_directory=image_directory)
    assert get_boxes_by_name(dataset) == {"a.png": [CAT]}
    assert dataset.examples[0].image.key == read_directory(split=Split.VALIDATION).examples[0].image.key


def test_an_image_without_a_label_file_is_a_negative_only_in_a_split():
    write_files({"classes.txt": CLASS_LIST, "a.png": None, "a.txt": DOG_LINE, "b.png": None, "._a.txt": b"\xff"})
    assert get_boxes_by_name(read_directory()) == {"a.png": [DOG]}
    write_files({"data.yaml": f"train: .\n{NAMES}"})
    dataset = read_directory()
    assert get_boxes_by_name(dataset) == {"a.png": [DOG], "b.png": []}
    assert dataset.exclusions.format_lines() == ["1 images have no label file, and count as images without objects."]


def test_an_export_without_images_finds_them_in_the_image_directory():
    write_files({name: content for name, content in LAYOUTS["cvat"].items() if content})
    write_files({"train/a.png": None, "val/a.png": None}, "photos")
    assert get_boxes_by_name(read_directory(split=Split.TRAIN, image_directory="photos")) == {"a.png": [DOG]}
    with pytest.raises(BoxloopError, match="2 of the 2 images"):
        read_directory()


def test_a_label_studio_export_without_images_finds_the_originals_of_its_uploads():
    write_files({"classes.txt": CLASS_LIST, "labels/bd4e237f-yard_2.txt": DOG_LINE})
    write_files({"yard (2).png": None}, "photos")
    assert get_boxes_by_name(read_directory(image_directory="photos")) == {"yard (2).png": [DOG]}


def test_a_missing_image_is_reported_and_not_replaced_by_that_of_another_split():
    write_files({name: content for name, content in LAYOUTS["ultralytics"].items() if name != "images/val/a.png"})
    dataset = read_directory()
    assert get_boxes_by_name(dataset) == {"a.png": [DOG]}
    assert dataset.exclusions.format_lines()[0].startswith("Left out: labels/val/a.txt: ")


@pytest.mark.parametrize(
    "line",
    [
        "\ufeff1.0\t2.5e-1  0.5 0.3 0.4 \r\n\r\n",
        "1 0.25 0.5 0.3 0.4 0.87",  # a confidence
        "1 0.25 0.5 0.3 0.4 17",  # a track id
        "1 0.1 0.3 0.4 0.5 0.2 0.7",  # a triangle
        "1 0.1 0.5 0.2 0.3 0.4 0.5 0.3 0.7",  # an oriented box
        "1 0.1 0.5 0.2 0.3 0.4 0.5 0.3 0.7 17",
    ],
)
def test_each_form_of_a_line_gives_its_extent(line):
    write_single_image(line)
    assert get_boxes_by_name(read_directory()) == {"a.png": [DOG]}


def test_keypoints_are_ignored():
    write_single_image("1 0.25 0.5 0.3 0.4 0.9 0.9 2 0 0 0", NAMES + "kpt_shape: [2, 3]")
    assert get_boxes_by_name(read_directory()) == {"a.png": [DOG]}


def test_boxes_are_clipped_to_the_displayed_image():
    write_single_image("0 0.5 0.5 1.1 1.1\n0 0.5 0.5 0 0.1")
    write_files({"images/a.png": encode_image(create_noise_image(0), "JPEG", orientation=6)})
    dataset = read_directory()
    assert get_boxes_by_name(dataset) == {"a.png": [("cat", 0, 0, 100, 200)]}
    assert dataset.exclusions.format_lines() == ["Left out 1 boxes without an area inside the image."]


@pytest.mark.parametrize(
    ("config", "names"), [("names: [no, 007, 1.10]", ["no", "007", "1.10"]), ("nc: 2", ["class_0", "class_1"])]
)
def test_class_names_stay_text(config, names):
    write_single_image(DOG_LINE, config)
    assert [label.name for label in read_directory().labels] == names


@pytest.mark.parametrize(
    ("files", "cause"),
    [
        ({"labels/a.txt": f"{DOG_LINE}1 50 50 60 40"}, "a.txt, line 2.*from 0 to 1"),
        ({"labels/a.txt": "1 nan 0.5 0.3 0.4"}, "from 0 to 1"),
        ({"labels/a.txt": "1 0,25 0,5 0,3 0,4"}, "decimal points"),
        ({"labels/a.txt": "1 0.25 0.5"}, "too few values"),
        ({"labels/a.txt": "2 0.25 0.5 0.3 0.4"}, "class 2 is not among the 2 class names"),
        ({"labels/a.txt": "0.5 0.25 0.5 0.3 0.4"}, "class 0.5 is not among"),
        ({"labels/a.txt": DOG_LINE.encode("utf-16")}, "not UTF-8"),
        ({"labels/a.txt": bytes(10_000_001)}, "the limit is 10,000,000"),
        ({"data.yaml": "names: [cat"}, "cannot be read as a YOLO data set"),
        ({"data.yaml": "names: " + "[" * 600}, "cannot be read as a YOLO data set"),
        ({"data.yaml": "names: [[cat]]"}, "cannot be read as a YOLO data set"),
        ({"data.yaml": "train: images"}, "lists no classes"),
        ({"data.yaml": f"nc: 3\n{NAMES}"}, "2 names, but nc is 3"),
        ({"data.yaml": f"train: ../train/images\n{NAMES}"}, "for the split train, which does not exist"),
        ({"data.yaml": f"train: list.txt\n{NAMES}", "list.txt": "Images"}, "line 1 is not the path of an image"),
    ],
)
def test_a_malformed_file_is_refused_with_its_cause(files, cause):
    write_single_image(DOG_LINE)
    write_files(files)
    with pytest.raises(BoxloopError, match=cause):
        read_directory()


@pytest.mark.parametrize(
    ("files", "cause"),
    [
        ({}, "neither a YOLO data set"),
        ({"classes.txt": "cat\n\ndog"}, "line 2 is blank"),
        ({"a.yaml": NAMES, "b.yaml": NAMES}, "could both name the classes"),
    ],
)
def test_missing_or_ambiguous_class_names_are_refused(files, cause):
    write_files({"images/a.png": None, "labels/a.txt": DOG_LINE} | files)
    with pytest.raises(BoxloopError, match=cause):
        read_directory()


def test_outlines_stay_with_their_boxes_when_other_objects_are_excluded():
    oversized_line = "0" + " 0.1 0.2 0.3 0.4" * MAX_VERTEX_COUNT + "\n"
    write_single_image(f"{oversized_line}0 0.5 0.5 0.5 0.5 0.5 0.5\n{DOG_LINE}0 0 0 0.5 0 0 1 0.93\n")
    dataset = read_annotation_index(Path("set")).read_dataset(Split.ALL, with_outlines=True)
    [example] = dataset.examples
    dog_outline, triangle = list_outlines(example.boxes)
    assert dog_outline is None
    assert triangle.to_pixels(example.image.size).tolist() == [[0, 0], [100, 0], [0, 100]]
    assert dataset.exclusions.counts == {ExclusionReason.MALFORMED_OUTLINE: 1, ExclusionReason.NO_AREA: 1}
