from dataclasses import replace

from boxloop.cli.formatting import format_status
from boxloop.label_studio.results.regions import filter_region_results
from boxloop.pipeline.dataset import load_dataset, record_malformed_regions, split_dataset
from boxloop.server.dashboard.problems import iterate_problems
from boxloop.services.status import read_status
from boxloop.storage.data_directory import DataDirectory
from boxloop.storage.database.tasks import SyncedTask
from boxloop_model.data.boxes import Boxes
from support.fake_project import FakeImages, create_dataset
from support.regions import IMAGE_SOURCE, create_result


def test_a_random_sample_that_a_rare_class_needs_is_trained_on(fake_project):
    dataset = create_dataset(200)
    for task_id, (example,) in dataset.by_task.items():
        classes = [2 if task_id == 50 else 0] * len(example.boxes)
        dataset.by_task[task_id] = [replace(example, boxes=Boxes.from_classes(example.boxes.xyxy_px, classes, 3))]
    split = split_dataset(dataset, fake_project.versions)
    assert 50 in split.train_set.by_task
    assert len(split.validation_set.by_task) == 19


def test_a_copy_of_a_training_image_is_never_validated_on(fake_project):
    dataset = create_dataset(200)
    dataset.by_task[1] = [replace(dataset.by_task[50][0])]
    assert split_dataset(dataset, fake_project.versions).validation_set.task_ids == [
        task_id for task_id in range(10, 201, 10) if task_id != 50
    ]


def test_malformed_regions_are_reported_with_their_task_until_they_are_corrected(fake_project, caplog):
    context = fake_project.context

    def sync_and_read_status(points):
        value = {"points": points, "polygonlabels": ["a"]}
        results = filter_region_results([create_result("outline", "polygonlabels", value, name) for name in "ab"])
        context.database.tasks.upsert([SyncedTask(7, [IMAGE_SOURCE], results, False, None)])
        record_malformed_regions(context, load_dataset(context, FakeImages()))
        return read_status(DataDirectory(context.settings), 1)

    sync_and_read_status([5, "a"])
    status = sync_and_read_status([5, "a"])
    (problem,) = iterate_problems(status.projects[0], None, None)
    assert (problem.task_ids, "over a limit: 2." in problem.text) == ([7], True)
    assert "2 regions are left out; draw them again in 1 tasks: 7" in "\n".join(format_status(status))
    assert caplog.text.count("2 regions of task 7") == 1
    assert sync_and_read_status([[5, 5], [9, 9], [5, 9]]).projects[0].malformed_regions == {}
