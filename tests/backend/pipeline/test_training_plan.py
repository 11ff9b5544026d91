"""When a cycle trains, and on what."""

from dataclasses import replace

import pytest

from boxloop.pipeline.dataset import ProjectDataset
from boxloop.pipeline.image_outages import ImageOutageError
from boxloop.pipeline.training_plan import plan_training
from boxloop.storage.version_records import CHALLENGER_HASH
from boxloop_model.errors import ImageError, ImageUnavailableError
from support.fake_model import NoisyModel
from support.fake_project import create_dataset


def create_plan(project, dataset, is_forced=False, has_pretrained_class=False):
    is_model_loadable = project.models.load_current(project.versions).model is not None
    return plan_training(project.context, dataset, is_model_loadable, lambda: has_pretrained_class, is_forced)


def describe_runs(plan):
    return [(run.is_preliminary, len(run.train_set.task_ids)) for run in plan.runs]


def train(project, dataset, model=None, **options):
    return project.promote_run(model or NoisyModel(0.9), create_plan(project, dataset, **options).runs[-1])


def lose_images(project, dataset, task_ids, error=None):
    for task_id in task_ids:
        project.database.images.set_error(project.database.tasks.get(task_id), error or ImageError("404"))
    return replace(dataset.exclude(task_ids), unreadable_task_ids=list(task_ids))


def test_training_starts_at_the_minimum_or_on_request(fake_project):
    assert describe_runs(create_plan(fake_project, create_dataset(1))) == [(True, 1), (False, 1)]
    fake_project.update_settings(detector="ssd")
    assert "starts at 5" in create_plan(fake_project, create_dataset(4)).status_message
    assert describe_runs(create_plan(fake_project, create_dataset(4))) == []
    assert describe_runs(create_plan(fake_project, create_dataset(4), is_forced=True)) == [(True, 4), (False, 4)]
    assert describe_runs(create_plan(fake_project, create_dataset(30))) == [(True, 20), (False, 30)]


def test_a_pretrained_class_gets_a_model_at_once_and_tasks_without_boxes_from_the_minimum(fake_project):
    fake_project.update_settings(min_labels=5)
    assert describe_runs(create_plan(fake_project, create_dataset(4), has_pretrained_class=True)) == [(False, 0)]
    by_task = {i: [replace(e, boxes=e.boxes[:0])] for i, (e,) in create_dataset(5).by_task.items()}
    assert describe_runs(create_plan(fake_project, ProjectDataset(by_task), has_pretrained_class=True)) == [(False, 5)]


def test_each_annotation_gets_a_preliminary_model_and_the_full_training_waits_for_idle_time(fake_project):
    train(fake_project, create_dataset(30))
    preliminary_run, full_run = create_plan(fake_project, create_dataset(31)).runs
    assert (preliminary_run.is_deferrable, full_run.is_deferrable) == (False, True)
    assert not create_plan(fake_project, create_dataset(31), is_forced=True).runs[-1].is_deferrable
    fake_project.promote_run(NoisyModel(0.9), preliminary_run)
    assert describe_runs(create_plan(fake_project, create_dataset(31))) == [(False, 31)]
    assert describe_runs(create_plan(fake_project, create_dataset(90))) == [(True, 51), (False, 90)]


def test_a_rejected_preliminary_model_is_not_repeated_and_does_not_prevent_the_full_training(fake_project):
    train(fake_project, create_dataset(30))
    preliminary_run = create_plan(fake_project, create_dataset(31)).runs[0]
    assert fake_project.promote_run(NoisyModel(0.1), preliminary_run).rejection_reason
    assert describe_runs(create_plan(fake_project, create_dataset(31))) == [(False, 31)]


def test_a_full_detector_has_preliminary_models_only_before_its_first_full_training(fake_project):
    fake_project.update_settings(detector="ssd")
    fake_project.promote_run(NoisyModel(0.9), create_plan(fake_project, create_dataset(5)).runs[0])
    assert describe_runs(create_plan(fake_project, create_dataset(6))) == [(True, 6), (False, 6)]
    (full_run,) = create_plan(fake_project, create_dataset(5)).runs
    assert not full_run.is_deferrable
    fake_project.promote_run(NoisyModel(0.9), full_run)
    assert describe_runs(create_plan(fake_project, create_dataset(6))) == [(False, 6)]


