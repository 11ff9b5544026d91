"""The whole product: real processes, the BCCD images and a scripted annotator."""

import json
import shutil
import time
from pathlib import Path

from boxloop.cli.demo.project import create_label_config
from boxloop.services.status import NEXT_TASK_COUNT
from boxloop.settings import read_settings
from boxloop.storage.data_directory import DataDirectory
from boxloop.storage.database import open_database
from boxloop_model.data.coco import read_coco, read_coco_dataset
from boxloop_model.evaluation.average_precision import compute_ap
from boxloop_model.evaluation.splits import Salt, compute_shuffle_key
from boxloop_model.strategies import create_strategy
from support.label_studio import LabelStudioProject, get_prediction_id, read_prediction_boxes, to_regions
from support.processes import read_project_status, run_boxloop, run_server, set_boxloop_settings, wait_until

TASK_COUNT = 33
ANNOTATIONS_PER_ROUND = (5, 5, 10)


class BccdProject(LabelStudioProject):
    """Its tags and its data key have other names than the defaults, and every third task has a user's prediction."""

    def __init__(self, client, local_files_directory, dataset_directory):
        coco_path = dataset_directory / "pool-100.json"
        dataset = read_coco_dataset(coco_path, dataset_directory / "images")
        self.class_names = [label.name for label in dataset.labels]
        config = create_label_config(self.class_names)
        config = config.replace('"label"', '"bbox"').replace('"image"', '"pic"').replace("$image", "$photo")
        super().__init__(client, config)

        storage_directory = local_files_directory / f"bccd-{self.id}"
        self.add_local_storage(storage_directory)
        tasks = []
        for index, image in enumerate(read_coco(coco_path).images[:TASK_COUNT]):
            shutil.copyfile(dataset_directory / "images" / image.file_name, storage_directory / image.file_name)
            predictions = []
            if index % 3 == 0:
                regions = self.to_regions(dataset.examples[index].boxes[:1], (2000, 2000))
                predictions.append({"model_version": "imported", "score": index / 100, "result": regions})
            url = f"/data/local-files/?d={storage_directory.name}/{image.file_name}"
            tasks.append({"data": {"photo": url}, "predictions": predictions})
        self.examples_by_task = dict(zip(self.add_tasks(tasks), dataset.examples, strict=False))

    def to_regions(self, boxes, image_size):
        return to_regions(boxes, self.class_names, image_size, "bbox", "pic")

    def read_imported_predictions(self):
        imported = [each for each in self.list_resources("predictions") if each["model_version"] == "imported"]
        return {each["id"]: (each["task"], each["score"], each["result"], each["updated_at"]) for each in imported}


class Annotator:
    def __init__(self, project):
        self.project = project
        self.finished_ids = []
        """The tasks that were labeled or skipped."""

    def wait_until_idle(self):
        def get_idle_status():
            status = read_project_status(self.project.id)
            assert not status.failing, status.last_error
            labeled_count = len(self.finished_ids)
            expected = ("idle", labeled_count, TASK_COUNT - labeled_count)
            return status if (status.stage, status.labels_used, status.tasks.get("open")) == expected else None

        return wait_until(get_idle_status, describe_state=lambda: read_project_status(self.project.id))

    def open_next_task(self):
        """A cycle may be publishing meanwhile, so the task may match the status before or after the request."""
        statuses = [read_project_status(self.project.id)]
        task = self.project.fetch_next_task()
        time.sleep(0.1)
        statuses.append(read_project_status(self.project.id))
        assert task["id"] in [self._get_first_unfinished_id(status) for status in statuses]
        expected_versions = [[status.model_version] if status.model_version else [] for status in statuses]
        assert [prediction["model_version"] for prediction in task["predictions"]] in expected_versions
        assert all(prediction["result"] for prediction in task["predictions"])
        return task

    def annotate_task(self, task):
        example = self.project.examples_by_task[task["id"]]
        regions = self.project.to_regions(example.boxes, example.image.size)
        parent_id = get_prediction_id(task)
        annotation = self.project.submit_annotation(task["id"], regions, parent_prediction=parent_id)
        assert annotation["parent_prediction"] == parent_id
        self.finished_ids.append(task["id"])

    def skip_task(self, task, **fields):
        self.project.skip_task(task["id"], **fields)
        self.finished_ids.append(task["id"])

    def _get_first_unfinished_id(self, status):
        return next(task.task_id for task in status.next_tasks if task.task_id not in self.finished_ids)


