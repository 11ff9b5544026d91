"""Suggestions through Label Studio's interactive-annotating API. test_editor.py checks them in a browser."""

from boxloop.cli.demo.samples import SAMPLE_SIZE, SHAPES
from boxloop_model.data.boxes import compute_iou_matrix
from support.label_studio import LabelStudioProject, read_prediction_boxes, to_regions
from support.scene import create_scene


def test_one_drawn_box_finds_the_similar_ones_without_any_model(client, backend):
    scene = create_scene()
    project = LabelStudioProject(client)
    task_id = project.upload_image("scene.png", scene.png)
    backend.connect(project)
    backend.run_until_idle(project)
    (ml_backend,) = project.list_resources("ml")
    assert ml_backend["is_interactive"]

    drawn_box = scene.boxes[:1]
    body = {"task": task_id, "context": {"result": to_regions(drawn_box, SHAPES, SAMPLE_SIZE)}}
    response = client.call("POST", f"/api/ml/{ml_backend['id']}/interactive-annotating", json=body)
    suggestions = read_prediction_boxes(response["data"], SHAPES, SAMPLE_SIZE)
    assert suggestions.classes.tolist() == drawn_box.classes.tolist() * len(scene.boxes)
    assert compute_iou_matrix(scene.boxes, suggestions).max(axis=1).min() > 0.6
