"""The offline readers on exports from a real Label Studio, and `boxloop export` before the first model."""

import io
import json
import zipfile
from pathlib import Path

import pytest

from boxloop.cli.demo.samples import SAMPLE_SIZE
from boxloop.cli.export import export_project
from boxloop.label_studio.export_reader import read_export
from boxloop_model.data.coco import read_coco_dataset
from boxloop_model.data.images import compute_content_hash, read_image_size
from boxloop_model.errors import BoxloopError
from support.dataset_files import read_directory
from support.image_files import write_image
from support.images import SHAPE_LABELS, create_shapes_example
from support.label_studio import LabelStudioProject, to_data_uri
from support.processes import invoke_boxloop

CONFIG = """<View><Image name="image" value="$image"/>
<RectangleLabels name="label" toName="image"><Label value="crate"/></RectangleLabels>
<PolygonLabels name="outline" toName="image"><Label value="crate"/></PolygonLabels></View>"""


def submit_regions(project, task_id, size):
    """Submit a rectangle and a triangle, and return their extents in pixels."""
    common_fields = {"to_name": "image", "original_width": size[0], "original_height": size[1], "image_rotation": 0}
    box = {"x": 10, "y": 20, "width": 30, "height": 40, "rotation": 0, "rectanglelabels": ["crate"]}
    triangle = {"points": [[50, 10], [90, 10], [70, 30]], "polygonlabels": ["crate"]}
    results = [
        common_fields | {"id": "a", "from_name": "label", "type": "rectanglelabels", "value": box},
        common_fields | {"id": "b", "from_name": "outline", "type": "polygonlabels", "value": triangle},
    ]
    project.submit_annotation(task_id, results)
    extents = [(10, 20, 40, 60), (50, 10, 90, 30)]
    return [[value * side // 100 for value, side in zip(extent, size * 2, strict=True)] for extent in extents]


def get_boxes_by_image(dataset):
    assert dataset.exclusions.format_lines() == []
    return {example.image.key: example.boxes.xyxy_px.round().tolist() for example in dataset.examples}


@pytest.mark.parametrize(
    ("export_type", "image_directory"),
    [
        ("JSON", "originals"),
        ("COCO", "originals"),
        ("COCO_WITH_IMAGES", "export"),
        ("COCO_WITH_IMAGES", "export/images"),
    ],
)
def test_each_box_is_read_onto_its_upload(client, export_type, image_directory):
    project = LabelStudioProject(client, CONFIG)
    contents = [
        ("yard (2).png", write_image("originals/yard (2).png")),
        ("portrait.png", write_image("originals/portrait.png", orientation=6)),
        ("IMG_1.png", write_image("originals/IMG_1.png", (300, 100))),
        ("IMG_1.png", write_image("originals/second-card/IMG_1.png", (100, 300))),
    ]
    expected = {
        compute_content_hash(content): submit_regions(
            project, project.upload_image(name, content), read_image_size(content)
        )
        for name, content in contents
    }
    with client.stream("GET", f"/api/projects/{project.id}/export", params={"exportType": export_type}) as response:
        content = response.read()
    if export_type == "JSON":
        Path("export.json").write_bytes(content)
        dataset = read_export(Path("export.json"), Path(image_directory))
    else:
        zipfile.ZipFile(io.BytesIO(content)).extractall("export")
        dataset = read_coco_dataset(Path("export/result.json"), Path(image_directory))
    assert get_boxes_by_image(dataset) == expected


@pytest.mark.parametrize("export_type", ["YOLO_WITH_IMAGES", "VOC"])
def test_a_directory_export_is_read(client, export_type):
    project = LabelStudioProject(client)
    project.add_shapes(range(2))
    size_fields = {"original_width": SAMPLE_SIZE[0], "original_height": SAMPLE_SIZE[1]}
    for task_id in project.task_ids:
        project.submit_annotation(task_id, [region | size_fields for region in project.get_true_regions(task_id)])
    with client.stream("GET", f"/api/projects/{project.id}/export", params={"exportType": export_type}) as response:
        zipfile.ZipFile(io.BytesIO(response.read())).extractall("export")
    dataset = read_directory("export")
    examples = {example.image.key: example for example in dataset.examples}
    assert len(examples) == 2
    for expected in map(create_shapes_example, range(2)):
        boxes = examples[expected.image.key].boxes
        expected_names = [SHAPE_LABELS[index].name for index in expected.boxes.classes]
        assert [dataset.labels[index].name for index in boxes.classes] == expected_names
        assert boxes.xyxy_px == pytest.approx(expected.boxes.xyxy_px, abs=2)  # VOC truncates positions and sizes


def test_export_before_the_first_model_writes_the_annotations(client, backend):
    backend.update_settings(min_labels=50, strategy="random")
    project = LabelStudioProject(client, CONFIG)
    backend.connect(project)
    assert backend.run_until_idle(project).model_version is None
    upload = write_image("upload.png")
    embedded = write_image("embedded.png")
    urls = [to_data_uri(content) for content in (embedded, b"no image")]
    embedded_id, unreadable_id = project.add_tasks([{"image": url} for url in urls])
    upload_id = project.upload_image("a.png", upload)
    conflict_id = project.upload_image("b.png", upload)
    for task_id in (embedded_id, unreadable_id, upload_id, conflict_id):
        expected = submit_regions(project, task_id, (200, 100))
    other_user = client.call("POST", "/api/users/", json={"username": "other", "email": f"{project.id}@example.com"})
    project.submit_annotation(conflict_id, [], completed_by=other_user["id"])

    lines = []
    export_project(backend.services, project.id, Path("out"), False, lines.append)
    assert [path.name for path in Path("out").iterdir()] == ["annotations.json"]
    file_names = [image["file_name"] for image in json.loads(Path("out/annotations.json").read_text())["images"]]
    embedded_name, upload_name = file_names
    assert embedded_name == f"{embedded_id}-0.png"
    assert upload_name.endswith("-a.png")
    conflict_line, unreadable_line, summary_line = lines
    assert conflict_line.startswith(f"Left out 1 tasks whose annotators disagree: {conflict_id}.")
    assert unreadable_line.startswith("Left out 1 labeled tasks whose image cannot be read")
    assert summary_line.startswith("Wrote 2 labeled tasks")
    assert summary_line.endswith("has no model yet.")

    export_project(backend.services, project.id, Path("full"), True, print)
    dataset = read_coco_dataset(Path("full/annotations.json"), Path("full/images"))
    assert get_boxes_by_image(dataset) == {compute_content_hash(content): expected for content in (upload, embedded)}

    invoke_boxloop("export", project.id, "--out", "yolo", "--format", "yolo")
    assert get_boxes_by_image(read_directory("yolo")) == get_boxes_by_image(dataset)
    with pytest.raises(BoxloopError, match="has no model yet"):
        invoke_boxloop("export", project.id, "--out", "predicted", "--include-predictions", 0.9)
