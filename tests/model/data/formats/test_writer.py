"""Random data sets keep their classes, boxes and pixels when they are written as YOLO or VOC and read again."""

from pathlib import Path

import numpy as np
import pytest
import yaml
from PIL import Image

from boxloop_model.data.boxes import Boxes
from boxloop_model.data.dataset import Label, LabeledImage
from boxloop_model.data.formats.names import DatasetFormat, Split
from boxloop_model.data.formats.reader import read_annotation_index
from boxloop_model.data.formats.writer import DIRECTORY_WRITERS, OutputImage, write_voc_dataset, write_yolo_dataset
from boxloop_model.data.images import LazyImage, list_image_files
from boxloop_model.data.near_duplicates import compute_signatures
from boxloop_model.data.outlined_boxes import attach_outlines, rasterize_object
from boxloop_model.data.outlines import Polygon, compute_mask_iou
from boxloop_model.data.shapes import Shape
from boxloop_model.errors import BoxloopError
from support.dataset_files import create_noise_image, read_directory
from support.images import create_random_boxes, encode_image

CLASS_NAMES = ["no", "007", "a: b", "<b>&amp;", "猫", "*x", 'it\'s "x"', "[x]", "null", "$x$", "two words"]
FILE_NAMES = ["a.jpg", "a.png", "A.jpg", "a-2.jpg", "images/a.jpg", "../../a.jpg", "/tmp/b.c.jpg", ".d/.e.jpg"]
FILE_NAMES += ["f\n<g>.jpg", " é .jpg", "labels/a.jpg", "h" * 300 + ".jpg", "classes.txt.jpg", "readme.jpg"]
ENCODINGS = [("JPEG", None), ("PNG", None), ("JPEG", 6), ("PNG", 8), ("WEBP", None), ("GIF", None), ("TIFF", None)]
TOLERANCES_PX = {DatasetFormat.YOLO: 0.001, DatasetFormat.VOC: 0.5}


def create_output_image(file_name, content, boxes=None, is_predicted=False):
    boxes = Boxes.from_classes([[10, 10, 30, 30]], [0], 1) if boxes is None else boxes
    return OutputImage(file_name, LabeledImage(LazyImage.from_bytes(content), boxes), lambda: content, is_predicted)


@pytest.mark.parametrize("dataset_format", DIRECTORY_WRITERS)
@pytest.mark.parametrize("seed", range(4))
def test_a_random_data_set_is_read_back(dataset_format, seed):
    rng = np.random.default_rng(seed)
    labels = [Label(str(name)) for name in rng.permutation(CLASS_NAMES)[: rng.integers(2, len(CLASS_NAMES))]]
    images = []
    for index, file_name in enumerate(FILE_NAMES):
        pixels = create_noise_image([seed, index], rng.integers(40, 120, 2).tolist())
        content = encode_image(pixels, *ENCODINGS[rng.integers(len(ENCODINGS))])
        boxes = create_random_boxes(rng, rng.integers(0, 6), len(labels), LazyImage.from_bytes(content).size)
        images.append(create_output_image(file_name, content, boxes))

    DIRECTORY_WRITERS[dataset_format](Path("parent/out"), labels, images)
    Path("parent/out").rename("set")
    assert not any(Path("parent").iterdir())
    dataset = read_directory()
    assert dataset.labels == labels
    assert dataset.exclusions.format_lines() == []
    expected_signatures = compute_signatures([image.example.image for image in images])
    similarities = expected_signatures @ compute_signatures([example.image for example in dataset.examples]).T
    assert similarities.shape == (len(images), len(images))
    assert similarities.max(axis=1).min() > 0.99
    for image, index in zip(images, similarities.argmax(axis=1), strict=True):
        actual = dataset.examples[index]
        assert actual.image.size == image.example.image.size
        assert actual.boxes.classes.tolist() == image.example.boxes.classes.tolist()
        assert actual.boxes.xyxy_px == pytest.approx(image.example.boxes.xyxy_px, abs=TOLERANCES_PX[dataset_format])
    assert [len(read_directory(split=split).examples) for split in (Split.TRAIN, Split.VALIDATION)] == [11, 3]
    for path in list_image_files(Path("set")):
        with Image.open(path) as written:
            assert written.format in ("JPEG", "PNG")
            assert not written.getexif()