def test_a_rollback_skips_the_preliminary_model_and_pruning_keeps_the_warm_start(fake_project):
    first_number = train(fake_project, create_dataset(30)).number
    for task_count in range(31, 37):
        fake_project.promote_run(NoisyModel(0.9), create_plan(fake_project, create_dataset(task_count)).runs[0])
    assert fake_project.versions.list_numbers() == [first_number, 5, 6, 7]
    train(fake_project, create_dataset(36))
    fake_project.versions.pin(None)
    assert fake_project.versions.get_current().labeled_task_count == 35


@pytest.mark.parametrize(
    ("changes", "run_count"), [({}, 0), ({"threshold": 0.5}, 0), ({"seed": 1}, 2), ({"effort": 2}, 2)]
)
def test_the_same_annotations_are_trained_again_only_with_other_training_settings(fake_project, changes, run_count):
    train(fake_project, create_dataset(30))
    fake_project.update_settings(**changes)
    assert len(create_plan(fake_project, create_dataset(30)).runs) == run_count


def test_inputs_that_gave_a_rejected_model_are_not_trained_again(fake_project):
    train(fake_project, create_dataset(30))
    assert train(fake_project, create_dataset(31), NoisyModel(0.1)).rejection_reason
    assert describe_runs(create_plan(fake_project, create_dataset(31))) == []
    assert describe_runs(create_plan(fake_project, create_dataset(32))) == [(True, 32), (False, 32)]


def test_inputs_whose_model_a_challenger_has_replaced_are_not_trained_again(fake_project):
    train(fake_project, create_dataset(300), NoisyModel(0.6))
    assert not fake_project.promote(NoisyModel(1.0, name="ssd"), input_hash=CHALLENGER_HASH).rejection_reason
    assert describe_runs(create_plan(fake_project, create_dataset(300))) == []
    assert describe_runs(create_plan(fake_project, create_dataset(301))) == [(True, 271), (False, 271)]


def test_a_pinned_version_blocks_even_a_forced_training(fake_project):
    fake_project.versions.pin(train(fake_project, create_dataset(30)).number)
    plan = create_plan(fake_project, create_dataset(31), is_forced=True)
    assert plan.is_blocked
    assert not plan.runs


def test_the_model_is_withdrawn_when_its_annotations_are_deleted_but_not_when_they_conflict(fake_project):
    train(fake_project, create_dataset(5))
    assert create_plan(fake_project, ProjectDataset()).withdraws_model
    assert not create_plan(fake_project, ProjectDataset(conflict_task_ids=[1, 2, 3, 4, 5])).withdraws_model


def test_small_losses_of_images_add_up_until_training_is_blocked(fake_project):
    dataset = create_dataset(30)
    train(fake_project, dataset)
    assert train(fake_project, lose_images(fake_project, dataset, [1, 2])).lost_task_ids == [1, 2]
    remainder = lose_images(fake_project, dataset, [1, 2, 3, 4])
    plan = create_plan(fake_project, remainder)
    assert plan.is_blocked
    assert "4 of 30 labeled tasks cannot be read" in plan.status_message
    assert train(fake_project, remainder, is_forced=True).lost_task_ids == []


@pytest.mark.parametrize("is_forced", [False, True])
def test_an_outage_fails_training_with_its_cause(fake_project, is_forced):
    train(fake_project, create_dataset(30))
    remainder = lose_images(fake_project, create_dataset(35), range(1, 30), ImageUnavailableError("answered 503"))
    with pytest.raises(ImageOutageError, match=r"29 of 35.*answered 503"):
        create_plan(fake_project, remainder, is_forced)


def test_the_open_vocabulary_detector_trains_from_one_task_unless_a_minimum_is_set(fake_project):
    def plan_one_task(**changes):
        settings = fake_project.context.settings.model_copy(update={"detector": "open-vocabulary", **changes})
        context = replace(fake_project.context, settings=settings)
        return describe_runs(plan_training(context, create_dataset(1), False, lambda: True, is_forced=False))

    assert plan_one_task() == [(False, 1)]
    assert plan_one_task(min_labels=5) == [(False, 0)]
