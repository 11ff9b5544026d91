"""COCO files as other tools write them."""

import json
import random
from pathlib import Path

import numpy as np
import pytest
from PIL import Image

from boxloop_model.data import dataset as dataset_module
from boxloop_model.data.coco import read_coco_dataset
from boxloop_model.data.exclusions import ExclusionReason
from boxloop_model.errors import BoxloopError
from boxloop_model.utils import json_files
from support.image_files import write_image
from support.images import encode_image

DEFAULT_ANNOTATION = {"image_id": 0, "category_id": 1, "bbox": [10, 20, 30, 40]}
LABEL_STUDIO_INFO = {"contributor": "Label Studio"}


def read_coco_file(annotations=({},), images=({},), **fields):
    """Write and read a COCO file. Each entry of `annotations` and `images` overrides default fields."""
    content = {
        "images": [{"id": index, "file_name": f"{index}.png"} | image for index, image in enumerate(images)],
        "categories": [{"id": 1, "name": "crate"}],
        "annotations": [DEFAULT_ANNOTATION | annotation for annotation in annotations],
    }
    Path("labels.json").write_text(json.dumps(content | fields))
    return read_coco_dataset(Path("labels.json"), Path("images"))


@pytest.mark.parametrize(
    ("categories", "expected"),
    [
        ([(0, "signs", "none"), (1, "intact", "signs"), (2, "bent", "signs")], ["intact", "bent"]),
        ([(0, "signs", "none"), (2, "bent", "signs"), (1, "signs", "signs")], ["bent", "signs"]),
        ([(1, "signs", "none"), (2, "bent", "signs")], ["signs", "bent"]),
        ([(0, "unused", "none"), (1, "intact", "none")], ["unused", "intact"]),
        ([(0, "person", "person"), (1, "car", "vehicle")], ["person", "car"]),
    ],
)
def test_only_a_root_category_without_boxes_is_no_class(categories, expected):
    write_image("images/0.png")
    entries = [dict(zip(("id", "name", "supercategory"), values, strict=True)) for values in categories]
    assert [label.name for label in read_coco_file(categories=entries).labels] == expected


def test_rotated_box_is_read_as_its_extent():
    write_image("images/0.png", (400, 400))
    rng = random.Random(0)
    angles = [90, *(rng.uniform(-360, 360) for _ in range(20))]
    dataset = read_coco_file([{"bbox": [120, 190, 160, 20], "attributes": {"rotation": angle}} for angle in angles])
    cos = np.abs(np.cos(np.radians(angles)))
    sin = np.abs(np.sin(np.radians(angles)))
    half_sizes = np.stack([80 * cos + 10 * sin, 80 * sin + 10 * cos], axis=1)
    expected = np.hstack([200 - half_sizes, 200 + half_sizes])
    assert dataset.examples[0].boxes.xyxy_px == pytest.approx(expected, abs=0.01)


@pytest.mark.parametrize("bbox", [None, [], [0, 0, 0, 0]])
def test_annotation_without_a_bbox_is_read_by_its_polygons_or_counted(bbox):
    write_image("images/0.png")
    dataset = read_coco_file(
        [
            {"bbox": bbox, "segmentation": [[120, 20, 150, 30, 130, 50], [170, 70, 180, 80, 160, 80]]},
            {"bbox": bbox, "segmentation": {"counts": "abc", "size": [100, 200]}},
            {"iscrowd": 1},
            {"bbox": [300, 0, 5, 5]},
        ]
    )
    assert dataset.examples[0].boxes.xyxy_px.tolist() == [[120, 20, 180, 80]]
    reasons = (ExclusionReason.NO_EXTENT, ExclusionReason.CROWD, ExclusionReason.NO_AREA)
    assert dataset.exclusions.counts == dict.fromkeys(reasons, 1)


def test_size_without_the_exif_orientation_is_accepted_only_from_label_studio():
    write_image("images/0.png", orientation=6)
    annotations = [{"bbox": [40, 20, 40, 60]}]
    images = [{"width": 200, "height": 100}]
    (example,) = read_coco_file(annotations, images, info=LABEL_STUDIO_INFO).examples
    assert (example.image.size, example.boxes.xyxy_px.tolist()) == ((100, 200), [[40, 20, 80, 80]])
    with pytest.raises(BoxloopError, match="use its JSON export"):
        read_coco_file(annotations, images)


@pytest.mark.parametrize(("image_count", "tolerated_count"), [(2, 1), (19, 1), (20, 2)])
def test_at_most_a_tenth_of_the_images_or_one_may_be_unreadable(image_count, tolerated_count):
    for index in range(tolerated_count, image_count):
        write_image(f"images/{index}.png")
    truncated = encode_image(Image.effect_noise((99, 99), 50), "JPEG")[:2000]
    Path("images/0.png").write_bytes(truncated)
    dataset = read_coco_file(images=[{}] * image_count)
    assert len(dataset.examples) == image_count - tolerated_count
    assert len(dataset.exclusions.image_errors) == tolerated_count
    assert "0.png: the image is damaged" in dataset.exclusions.format_lines()[-1]

    Path(f"images/{image_count - 1}.png").write_bytes(truncated)
    with pytest.raises(BoxloopError, match=f"{tolerated_count + 1} of the {image_count} images"):
        read_coco_file(images=[{}] * image_count)


