"""Which projects are prepared for clicks."""

from queue import SimpleQueue

from boxloop.cli.demo.project import create_label_config
from boxloop.server.click_preparation import ClickPreparer
from boxloop_model.data.shapes import Shape
from support.fake_project import create_project_directory


def test_a_box_project_is_prepared_only_after_a_click_and_a_polygon_project_at_once():
    prepared = SimpleQueue()
    preparer = ClickPreparer(lambda directory, task_id: prepared.put((directory.id, task_id)))
    boxes = create_project_directory(1, 3, create_label_config(["cat"]))
    polygons = create_project_directory(2, 3, create_label_config(["cat"], Shape.POLYGON))
    preparer.schedule(boxes, [1])
    preparer.schedule(polygons, [2])
    assert prepared.get(timeout=60) == (2, 2)
    preparer.record_click(boxes.id)
    preparer.schedule(boxes, [3])
    assert prepared.get(timeout=60) == (1, 3)
