"""A project's annotations and predictions in each format, and `boxloop evaluate` on its version."""

import json
from pathlib import Path

import pytest

from boxloop.cli.evaluate import evaluate_version
from boxloop.cli.export_annotations import AnnotationWriter, TaskBoxes
from boxloop.cli.export_predictions import select_confident_tasks
from boxloop.cli.labeled_files import LabeledFiles
from boxloop.pipeline.dataset import load_dataset
from boxloop.pipeline.snapshot import open_snapshot
from boxloop_model.data.formats.names import DatasetFormat
from boxloop_model.errors import BoxloopError
from boxloop_model.utils.progress import ignore_progress
from support.images import create_shapes_coco
from support.label_studio import LabelStudioProject


def test_confident_predictions_are_exported_and_unseen_tasks_are_evaluated(backend, project):
    with pytest.raises(BoxloopError, match="has no model yet"):
        evaluate_version(backend.services, project.id, None, None, None, print)
    backend.run_until_idle(project)
    project.skip_task(project.task_ids[5])
    check_export_with_predictions(backend, project)
    check_evaluation(backend, project)


def check_export_with_predictions(backend, project):
    model = backend.services.models.load_current(backend.get_directory(project).versions).model
    with open_snapshot(backend.services, project.id, ignore_progress, sync_first=True) as snapshot:
        all_tasks = select_confident_tasks(snapshot, model, 0).tasks
        assert [task.task_id for task in all_tasks] == project.task_ids[2:5]
        confidences = {task.task_id: task.examples[0].boxes.confidences.min() for task in all_tasks}
        lowest, min_confidence, _ = sorted(confidences.values())
        predicted = select_confident_tasks(snapshot, model, min_confidence).tasks
        predicted_ids = [task.task_id for task in predicted]
        assert predicted_ids == [task_id for task_id, confidence in confidences.items() if confidence > lowest]
        dataset = load_dataset(snapshot.context, snapshot.images)
        tasks = [TaskBoxes(task_id, examples, False) for task_id, examples in dataset.by_task.items()] + predicted
        for dataset_format in DatasetFormat:
            written = AnnotationWriter(snapshot, Path(dataset_format), dataset_format, False).write(tasks)
            assert (written.labeled_task_count, written.predicted_task_count) == (2, 2)

    coco = json.loads(Path("coco/annotations.json").read_text())
    assert [image["task_id"] for image in coco["images"] if image.get("model_labelled")] == predicted_ids
    assert {annotation["image_id"] for annotation in coco["annotations"] if "score" in annotation} == {3, 4}
    expected_paths = [f"images/train/{task_id}-0.png" for task_id in predicted_ids]
    assert Path("yolo/model-labelled.txt").read_text().split() == expected_paths
    marked_stems = {path.stem for path in Path("voc/Annotations").iterdir() if "Model-labelled" in path.read_text()}
    assert marked_stems == {f"{task_id}-0" for task_id in predicted_ids}
    assert project.get_fields()["total_annotations_number"] == 2

    copy = LabelStudioProject(project.client, Path("label-studio/label_config.xml").read_text())
    copy_ids = copy.add_tasks(json.loads(Path("label-studio/tasks.json").read_text()))
    assert copy.get_fields()["total_annotations_number"] == 2
    assert {(each["task"], each["model_version"]) for each in copy.list_resources("predictions")} == {
        (task_id, "model-labelled") for task_id in copy_ids[2:]
    }
    with open_snapshot(backend.services, copy.id, ignore_progress, sync_first=True) as snapshot:
        fingerprints = {example.fingerprint for example in load_dataset(snapshot.context, snapshot.images).examples}
    assert fingerprints == project.get_true_fingerprints(project.task_ids[:2])


def check_evaluation(backend, project):
    with pytest.raises(BoxloopError, match="was trained on every task"):
        evaluate_version(backend.services, project.id, None, None, None, print)
    with pytest.raises(BoxloopError, match="has no version 99"):
        evaluate_version(backend.services, project.id, 99, None, None, print)
    unseen_ids = project.task_ids[2:4]
    for task_id in unseen_ids:
        project.annotate_shapes(task_id)
    lines = []
    report = evaluate_version(backend.services, project.id, None, None, None, lines.append)
    assert "not a random sample" in lines[0]
    assert (report.images, report.boxes) == (2, sum(len(project.get_true_boxes(task_id)) for task_id in unseen_ids))
    assert {entry.threshold for entry in report.by_class.values()} == {0.02}

    coco = create_shapes_coco([project.seeds_by_task[task_id] for task_id in unseen_ids], Path("images"))
    Path("test.json").write_text(json.dumps(coco))
    files = LabeledFiles(Path("test.json"), Path("images"))
    assert evaluate_version(backend.services, project.id, None, files, None, print) == report
