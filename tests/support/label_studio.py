"""A project on a real Label Studio, driven through the requests that its pages send."""

import base64
import shutil
import sqlite3
import tempfile
from contextlib import closing
from pathlib import Path
from typing import NamedTuple

import numpy as np
from filelock import FileLock

from boxloop.cli.demo.project import create_label_config
from boxloop.cli.demo.samples import SAMPLE_SIZE, SHAPES, generate_sample_image
from boxloop.cli.demo.servers import find_free_port, run_label_studio
from boxloop_model.data.boxes import Boxes
from support.images import create_shapes_example, create_shapes_png


class LabelStudioLogin(NamedTuple):
    email: str
    password: str
    token: str


LOGIN = LabelStudioLogin("admin@example.com", "test-password-1", "0123456789abcdef0123456789abcdef01234567")
PASSWORD = "dashboard-password"
"""The password of the boxloop server, not of Label Studio."""
SHAPES_CONFIG = create_label_config(SHAPES)
STAR_CONFIG = SHAPES_CONFIG.replace("</RectangleLabels>", '<Label value="star"/></RectangleLabels>')
"""SHAPES_CONFIG with a fourth class."""
DATABASE_NAME = "label_studio.sqlite3"
CLOCK_TICK_SECONDS = 1.1
"""How long until Label Studio's clock has certainly advanced. It is read in whole seconds."""


def copy_database(source_directory, target_directory):
    """Copy the database of a Label Studio, which may be running, to the data directory of another."""
    target_directory.mkdir(parents=True, exist_ok=True)
    with (
        closing(sqlite3.connect(source_directory / DATABASE_NAME)) as source,
        closing(sqlite3.connect(target_directory / DATABASE_NAME)) as target,
    ):
        source.backup(target)


def create_migrated_database(program):
    """Return the path of a migrated database with the user LOGIN. It is created once per installation."""
    template_path = program.parents[1] / "test-template.sqlite3"
    with FileLock(template_path.with_suffix(".lock")):
        if not template_path.exists():
            with tempfile.TemporaryDirectory(dir=template_path.parent) as name:
                directory = Path(name)
                with run_label_studio(program, directory, find_free_port(), LOGIN, directory):
                    pass
                copy_database(directory, directory / "template")
                (directory / "template" / DATABASE_NAME).rename(template_path)
    return template_path


def copy_migrated_database(program, data_directory):
    """Give a new Label Studio a migrated database, which cuts its start from 60 s to seconds."""
    data_directory.mkdir(parents=True, exist_ok=True)
    shutil.copy(create_migrated_database(program), data_directory / DATABASE_NAME)


def to_data_uri(content):
    return f"data:image/png;base64,{base64.b64encode(content).decode()}"


def to_regions(boxes, class_names, image_size, control_name="label", image_name="image"):
    """Return `boxes` as the results of a RectangleLabels control. `image_size` is (width, height) in pixels."""
    percent_per_px = [100 / image_size[0], 100 / image_size[1]] * 2
    xyxy_px = boxes.xyxy_px.astype(float)
    xywh_percent = np.hstack([xyxy_px[:, :2], xyxy_px[:, 2:] - xyxy_px[:, :2]]) * percent_per_px
    regions = []
    for index, (x, y, width, height) in enumerate(xywh_percent.tolist()):
        class_name = class_names[boxes.classes[index]]
        regions.append(
            {
                "id": f"r{index}",
                "from_name": control_name,
                "to_name": image_name,
                "type": "rectanglelabels",
                "value": {"x": x, "y": y, "width": width, "height": height, "rectanglelabels": [class_name]},
            }
        )
    return regions


def read_prediction_boxes(prediction, class_names, image_size):
    """Return the scored boxes of a RectangleLabels prediction, in pixels."""
    values = [region["value"] for region in prediction["result"]]
    xyxy_percent = [(v["x"], v["y"], v["x"] + v["width"], v["y"] + v["height"]) for v in values]
    classes = [class_names.index(value["rectanglelabels"][0]) for value in values]
    boxes = Boxes.from_classes(xyxy_percent, classes, len(class_names))
    for class_scores, region in zip(boxes.class_scores, prediction["result"], strict=True):
        class_scores *= region["score"]
    return boxes.resize((100, 100), image_size)


