"""Reading Label Studio's JSON export: its encoding, its images and its classes."""

import base64
import json
from pathlib import Path

import pytest

from boxloop.cli.demo.samples import SAMPLE_SIZE, SHAPES, generate_sample_image
from boxloop.label_studio.export_reader import is_export, read_export
from boxloop.label_studio.label_config import parse_config
from boxloop_model.data.images import compute_content_hash
from boxloop_model.errors import BoxloopError
from support.image_files import write_image
from support.images import create_shapes_png
from support.label_studio import to_regions

GEOMETRY = {"x": 10, "y": 20, "width": 30, "height": 40}
EXPECTED_XYXY = [20, 20, 80, 60]


def create_result(result_type="rectanglelabels", labels=("crate",), control="label", size=(200, 100), **fields):
    result = {"id": "r1", "from_name": control, "to_name": "image", "type": result_type}
    sizes = {"original_width": size[0], "original_height": size[1]}
    return result | sizes | {"value": GEOMETRY | {result_type: list(labels)}} | fields


def create_task(data="a.png", *results):
    annotations = [{"result": list(results) or [create_result()]}]
    return {"data": data if isinstance(data, dict) else {"image": data}, "annotations": annotations}


def read_tasks(*tasks, config=None):
    Path("export.json").write_text(json.dumps([{"id": task_id} | task for task_id, task in enumerate(tasks, 1)]))
    return read_export(Path("export.json"), Path("images"), config=config)


def list_class_names(dataset):
    return [dataset.labels[index].name for example in dataset.examples for index in example.boxes.classes]


@pytest.fixture(autouse=True)
def image_content(isolate_environment):
    return write_image("images/a.png")


@pytest.fixture
def windows_export():
    """An export with a BOM and CRLF line ends, of three labeled tasks and a skipped one."""
    tasks = []
    for seed in range(4):
        Path(f"images/é{seed}.PNG").write_bytes(create_shapes_png(seed))
        regions = to_regions(generate_sample_image(seed).boxes, SHAPES, SAMPLE_SIZE, "bbox", "pic")
        annotations = [
            {"id": 1, "result": regions, "was_cancelled": seed == 3},
            {"id": 2, "result": [], "was_cancelled": True},
        ]
        data = {"photo": f"/data/upload/1/0123abcd-é{seed}.PNG", "note": "a"}
        tasks.append({"id": str(seed), "data": data, "annotations": annotations})
    path = Path("export.json")
    path.write_text(json.dumps(tasks, indent=1, ensure_ascii=False), "utf-8-sig", newline="\r\n")
    return path


def test_an_export_with_a_bom_and_crlf_is_read(windows_export):
    assert is_export(windows_export)
    dataset = read_export(windows_export, Path("images"))
    assert len(dataset.examples) == 3
    for seed, example in enumerate(dataset.examples):
        expected = generate_sample_image(seed).boxes
        assert example.boxes.xyxy_px == pytest.approx(expected.xyxy_px, abs=0.01)
        class_names = [dataset.labels[index].name for index in example.boxes.classes]
        assert class_names == [SHAPES[index] for index in expected.classes]


def test_a_missing_image_is_excluded_unless_most_are_missing(windows_export):
    Path("images/é1.PNG").unlink()
    (image_error,) = read_export(windows_export, Path("images")).exclusions.image_errors
    assert image_error.startswith("task 1: ")
    assert image_error.endswith("check --images")
    Path("images/é2.PNG").unlink()
    with pytest.raises(BoxloopError, match="2 of the 3 images"):
        read_export(windows_export, Path("images"))


def test_a_json_min_export_is_refused():
    with pytest.raises(BoxloopError, match="not JSON-MIN"):
        read_tasks({"image": "a.png", "label": []})


@pytest.mark.parametrize("time_field", ["created_at", "updated_at"])
def test_the_author_and_the_time_of_an_annotation_are_used_for_selection(time_field):
    task = create_task()
    task["annotations"] = [
        {"completed_by": 1, time_field: "2027-01-02T10:00:00Z", "result": [create_result(labels=["newer"])]},
        {"completed_by": 1, time_field: "2027-01-01T10:00:00Z", "result": [create_result(labels=["older"])]},
    ]
    assert list_class_names(read_tasks(task)) == ["newer"]


def test_uploads_with_one_name_are_distinguished_by_their_size(image_content):
    tasks = [
        create_task("/data/upload/1/0a1b2c3d-a.png"),
        create_task("/data/upload/1/4e5f6a7b-a.png", create_result(size=("100", 200.0))),
    ]
    dataset = read_tasks(*tasks)
    assert [example.image.key for example in dataset.examples] == [compute_content_hash(image_content)]
    assert [error[:7] for error in dataset.exclusions.image_errors] == ["task 2:"]

    portrait = write_image("images/second-card/a.png", (100, 200))
    keys = [example.image.key for example in read_tasks(*tasks).examples]
    assert keys == [compute_content_hash(image_content), compute_content_hash(portrait)]


def test_an_inexact_match_with_another_aspect_ratio_is_an_error():
    with pytest.raises(BoxloopError, match="200×100, but the task was annotated on an image of 100×200"):
        read_tasks(create_task("https://host/a.png", create_result(size=(100, 200))))


