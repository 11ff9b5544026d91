"""A project with real storage and fake models, images and Label Studio, for testing the pipeline's decisions."""

import json
from contextlib import contextmanager
from dataclasses import replace
from types import SimpleNamespace

from boxloop.cli.demo.project import create_label_config
from boxloop.label_studio.label_config import ImageSource, parse_config
from boxloop.pipeline.context import ProjectContext
from boxloop.pipeline.dataset import ProjectDataset, split_dataset
from boxloop.pipeline.promote import promote_candidate
from boxloop.pipeline.train import Candidate
from boxloop.pipeline.training_plan import TrainingRun
from boxloop.services.models import ModelCache
from boxloop.settings import read_settings
from boxloop.storage.data_directory import DataDirectory
from boxloop.storage.database import open_database
from boxloop.storage.database.tasks import SyncedTask
from boxloop.storage.project_directory import ProjectRecord
from boxloop_model.data.dataset import Label
from support.fake_model import LABELS, NoisyModel, create_example

CONFIG = create_label_config([label.name for label in LABELS])


def create_project_directory(project_id, task_count, label_config=CONFIG, url="/a.png"):
    """Return the directory of a connected project whose tasks are unlabeled."""
    directory = DataDirectory(read_settings()).get_project(project_id)
    directory.write_record(
        ProjectRecord(created=1, title="", label_config=label_config, connected=True, replaced_settings={})
    )
    sources = [ImageSource("image", None, url)]
    with open_database(directory.database_path) as database:
        database.tasks.upsert(SyncedTask(task_id, sources, None, False, None) for task_id in range(1, task_count + 1))
    return directory


def create_dataset(task_count):
    """Return tasks 1 to `task_count`, of which every tenth is a random sample."""
    by_task = {task_id: [create_example(task_id)] for task_id in range(1, task_count + 1)}
    return ProjectDataset(by_task, random_sample_ids=set(range(10, task_count + 1, 10)))


def load_fake_model(directory):
    fields = json.loads((directory / "model.json").read_text())
    return NoisyModel(**fields | {"labels": [Label(label["name"]) for label in fields["labels"]]})


class FakeProject:
    def __init__(self, context):
        self.context = context
        self.versions = context.versions
        self.database = context.database
        self.models = ModelCache(DataDirectory(context.settings))
        self.models.registry = SimpleNamespace(load=load_fake_model)

    def update_settings(self, **changes):
        self.context = replace(self.context, settings=self.context.settings.model_copy(update=changes))

    def promote(self, model, task_count=300, input_hash=""):
        return self.promote_run(
            model, TrainingRun(input_hash, *split_dataset(create_dataset(task_count), self.versions)[:2])
        )

    def promote_run(self, model, run):
        return promote_candidate(self.context, self.models, Candidate(model, run, training_seconds=1.0))


@contextmanager
def open_fake_project(task_count=40):
    directory = create_project_directory(1, task_count)
    with open_database(directory.database_path) as database:
        yield FakeProject(ProjectContext(directory, database, parse_config(CONFIG), read_settings(keep_versions=4)))


class FakeImages:
    """The interface of TaskImages, with the image of `create_example` for each task."""

    is_host_down = False

    def __init__(self):
        self.errors = {}
        self.read_ids = []

    def prefetch(self, task_ids):
        pass

    def get_images(self, task):
        if task.id in self.errors:
            raise self.errors[task.id]
        self.read_ids.append(task.id)
        return [create_example(task.id).image]


class FakePredictionApi:
    """Records the queue predictions that are written, by task id, in the order of writing."""

    def __init__(self):
        self.writes = []

    def call(self, method, path, json):
        self.writes.append(json)
        return {"id": 1000 + json["task"]}
