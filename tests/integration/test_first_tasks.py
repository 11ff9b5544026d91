"""A new project gets boxes from its labels' names, and a new model after each annotation."""

from boxloop.cli.demo.samples import SAMPLE_SIZE, SHAPES
from boxloop_model.evaluation.corrections import LENIENT_ACCEPTED_IOU, count_corrections
from support.label_studio import LabelStudioProject, read_prediction_boxes


def test_every_task_has_right_boxes_from_a_model_of_all_annotations(client, backend, get_cached_trainer):
    backend.services.models.registry = get_cached_trainer(open_vocabulary=True, effort=0.05)
    backend.update_settings(strategy="default", threshold=None, min_labels=1)
    project = LabelStudioProject(client)
    project.add_shapes(range(4))
    backend.connect(project)
    for labeled_count in range(3):
        backend.run_cycle(project)
        status = backend.get_status(project)
        assert (status.labels_used, status.last_error) == (labeled_count, None)
        task = project.fetch_next_task()
        shown = read_prediction_boxes(task["predictions"][0], SHAPES, SAMPLE_SIZE)
        assert count_corrections(shown, project.get_true_boxes(task["id"]), LENIENT_ACCEPTED_IOU)["accepted"]
        project.annotate_shapes(task["id"])