def test_buckets_are_distinguished_by_their_directories():
    contents = [write_image(f"images/{bucket}/a.png") for bucket in ("first", "second")]
    dataset = read_tasks(create_task("s3://first/a.png"), create_task("s3://second/a.png"))
    assert [example.image.key for example in dataset.examples] == [
        compute_content_hash(content) for content in contents
    ]


@pytest.mark.parametrize(
    "data",
    [
        {"photo": "data:image/png;base64,CONTENT", "note": "text"},
        {"photo": "https://host/photos/a?signature=1", "note": "text"},
        {"scan": {"file": "a.png"}, "page": "https://host/page"},
        {"image": "a.png", "thumbnail": "b.png", "weight": float("nan")},
        {"$undefined$": "upload/1/0a1b2c3d-a.png"},
        {"my photos": ["a.png"]},
    ],
)
def test_the_image_field_is_found(data, image_content):
    data = json.loads(json.dumps(data).replace("CONTENT", base64.b64encode(image_content).decode().rstrip("=")))
    (example,) = read_tasks(create_task(data)).examples
    assert (example.image.key, example.boxes.xyxy_px.tolist()) == (compute_content_hash(image_content), [EXPECTED_XYXY])


@pytest.mark.parametrize("url", ["data:image/png;base64,A", "data:", "http://[", "/tasks/1/resolve/?fileuri=é", None])
def test_an_invalid_address_excludes_only_its_task(url):
    dataset = read_tasks(create_task(), create_task(url))
    assert (len(dataset.examples), [error[:7] for error in dataset.exclusions.image_errors]) == (1, ["task 2:"])


def test_two_choices_controls_need_the_label_config():
    box = create_result("rectangle", control="box")
    kind = create_result("choices", ["crate"], "kind")
    hidden = create_result("choices", ["partly"], "hidden")
    tasks = [create_task("a.png", box, kind, hidden), create_task("a.png", box, hidden, kind)]
    with pytest.raises(BoxloopError, match=r"'hidden' and 'kind' names the class.*--label-config"):
        read_tasks(*tasks)
    config = parse_config(
        """<View><Image name="image" value="$image"/><Rectangle name="box" toName="image"/>
        <Choices name="kind" toName="image" perRegion="true"><Choice value="crate"/></Choices>
        <Choices name="hidden" toName="image" perRegion="true"><Choice value="partly"/></Choices></View>"""
    )
    assert list_class_names(read_tasks(*tasks, config=config)) == ["crate", "crate"]


@pytest.mark.parametrize(
    ("results", "expected"),
    [
        ([("rectangle", [], "box")], "box"),
        ([("rectanglelabels", ["$5/kg"], "label"), ("choices", ["partly"], "hidden")], "$5/kg"),
        ([("rectangle", [], "box"), ("choices", ["partly"], "hidden"), ("labels", ["crate"], "kind")], "crate"),
        ([("labels", ["crate"], "kind")], "crate"),
        ([("rectangle", [], "box"), ("choices", ["a/b"], "kind")], "a/b"),
        ([("rectangle", [], "box"), ("choices", [["cargo", "crate"]], "kind")], "crate"),
        ([("rectangle", [], "box"), ("taxonomy", [["cargo", "crate"]], "kind")], "crate"),
    ],
)
def test_the_control_that_names_the_class_is_inferred(results, expected):
    dataset = read_tasks(create_task("a.png", *(create_result(*result) for result in results)))
    assert [label.name for label in dataset.labels] == list_class_names(dataset) == [expected]


def test_a_polygon_with_a_box_label_is_read_as_its_extent():
    value = {"points": [[50, 10], [60, 10], [55, 30]], "polygonlabels": ["crate"]}
    polygon = create_result("polygonlabels", control="outline", id="r2", value=value)
    (example,) = read_tasks(create_task("a.png", create_result(), polygon)).examples
    assert example.boxes.xyxy_px.tolist() == [EXPECTED_XYXY, [100, 10, 120, 30]]


def test_boxes_without_a_label_and_conflicts_are_reported():
    conflict = create_task()
    conflict["annotations"] = [{"completed_by": 1, "result": [create_result()]}, {"completed_by": 2, "result": []}]
    correction = create_task()
    correction["annotations"] = [annotation | {"completed_by": 1} for annotation in conflict["annotations"]]
    unlabeled = create_task("a.png", create_result(), create_result(labels=[], id="r2"))
    dataset = read_tasks(unlabeled, conflict, correction)
    assert [len(example.boxes) for example in dataset.examples] == [1, 0]
    box_line, conflict_line = dataset.exclusions.format_lines()
    assert box_line == "Left out 1 boxes without a label."
    assert conflict_line.startswith("Left out 1 tasks whose annotators disagree: 2.")


@pytest.mark.parametrize("sheets", [[{"scan": "a.png"}, {"scan": "b.png"}], ["a.png", "b.png"]])
def test_a_repeater_export_is_refused_by_name(sheets):
    results = [create_result(control=f"marks_{index}", to_name=f"sheet_{index}") for index in range(2)]
    with pytest.raises(BoxloopError, match=r"Repeater is not supported.*valueList"):
        read_tasks(create_task({"sheets": sheets}, *results))