@pytest.mark.parametrize("dataset_format", DIRECTORY_WRITERS)
def test_predicted_images_are_marked_and_stay_out_of_the_validation_split(dataset_format):
    images = [create_output_image(f"{seed}.png", encode_image(create_noise_image(seed))) for seed in range(5)]
    for seed in range(8):
        content = encode_image(create_noise_image(seed), "JPEG")
        images.append(create_output_image(f"predicted-{seed}.jpg", content, is_predicted=True))
    messages = DIRECTORY_WRITERS[dataset_format](Path("set"), [Label("dog")], images)
    assert messages == [
        "Split into 11 training and 1 validation images.",
        "Left out 1 model-labelled near-duplicates of validation images.",
    ]
    assert read_directory().exclusions.notices[0].startswith("7 images are model-labelled")
    (held_out,) = read_directory(split=Split.VALIDATION).examples
    if dataset_format == DatasetFormat.YOLO:
        marked_paths = map(Path, Path("set/model-labelled.txt").read_text().splitlines())
    else:
        marked_paths = [path for path in Path("set/Annotations").iterdir() if "Model-labelled" in path.read_text()]
    assert {path.stem for path in marked_paths} == {
        f"predicted-{seed}" for seed in range(8) if held_out.name != f"{seed}.png"
    }


def test_a_single_image_is_also_the_validation_split_that_ultralytics_requires():
    content = encode_image(create_noise_image(0))
    messages = write_yolo_dataset(Path("set"), [Label("no")], [create_output_image("a.png", content)])
    config = yaml.safe_load(Path("set/data.yaml").read_text())
    assert config == {"train": "images/train", "val": "images/train", "names": {0: "no"}}
    assert "names the training images" in messages[-1]
    assert Path("set/labels/train/a.txt").read_text() == "0 0.100000 0.200000 0.100000 0.200000\n"
    assert Path("set/images/train/a.png").read_bytes() == content


def test_voc_keeps_a_box_smaller_than_a_pixel_and_refuses_control_characters():
    boxes = Boxes.from_classes([[199.6, 5.1, 200, 5.3]], [0], 1)
    images = [create_output_image("a.png", encode_image(create_noise_image(0)), boxes)]
    with pytest.raises(BoxloopError, match="XML cannot hold the class name"):
        write_voc_dataset(Path("set"), [Label("a\x00")], images)
    write_voc_dataset(Path("set"), [Label("dog")], images)
    assert read_directory().examples[0].boxes.xyxy_px.tolist() == [[199, 5, 200, 6]]


@pytest.mark.parametrize("shape", [Shape.ROTATED, Shape.POLYGON, Shape.MASK])
def test_yolo_has_vertices_for_every_object_once_a_class_has_outlines(shape):
    size = (200, 100)
    diamond = Polygon.from_pixels([[100, 10], [140, 50], [100, 90], [60, 50]], size, Shape.ROTATED)
    outline = diamond.to_mask(size) if shape == Shape.MASK else diamond
    boxes = attach_outlines(Boxes.from_classes([[60, 10, 140, 90], [0, 0, 20, 30]], [0, 1], 2), [outline, None], size)
    image = create_output_image("a.png", encode_image(create_noise_image([0], size)), boxes)
    write_yolo_dataset(Path("set"), [Label("diamond", shape=shape), Label("box")], [image])

    diamond_row, box_row = (
        np.array(line.split(), float) for line in Path("set/labels/train/a.txt").read_text().splitlines()
    )
    assert box_row.tolist() == [1, 0, 0, 0.1, 0, 0.1, 0.3, 0, 0.3]
    written = Polygon(diamond_row[1:].reshape(-1, 2))
    assert compute_mask_iou(written.to_mask(size), diamond.to_mask(size)) > 0.95
    assert shape == Shape.MASK or written.points_normalized == pytest.approx(diamond.points_normalized)
    assert read_directory().examples[0].boxes.xyxy_px == pytest.approx(boxes.xyxy_px, abs=1.5)
    [example] = read_annotation_index(Path("set")).read_dataset(Split.ALL, with_outlines=True).examples
    assert compute_mask_iou(rasterize_object(example.boxes, 0, size), diamond.to_mask(size)) > 0.95
