"""A team's own model and its own test set, in a real project."""

import json
import shutil
from pathlib import Path

import pytest

from boxloop.cli.demo.project import create_label_config
from support.images import create_shapes_coco, encode_image
from support.label_studio import LabelStudioProject, read_prediction_boxes
from support.processes import invoke_boxloop
from support.ultralytics_graphs import COLOR_NAMES, draw_rectangles, write_color_detector


def test_an_initial_model_preannotates_the_first_task_of_its_project_and_of_another(client, backend):
    backend.reuses_first_models = False
    backend.update_settings(threshold=None)
    image, expected = draw_rectangles(0)
    source = write_color_detector(Path("best.onnx"))
    for _ in range(2):
        project = LabelStudioProject(client, create_label_config(COLOR_NAMES))
        project.upload_image("a.png", encode_image(image))
        backend.connect(project)
        assert backend.run_until_idle(project).model_version is None
        assert "detects 'red', 'green', 'blue'." in invoke_boxloop("set", project.id, "--init", source)
        Path("best.onnx").unlink(missing_ok=True)
        assert backend.run_until_idle(project).last_error is None
        shown = read_prediction_boxes(project.fetch_next_task()["predictions"][0], COLOR_NAMES, image.size)
        shown = shown[shown.classes.argsort()]
        assert shown.classes.tolist() == expected.classes.tolist()
        assert shown.xyxy_px == pytest.approx(expected.xyxy_px, abs=1)
        source = project.id

    invoke_boxloop("set", project.id, "--init", "none")
    assert backend.run_until_idle(project).model_version is None


def test_pinned_tasks_and_files_are_scored_and_never_trained_on(project, backend):
    first_id, second_id, third_id = project.task_ids[:3]
    backend.run_until_idle(project)
    project.annotate_shapes(third_id)
    # The file has the third task's image, and one that is in no task.
    Path("test.json").write_text(json.dumps(create_shapes_coco([2, 7], Path("images"))))
    invoke_boxloop("set", project.id, "--test-tasks", first_id, "--test-file", "test.json", "--images", "images")
    shutil.rmtree("images")

    status = backend.run_until_idle(project)
    assert (status.last_error, status.labels_used, status.score.basis, status.score.images) == (None, 3, "test", 3)
    assert backend.get_trained_fingerprints(project) == project.get_true_fingerprints([second_id])
    output = invoke_boxloop("evaluate", project.id, "--json")
    report = json.loads(output[output.index("{") :])
    assert (report["images"], report["ap"]) == (3, pytest.approx(status.score.ap, abs=0.1))