def test_file_above_the_size_limit_is_rejected_before_reading():
    with Path("labels.json").open("wb") as file:
        file.truncate(json_files.MAX_FILE_BYTES + 1)
    with pytest.raises(BoxloopError, match="600,000,001 bytes"):
        read_coco_dataset(Path("labels.json"), Path())


@pytest.mark.parametrize(
    ("module", "limit_name", "cause"),
    [
        (json_files, "MAX_OBJECT_COUNT", "6 JSON objects"),
        (dataset_module, "MAX_IMAGE_COUNT", "2 images"),
        (dataset_module, "MAX_SCORE_COUNT", "2 boxes times classes"),
    ],
)
def test_each_count_limit_is_enforced(monkeypatch, module, limit_name, cause):
    monkeypatch.setattr(module, limit_name, 1)
    with pytest.raises(BoxloopError, match=f"{cause}, and the limit is 1"):
        read_coco_file([{}, {}], [{}, {}])


@pytest.fixture
def coco(tmp_path):
    (tmp_path / "sub").mkdir()
    Image.new("RGB", (200, 100)).save(tmp_path / "sub" / "é.JPG")
    return {
        "images": [{"id": 7, "file_name": "sub/é.JPG", "width": 200, "height": 100}],
        "categories": [{"id": 3, "name": "chèvre"}, {"id": 90, "name": "b"}],
        "annotations": [{"image_id": 7, "category_id": 90, "bbox": [10, 20, 30, 40]}],
    }


def double_coordinate_size(coco):
    coco["images"][0].update(width=400, height=200)
    coco["annotations"][0].update(bbox=[20, 40, 60, 80])


def write_and_read_coco(tmp_path, coco, encoding="utf-8"):
    (tmp_path / "labels.json").write_text(json.dumps(coco, indent=1, ensure_ascii=False), encoding, newline="\r\n")
    return read_coco_dataset(tmp_path / "labels.json", tmp_path)


@pytest.mark.parametrize(
    "change",
    [
        lambda coco: None,
        lambda coco: coco["images"][0].update(file_name="sub\\é.JPG"),
        lambda coco: coco["annotations"][0].update(image_id="7", category_id="90"),
        lambda coco: coco["images"][0].update(width=None),
        lambda coco: coco["images"][0].update(id=7.0, width=200.0, height="100"),
        lambda coco: coco["annotations"][0].update(iscrowd=0.0, attributes={"rotation": None}),
        lambda coco: coco["annotations"][0].update(iscrowd="false"),
        lambda coco: coco["annotations"].append(coco["annotations"][0] | {"attributes": {"rotation": float("nan")}}),
        lambda coco: coco["annotations"][0].update(area=float("nan"), note='NaN, "Infinity"', limit=float("-inf")),
        lambda coco: coco["annotations"][0].update(bbox=["10", "20", "30.0", "40"], iscrowd=None, attributes=[1]),
        double_coordinate_size,
        lambda coco: coco["annotations"].append({"image_id": 7, "category_id": 3, "bbox": [5, 5, 0, 9]}),
        lambda coco: coco["annotations"].append({"image_id": 7, "category_id": 3, "bbox": [5, 5, 9, 9], "iscrowd": 1}),
    ],
)
@pytest.mark.parametrize("encoding", ["utf-8", "utf-8-sig"])
def test_format_variants_give_the_same_dataset(tmp_path, coco, change, encoding):
    change(coco)
    dataset = write_and_read_coco(tmp_path, coco, encoding)
    assert [label.name for label in dataset.labels] == ["chèvre", "b"]
    assert dataset.examples[0].boxes.xyxy_px.tolist() == [[10, 20, 40, 60]]
    assert dataset.examples[0].boxes.classes.tolist() == [1]
    assert dataset.exclusions.counts.total() == len(coco["annotations"]) - 1


@pytest.mark.parametrize(
    ("change", "cause"),
    [
        (lambda coco: coco.pop("images"), "missing required field `images`"),
        (lambda coco: coco["annotations"][0].update(image_id=8), "names image 8"),
        (lambda coco: coco["annotations"][0].update(bbox=[1, 2, 3]), r"annotations\.0\.bbox"),
        (lambda coco: coco["annotations"][0].update(bbox=[1, 2, 3, 4, 5]), r"annotations\.0\.bbox"),
        (lambda coco: coco["annotations"][0].update(bbox=[1, 2, 3, float("nan")]), r"annotations\[0\]\.bbox"),
        (lambda coco: coco["images"].append(coco["images"][0]), "image id 7 twice"),
        (lambda coco: coco["images"][0].update(file_name="gone.jpg"), "no file that matches 'gone.jpg'"),
        (lambda coco: coco["images"][0].update(width=100, height=200), "200×100 as displayed, but .* says 100×200"),
    ],
)
def test_invalid_file_error_names_the_cause(tmp_path, coco, change, cause):
    change(coco)
    with pytest.raises(BoxloopError, match=cause):
        write_and_read_coco(tmp_path, coco)
