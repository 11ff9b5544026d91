"""Rejection, rollback, export and the challenger, with real training in a real project."""

import json
import re
import subprocess
import sys
from pathlib import Path
from unittest.mock import Mock, patch

import numpy as np
import pytest

import boxloop_model
from boxloop.cli.demo.samples import SAMPLE_SIZE, SHAPES, generate_sample_image
from boxloop.cli.export import export_project
from boxloop.label_studio.export_reader import read_export
from boxloop.pipeline import challenger
from boxloop.storage.database import open_database
from boxloop_model.data.boxes import Boxes, compute_iou_matrix
from boxloop_model.data.coco import read_coco_dataset
from boxloop_model.detectors import create_trainer
from boxloop_model.detectors.full import training
from boxloop_model.detectors.settings import DetectorSettings
from boxloop_model.errors import ImageUnavailableError
from boxloop_model.evaluation import splits
from boxloop_model.utils.cache import Cache
from support.images import create_shapes_png, encode_image
from support.label_studio import LabelStudioProject, to_regions
from support.processes import invoke_boxloop

ONNX_PROGRAM = """
import json, sys
for name in ("torch", "boxloop", "boxloop_model"):
    sys.modules[name] = None
{example}
print(json.dumps([boxes.tolist(), scores.tolist(), classes.tolist()]))
"""
"""Runs the model card's ONNX example where neither torch nor boxloop can be imported."""


@pytest.fixture(autouse=True)
def allow_small_validation_set(monkeypatch):
    monkeypatch.setattr(splits, "MIN_VALIDATION_IMAGES", 3)
    monkeypatch.setattr(splits, "MIN_IMAGES_PER_CLASS", 1)


def create_project_with_validation_set(client, backend, task_count):
    """Label the first nine tasks. The first three are random samples, and so become the validation set."""
    project = LabelStudioProject(client)
    task_ids = project.add_shapes(range(task_count))
    backend.update_settings(threshold=None)
    backend.connect(project)
    backend.run_until_idle(project)
    with open_database(backend.get_directory(project).database_path) as database:
        for task_id in task_ids:
            prediction = database.tasks.get(task_id).queue_prediction
            database.queue.set_prediction(task_id, prediction, 0, is_random_sample=task_id in task_ids[:3])
    for task_id in task_ids[:9]:
        project.annotate_shapes(task_id)
    return project


def submit_wrong_classes(project, task_id):
    boxes = project.get_true_boxes(task_id)
    wrong_boxes = Boxes.from_classes(boxes.xyxy_px, (boxes.classes + 1) % len(SHAPES), len(SHAPES))
    return project.submit_annotation(task_id, to_regions(wrong_boxes, SHAPES, SAMPLE_SIZE))


def check_wrong_annotations_are_rejected(backend, project, model_version, low_step_trainer):
    """Mislabel eleven tasks, and then replace those annotations with one correct one."""
    wrong_annotations = [submit_wrong_classes(project, task_id) for task_id in project.task_ids[9:20]]
    # Only for this training, to save time. The next one needs the first one's effort to continue from its model.
    with patch.object(backend.services.models, "registry", low_step_trainer):
        status = backend.run_until_idle(project)
    assert (status.model_version, status.failing) == (model_version, False)
    assert status.refusal in invoke_boxloop("status", project.id)
    assert project.fetch_next_task()["predictions"][0]["model_version"] == model_version

    for annotation in wrong_annotations:
        project.client.call("DELETE", f"/api/annotations/{annotation['id']}/")
    project.annotate_shapes(project.task_ids[9])
    status = backend.run_until_idle(project)
    assert (status.labels_used, status.refusal) == (10, None)


def check_rollback_pins_the_previous_model(backend, project, model_version):
    invoke_boxloop("rollback", project.id)
    project.annotate_shapes(project.task_ids[10])
    status = backend.run_until_idle(project)
    assert (status.model_version, status.held) == (model_version, True)
    assert project.fetch_next_task()["predictions"][0]["model_version"] == model_version


def check_export_has_the_pinned_model_and_all_annotations(backend, project, pinned_ap, output_directory):
    export_project(backend.services, project.id, output_directory, True, print)
    dataset = read_coco_dataset(output_directory / "annotations.json", output_directory / "images")
    assert {example.fingerprint for example in dataset.examples} == project.get_true_fingerprints(project.task_ids[:11])
    assert f"AP {pinned_ap} " in (output_directory / "README.md").read_text()
    assert json.loads((output_directory / "labels.json").read_text()) == list(SHAPES)


