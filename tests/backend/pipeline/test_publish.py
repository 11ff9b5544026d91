import numpy as np
import pytest

from boxloop.pipeline import publish
from boxloop.pipeline.preemption import TimeBudget
from boxloop.pipeline.publish import MIN_WRITE_COUNT, Publisher
from boxloop.services.models import CurrentModel
from boxloop.storage.database.tasks import SyncedTask
from boxloop.storage.job_state import Trigger
from boxloop_model.strategies.ranking import QueueEntry
from support.fake_model import NoisyModel
from support.fake_project import FakeImages, FakePredictionApi


def to_queue(task_ids):
    return [QueueEntry(task_id, is_random_sample=False) for task_id in task_ids]


@pytest.fixture
def api():
    return FakePredictionApi()


@pytest.fixture
def create_publisher(fake_project, api):
    def create(version_number=1, sync=lambda: None):
        api.writes.clear()
        model = NoisyModel(0.9, seed=version_number)
        model.thresholds = np.full(3, 0.3)
        time_budget = TimeBudget(fake_project.context.directory.job_state)
        current = CurrentModel(version_number, model)
        return Publisher(fake_project.context, FakeImages(), time_budget, current, api, "title", sync)

    return create


def get_written_ids(api):
    return [write["task"] for write in api.writes]


def test_a_new_order_gets_lower_scores_than_every_earlier_one(create_publisher, api):
    assert create_publisher().publish(to_queue([3, 1, 2]), is_final=True).is_complete
    first_scores = [write["score"] for write in api.writes]
    create_publisher().publish(to_queue([2, 5]), is_final=True)
    assert get_written_ids(api) == [2, 5]
    scores = [write["score"] for write in api.writes] + first_scores
    assert scores == sorted(set(scores))


def test_a_provisional_order_is_written_only_at_its_head_and_the_final_one_continues_it(create_publisher, api):
    queue = to_queue(range(1, 31))
    assert not create_publisher().publish(queue, is_final=False).is_complete
    assert len(api.writes) == MIN_WRITE_COUNT
    assert create_publisher().publish(queue, is_final=True).is_complete
    assert get_written_ids(api) == list(range(MIN_WRITE_COUNT + 1, 31))
    create_publisher().publish(queue, is_final=True)
    assert api.writes == []


def test_a_slow_head_is_cut_short_only_while_an_annotation_waits(create_publisher, api, fake_project, monkeypatch):
    monkeypatch.setattr(publish, "MAX_HEAD_SECONDS", 0)
    assert create_publisher().publish(to_queue(range(1, 6)), is_final=True).is_complete
    fake_project.context.directory.job_state.add_trigger(Trigger.EVENT)
    assert not create_publisher().publish(to_queue(range(6, 11)), is_final=True).is_complete
    assert get_written_ids(api) == [6, 7]


def test_a_task_that_is_annotated_meanwhile_is_not_written(create_publisher, api, fake_project):
    def annotate_task():
        fake_project.database.tasks.upsert([SyncedTask(2, [], [], False, None)])

    fake_project.context.directory.job_state.add_trigger(Trigger.EVENT)
    create_publisher(sync=annotate_task).publish(to_queue([1, 2, 3]), is_final=True)
    assert get_written_ids(api) == [1, 3]


def test_old_boxes_are_renewed_when_the_labeled_tasks_have_doubled_or_the_threshold_changes(
    create_publisher, api, fake_project
):
    def refresh(version_number, labeled_task_count):
        assert create_publisher(version_number).refresh(labeled_task_count).is_complete
        return get_written_ids(api)

    create_publisher().publish(to_queue([3, 1, 2]), is_final=True)
    scores = [write["score"] for write in api.writes]
    assert [refresh(1, 10), refresh(2, 19), refresh(3, 20)] == [[], [], [3, 1, 2]]
    assert [write["score"] for write in api.writes] == scores
    fake_project.update_settings(threshold=1.0)
    assert refresh(3, 20) == [3, 1, 2]
    assert not any(write["result"] for write in api.writes)


def test_a_rollback_to_before_the_last_refresh_rewrites_every_prediction_once(create_publisher, api, fake_project):
    for seed in range(2):
        fake_project.promote(NoisyModel(0.9, seed), 20)
    create_publisher(2).publish(to_queue([3, 1, 2]), is_final=True)
    create_publisher(2).refresh(20)
    fake_project.versions.pin(1)
    create_publisher(1).refresh(20)
    assert get_written_ids(api) == [3, 1, 2]
    create_publisher(1).refresh(20)
    assert api.writes == []
