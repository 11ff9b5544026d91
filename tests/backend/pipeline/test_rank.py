import math

import numpy as np
import pytest

from boxloop.pipeline import rank
from boxloop.pipeline.preemption import PreemptedError, TimeBudget
from boxloop.services.models import CurrentModel
from boxloop.services.queue_listing import list_ranked_tasks
from boxloop.storage.job_state import Trigger
from boxloop_model.data.postprocess import filter_detections
from boxloop_model.errors import ImageError
from support.fake_model import NoisyModel, create_example
from support.fake_project import FakeImages


def create_model():
    model = NoisyModel(0.9)
    model.feature_space = "fake"
    model.thresholds = np.full(3, 0.3)
    return model


def create_ranker(project, images, version_number=1):
    time_budget = TimeBudget(project.context.directory.job_state)
    return rank.Ranker(project.context, images, time_budget, CurrentModel(version_number, create_model()))


@pytest.fixture
def project(fake_project):
    fake_project.update_settings(strategy="confidence")
    return fake_project


def test_the_queue_follows_the_strategy_with_one_random_sample_in_ten(project):
    ranker = create_ranker(project, FakeImages())
    assert ranker.update_features(math.inf)
    queue = ranker.create_queue([])
    assert [index for index, entry in enumerate(queue, 1) if entry.is_random_sample] == [10, 20, 30, 40]
    ranked_images = [create_example(entry.id).image for entry in queue if not entry.is_random_sample]
    confidences = [create_model().predict(image).confidences.max() for image in ranked_images]
    assert confidences == sorted(confidences, reverse=True)


def test_features_are_computed_once_per_version_and_strategy(project):
    def count_reads(version_number):
        images = FakeImages()
        create_ranker(project, images, version_number).update_features(math.inf)
        return len(images.read_ids)

    assert [count_reads(1), count_reads(1), count_reads(2)] == [40, 0, 40]
    project.update_settings(strategy="uncertainty")
    assert count_reads(2) == 40


def test_an_event_ends_the_ranking_and_an_unreadable_image_does_not(project, monkeypatch):
    images = FakeImages()
    images.errors[7] = ImageError("404")
    assert create_ranker(project, images).update_features(math.inf)
    assert project.database.acquisition.count_with_features(1) == 39

    monkeypatch.setattr(rank, "MIN_SECONDS", 0)
    project.context.directory.job_state.add_trigger(Trigger.EVENT)
    assert not create_ranker(project, images, version_number=2).update_features(math.inf)
    assert project.database.acquisition.count_with_features(2) == 0


def test_a_slow_download_ends_the_ranking_and_keeps_what_is_done(project):
    images = FakeImages()
    images.errors[7] = PreemptedError()
    assert not create_ranker(project, images).update_features(math.inf)
    assert 0 < project.database.acquisition.count_with_features(1) == len(images.read_ids) < 40


def test_every_ranked_task_gets_its_score_and_confidence_from_one_prediction(project, monkeypatch):
    project.update_settings(queue_length=5)
    predicted_keys = []
    predict = NoisyModel.predict

    def predict_and_record(model, image):
        predicted_keys.append(image.key)
        return predict(model, image)

    monkeypatch.setattr(NoisyModel, "predict", predict_and_record)
    ranker = create_ranker(project, FakeImages())
    ranker.update_features(math.inf)
    ranker.create_queue([])
    assert len(project.database.rankings.get_all()) == 5
    assert ranker.explain_remaining_tasks()
    assert len(predicted_keys) == 40

    tasks = list_ranked_tasks(project.context.settings, project.context.directory)
    assert [task.score for task in tasks] == sorted((task.score for task in tasks), reverse=True)
    assert len(tasks) == 40
    for task in tasks:
        boxes = create_model().predict(create_example(task.task_id).image)
        assert (task.measure, task.score, task.version) == ("confidence", pytest.approx(boxes.confidences.max()), 1)
        assert task.confidence == pytest.approx(filter_detections(boxes, 0.3).confidences.mean(), abs=0.001)

    project.update_settings(strategy="uncertainty")
    create_ranker(project, FakeImages()).update_features(math.inf)
    assert project.database.rankings.get_all() == {}