def check_onnx_example_matches_the_exported_model(export_directory):
    image_path = export_directory / "image.jpg"
    # The aspect ratio differs from that of the training images.
    image_path.write_bytes(encode_image(generate_sample_image(100)[0].crop((0, 0, 460, 480))))
    code_blocks = re.findall(r"```python(.*?)```", (export_directory / "README.md").read_text(), re.S)
    command = [sys.executable, "-c", ONNX_PROGRAM.format(example=code_blocks[1])]
    output = subprocess.run(command, cwd=export_directory, capture_output=True, check=True).stdout
    xyxy, scores, classes = json.loads(output)

    detections = boxloop_model.load(export_directory).predict(image_path)
    expected_labels, expected_scores, expected_xyxy = zip(*detections, strict=True)
    assert len(xyxy) == len(detections)
    single_class = [0] * len(detections)
    ious = compute_iou_matrix(
        Boxes.from_classes(expected_xyxy, single_class, 1), Boxes.from_classes(xyxy, single_class, 1)
    )
    matches = ious.argmax(axis=1)
    assert ious.max(axis=1).min() > 0.93
    assert tuple(SHAPES[classes[match]] for match in matches) == expected_labels
    assert np.take(scores, matches) == pytest.approx(expected_scores, abs=0.06)


def check_release_resumes_training(backend, project):
    invoke_boxloop("rollback", project.id, "--release")
    assert backend.run_until_idle(project).labels_used == 11
    assert not backend.get_directory(project).versions.get_pinned_number()


def check_label_studio_export_has_the_same_annotations(project):
    tasks = project.client.call("GET", f"/api/projects/{project.id}/export", params={"exportType": "JSON"})
    Path("export.json").write_text(json.dumps(tasks))
    for seed in project.seeds_by_task.values():
        Path(f"{seed}.png").write_bytes(create_shapes_png(seed))
    examples = read_export(Path("export.json"), Path()).examples
    assert {example.fingerprint for example in examples} == project.get_true_fingerprints(project.task_ids[:11])


def test_rejection_rollback_export_and_release(client, backend, get_cached_trainer, low_step_trainer):
    """The steps are one test because each needs the models that the previous ones have trained."""
    backend.services.models.registry = get_cached_trainer(effort=0.25)
    project = create_project_with_validation_set(client, backend, 22)
    first_status = backend.run_until_idle(project)
    assert (first_status.labels_used, first_status.held_out, first_status.score.basis) == (9, 3, "controls")

    check_wrong_annotations_are_rejected(backend, project, first_status.model_version, low_step_trainer)
    check_rollback_pins_the_previous_model(backend, project, first_status.model_version)
    check_export_has_the_pinned_model_and_all_annotations(backend, project, first_status.score.ap, Path("out"))
    check_onnx_example_matches_the_exported_model(Path("out"))
    check_release_resumes_training(backend, project)
    check_label_studio_export_has_the_same_annotations(project)


def test_a_challenger_trains_in_the_background_and_serves_once_it_is_pinned(
    client, backend, feature_directory, monkeypatch
):
    settings = DetectorSettings(
        open_vocabulary=False,
        effort=0.05,
        full_detector="retinanet",
        full_from=9,
        checkpoint="timm/resnet50.a1_in1k",
        image_size=96,
    )
    backend.services.models.registry = create_trainer(settings, Cache(feature_directory))
    backend.services.models.registry.has_gpu = True
    monkeypatch.setattr(training, "MIN_TRAINING_STEP_COUNT", 1)
    project = create_project_with_validation_set(client, backend, 12)
    assert backend.run_until_idle(project).side_jobs["challenger"].stage == "waiting"
    project.annotate_shapes(project.task_ids[9])
    quick_status = backend.run_until_idle(project)
    assert (quick_status.labels_used, quick_status.model_detector) == (10, "quick")

    backend.run_background_jobs()
    with patch.object(challenger, "promote_candidate", Mock(side_effect=ImageUnavailableError("the host is down"))):
        assert backend.run_until_idle(project).last_error == "the host is down"
    status = backend.run_until_idle(project)
    assert (status.model_version, status.side_jobs, status.failing) == (quick_status.model_version, {}, False)
    challenger_version = backend.get_directory(project).versions.list_newest_first()[0]
    assert (challenger_version.detector, len(challenger_version.task_ids)) == ("retinanet", 7)
    assert challenger_version.rejection_reason
    assert not status.refusal

    invoke_boxloop("set", project.id, "--strategy", "default", "--threshold", "0.005")
    invoke_boxloop("rollback", project.id, challenger_version.number)
    status = backend.run_until_idle(project)
    assert (status.model_detector, status.ranked, status.failing) == ("retinanet", 2, False)
    assert project.fetch_next_task()["predictions"][0]["result"]