def check_order_matches_the_strategy(project, labeled_ids, status, trainer):
    """Compute the order again from the stored model."""
    directory = DataDirectory(read_settings()).get_project(project.id)
    versions = directory.versions
    model = trainer.load(versions.get_directory(versions.get_current_number()))
    examples = project.examples_by_task
    unlabeled_ids = sorted(examples.keys() - labeled_ids, key=lambda task_id: compute_shuffle_key(task_id, Salt.TIES))
    strategy = create_strategy("default")
    unlabeled_features = [strategy.assess(model, examples[task_id].image) for task_id in unlabeled_ids]
    labeled_features = [strategy.recall(model, examples[task_id]) for task_id in sorted(labeled_ids)]
    ranked_ids = [unlabeled_ids[index] for index in strategy.order(unlabeled_features, labeled_features, 10)]

    with open_database(directory.database_path) as database:
        queue = database.queue.list_head(TASK_COUNT)
    assert [task.task_id for task in status.next_tasks] == [task.id for task in queue[:NEXT_TASK_COUNT]]
    random_sample_ids = {task.id for task in queue if task.is_random_sample}
    expected_ids = [task_id for task_id in ranked_ids if task_id not in random_sample_ids]
    assert [task.id for task in queue if not task.is_random_sample] == expected_ids
    assert len(versions.get_current().random_sample_task_ids) in (1, 2)


def check_accuracy_on_remaining_tasks(annotator, model_version):
    """Skipping causes no training, so all of these pre-annotations come from `model_version`."""
    project = annotator.project
    ground_truths = []
    predictions = []
    while len(annotator.finished_ids) < TASK_COUNT:
        task = annotator.open_next_task()
        assert task["predictions"][0]["model_version"] == model_version
        example = project.examples_by_task[task["id"]]
        ground_truths.append(example.boxes)
        predictions.append(read_prediction_boxes(task["predictions"][0], project.class_names, example.image.size))
        annotator.skip_task(task)
    assert len(ground_truths) == TASK_COUNT - sum(ANNOTATIONS_PER_ROUND) - 1
    assert compute_ap(ground_truths, predictions).ap50 >= 70


def test_annotations_train_a_model_that_orders_and_preannotates_the_remaining_tasks(
    personal_token, client, label_studio_server, shared_data, model_dir, get_cached_trainer, monkeypatch
):
    project = BccdProject(client, label_studio_server.local_files_directory, shared_data / "bccd")
    imported_predictions = project.read_imported_predictions()
    assert len(imported_predictions) == len(range(0, TASK_COUNT, 3))
    set_boxloop_settings(monkeypatch, effort=0.2)  # only to save time: the default gives better boxes
    set_boxloop_settings(monkeypatch, min_labels=ANNOTATIONS_PER_ROUND[0])  # the first model does not depend on timing
    monkeypatch.setenv("LABEL_STUDIO_API_KEY", personal_token)
    with run_server():
        run_boxloop("connect", project.id)
        annotator = Annotator(project)
        annotator.wait_until_idle()

        model_versions = []
        task = annotator.open_next_task()
        for annotation_count in ANNOTATIONS_PER_ROUND:
            for _ in range(annotation_count):
                annotator.annotate_task(task)
                task = annotator.open_next_task()
            status = annotator.wait_until_idle()  # `task` stays open while the model is replaced
            assert status.model_version not in model_versions
            assert all(prediction["model_version"] != status.model_version for prediction in task["predictions"])
            model_versions.append(status.model_version)
        check_order_matches_the_strategy(project, annotator.finished_ids, status, get_cached_trainer())

        annotator.skip_task(task, parent_prediction=task["predictions"][0]["id"])
        check_accuracy_on_remaining_tasks(annotator, model_versions[-1])
        assert project.read_imported_predictions() == imported_predictions
        report = json.loads(run_boxloop("status", project.id, "--json"))
        assert (report["server_problem"], report["projects"][0]["labels_used"]) == (None, sum(ANNOTATIONS_PER_ROUND))
        assert report["projects"][0]["last_error"] is None
    assert personal_token not in "".join(path.read_text() for path in Path().glob("*.log"))