def get_prediction_id(task):
    """Return the id of the prediction that a served task shows, or None."""
    return task["predictions"][0]["id"] if task["predictions"] else None


class LabelStudioProject:
    def __init__(self, client, config=SHAPES_CONFIG, **fields):
        self.client = client
        self.id = client.call("POST", "/api/projects/", json={"title": "Test", "label_config": config, **fields})["id"]
        self.seeds_by_task = {}
        """The seed of each task's generated image."""

    @property
    def task_ids(self):
        """The tasks with a generated image, in ascending order."""
        return sorted(self.seeds_by_task)

    def get_fields(self):
        return self.client.get_project(self.id).fields

    def update(self, **fields):
        self.client.call("PATCH", f"/api/projects/{self.id}/", json=fields)

    def list_resources(self, collection):
        """Return the project's entries of an API collection: "predictions", "webhooks" or "ml"."""
        return self.client.call("GET", f"/api/{collection}/", params={"project": self.id})

    def list_queue_predictions(self):
        """Return the predictions that carry boxloop's order, the first to be served first."""
        predictions = [each for each in self.list_resources("predictions") if each["model_version"] == "boxloop"]
        return sorted(predictions, key=lambda prediction: prediction["score"])

    def add_local_storage(self, directory):
        """Create `directory`, and let Label Studio serve its files to this project."""
        directory.mkdir()
        self.client.call("POST", "/api/storages/localfiles/", json={"project": self.id, "path": str(directory)})

    def add_tasks(self, tasks):
        return self._import_tasks(json=tasks)

    def add_tasks_without_images(self, count):
        return self.add_tasks([{"image": f"/data/upload/{index}.png"} for index in range(count)])

    def upload_image(self, file_name, content):
        return self._import_tasks(files={file_name: (file_name, content)})[0]

    def add_shapes(self, seeds):
        """Upload one generated image per seed, and return the new task ids."""
        files = {f"{seed}.png": (f"{seed}.png", create_shapes_png(seed)) for seed in seeds}
        task_ids = self._import_tasks(files=files)
        for tasks, _ in self.client.iterate_task_pages(self.id, "id,data"):
            for task in tasks:
                if task["id"] in task_ids:
                    (url,) = task["data"].values()
                    self.seeds_by_task[task["id"]] = int(url.rpartition("-")[2].removesuffix(".png"))
        return task_ids

    def get_true_boxes(self, task_id):
        return generate_sample_image(self.seeds_by_task[task_id])[1]

    def get_true_regions(self, task_id):
        return to_regions(self.get_true_boxes(task_id), SHAPES, SAMPLE_SIZE)

    def get_true_fingerprints(self, task_ids):
        """Return the fingerprints that these tasks have once `annotate_shapes` has labeled them."""
        return {create_shapes_example(self.seeds_by_task[task_id]).fingerprint for task_id in task_ids}

    def annotate_shapes(self, task_id, **fields):
        return self.submit_annotation(task_id, self.get_true_regions(task_id), **fields)

    def submit_annotation(self, task_id, result, **fields):
        return self.client.call("POST", f"/api/tasks/{task_id}/annotations/", json={"result": result, **fields})

    def skip_task(self, task_id, **fields):
        self.submit_annotation(task_id, [], was_cancelled=True, **fields)

    def fetch_next_task(self):
        """Send the request of "Label All Tasks". With a selection in it, Label Studio would ignore the scores."""
        return self.client.call("POST", "/api/dm/actions", params={"id": "next_task", "project": self.id}, json={})

    def run_action(self, action_id):
        """Run a Data Manager action on all tasks."""
        body = {"selectedItems": {"all": True, "excluded": []}}
        return self.client.call("POST", "/api/dm/actions", params={"id": action_id, "project": self.id}, json=body)

    def _import_tasks(self, **body):
        path = f"/api/projects/{self.id}/import"
        return sorted(self.client.call("POST", path, params={"return_task_ids": "true"}, **body)["task_ids"])
