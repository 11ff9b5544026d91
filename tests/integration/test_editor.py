"""What Label Studio's editor saves from boxloop's suggestions and pre-annotations."""

import re
from contextlib import contextmanager

import numpy as np
import pytest
from playwright.sync_api import expect

from boxloop.cli.demo.project import create_label_config
from boxloop.cli.demo.samples import SAMPLE_SIZE, SHAPES
from boxloop.label_studio.corrections import count_annotation_corrections
from boxloop.label_studio.label_config import ImageSource, parse_config
from boxloop.label_studio.results.regions import get_bindings, read_boxes, write_regions
from boxloop.server import predictor
from boxloop_model.data.boxes import compute_iou_matrix
from boxloop_model.data.contours import convert_outline
from boxloop_model.data.outlined_boxes import attach_outlines, list_outlines, rasterize_object
from boxloop_model.data.outlines import compute_mask_iou
from boxloop_model.data.shapes import Shape
from support.browser import CHROMIUM, log_in_to_label_studio, open_browser_page, submit_in_editor
from support.label_studio import LOGIN, SHAPES_CONFIG, LabelStudioProject
from support.outlines import create_outlined_shapes, select_low_threshold
from support.scene import create_scene

SOURCE = ImageSource("image", None, "")
SELECT_TOOL = """name => {
    const manager = Htx.annotationStore.selected.names.get('image').getToolsManager();
    manager.selectTool(Object.values(manager.tools).find(tool => tool.fullName === name), true);
}"""


class Editor:
    """The labeling page of one task."""

    def __init__(self, page, label_studio_url):
        self.page = page
        self.label_studio_url = label_studio_url
        self.regions = page.locator(".lsf-outliner-item")

    def open_task(self, project, region_count, is_smart=False, auto_accept=False, row_index=0):
        settings = {"autoAnnotation": is_smart, "autoAcceptSuggestions": auto_accept}
        self.page.evaluate("s => { localStorage.clear(); Object.assign(localStorage, s); }", settings)
        # With the task in the URL, a table that loads later than the task resets the editor to no predictions.
        self.page.goto(f"{self.label_studio_url}/projects/{project.id}/data")
        self.page.locator(".lsf-table-row").nth(row_index).locator("img").last.click()
        self.page.wait_for_function("document.querySelector('img[alt=image]')?.naturalWidth")
        expect(self.regions).to_have_count(region_count, timeout=30_000)
        self.page.wait_for_function("Htx.annotationStore.selected.names.get('image').stageWidth > 1")

    def to_screen(self, x_px, y_px):
        canvas = self.page.locator("canvas").first.bounding_box()
        scale = canvas["width"] / SAMPLE_SIZE[0]
        return canvas["x"] + float(x_px) * scale, canvas["y"] + float(y_px) * scale

    def select_smart_tool(self, label, tool_name):
        if label:
            self.page.locator(".lsf-label").filter(has_text=label).dispatch_event("click")
        self.page.evaluate(SELECT_TOOL, f"{tool_name}-dynamic")

    @contextmanager
    def expect_suggestions(self):
        with self.page.expect_response("**/interactive-annotating*"):
            yield
        self.page.wait_for_function("!Htx.awaitingSuggestions")

    def draw_smart_rectangle(self, label, xyxy_px):
        self.select_smart_tool(label, "RectangleTool")
        with self.expect_suggestions():
            self.drag(xyxy_px[:2], xyxy_px[2:])

    def drag(self, start_px, end_px):
        self.page.mouse.move(*self.to_screen(*start_px))
        self.page.mouse.down()
        self.page.mouse.move(*self.to_screen(*end_px), steps=4)
        self.page.mouse.up()

    def click_smart_point(self, x_px, y_px, is_positive=True):
        """Return the number of suggestions after the click."""
        with self.expect_suggestions():
            if not is_positive:
                self.page.keyboard.down("Alt")
            self.page.mouse.click(*self.to_screen(x_px, y_px))
            self.page.keyboard.up("Alt")
        return self.page.evaluate("Htx.annotationStore.selected.suggestions.size")

    def accept_each_suggestion(self):
        """Click the check mark below each suggestion, again if the canvas ignored the click."""
        suggestions = "[...Htx.annotationStore.selected.suggestions.values()]"
        for _ in range(20):
            if not (boxes := self.page.evaluate(f"{suggestions}.map(r => [r.x + r.width / 2, r.y + r.height])")):
                return
            center_x, bottom_y = self.to_screen(*np.multiply(boxes[0], SAMPLE_SIZE) / 100)
            position = center_x + 16, bottom_y + 26
            self.page.mouse.move(*position, steps=2)
            self.page.mouse.click(*position)
            self.page.wait_for_timeout(500)
        raise AssertionError(f"{len(boxes)} suggestions remain after 20 clicks")


@pytest.fixture(scope="module")
def editor(label_studio_server):
    if not CHROMIUM:
        pytest.skip("chromium is not installed")
    with open_browser_page() as page:
        log_in_to_label_studio(page, f"{label_studio_server.url}/user/login/", LOGIN.email, LOGIN.password)
        yield Editor(page, label_studio_server.url)


def create_task(client, preannotated_boxes, config_xml=SHAPES_CONFIG, backend=None):
    """Create a project with one task of the scene, and return the project and the task's prediction."""
    project = LabelStudioProject(client, config_xml)
    config = parse_config(config_xml)
    task_id = project.upload_image("scene.png", create_scene().png)
    results = write_regions(
        preannotated_boxes, get_bindings(config.labels, config, SOURCE), SOURCE, SAMPLE_SIZE, "boxloop0"
    )
    version = "test"
    if backend:
        backend.connect(project)
        version = project.get_fields()["model_version"]
        backend.run_until_idle(project)
        for prediction in project.list_resources("predictions"):
            client.call("DELETE", f"/api/predictions/{prediction['id']}/")
    body = {"task": task_id, "result": results, "model_version": version}
    return project, client.call("POST", "/api/predictions/", json=body)


@pytest.mark.parametrize("mode", ["auto-accept", "accept all", "accept each"])
def test_the_smart_rectangle_saves_each_object_once(editor, client, backend, mode):
    expected = create_scene().boxes
    project, _ = create_task(client, expected[1:3], backend=backend)
    editor.open_task(project, 2, is_smart=True, auto_accept=mode == "auto-accept")
    editor.draw_smart_rectangle(SHAPES[0], expected.xyxy_px[0])
    if mode == "accept all":
        editor.page.get_by_test_id("bottombar-accept-suggestions-button").click()
    elif mode == "accept each":
        editor.accept_each_suggestion()
    results = submit_in_editor(editor.page)["result"]
    saved = read_boxes(results, parse_config(SHAPES_CONFIG), SOURCE, SAMPLE_SIZE).boxes
    ious = compute_iou_matrix(expected, saved)
    assert (len(results), saved.classes[ious.argmax(axis=1)].tolist()) == (4, expected.classes.tolist())
    assert (ious.max(axis=1) > [0.9, 0.99, 0.99, 0.6]).all()
    assert [result["id"] for result in results if result["origin"] == "prediction"] == ["boxloop0-0", "boxloop0-1"]


def raise_timeout(*_):
    raise TimeoutError


def test_a_call_without_suggestions_leaves_the_drawn_regions(editor, client, backend, monkeypatch):
    points = '<KeyPointLabels name="point" toName="image"><Label value="corner"/></KeyPointLabels>'
    config_xml = re.sub(r"<KeyPoint .*?/>", points, SHAPES_CONFIG)
    boxes = create_scene().boxes
    project, _ = create_task(client, boxes[1:2], config_xml, backend)
    editor.open_task(project, 1, is_smart=True, auto_accept=True)
    editor.select_smart_tool("corner", "KeyPointTool")
    with editor.expect_suggestions():
        editor.page.mouse.click(*editor.to_screen(300, 30))
    monkeypatch.setattr(predictor, "suggest_regions", raise_timeout)
    editor.draw_smart_rectangle(SHAPES[0], boxes.xyxy_px[0])
    results = submit_in_editor(editor.page)["result"]
    expected_types = ["keypointlabels", "rectanglelabels", "rectanglelabels"]
    assert sorted(result["type"] for result in results) == expected_types


@pytest.mark.parametrize("shape", [Shape.BOX, Shape.POLYGON, Shape.MASK])
def test_click_refine_and_accept_saves_exactly_one_region_before_any_label(editor, client, backend, shape):
    config_xml = create_label_config(SHAPES, shape)
    boxes = create_scene().boxes
    project, _ = create_task(client, boxes[:0], config_xml, backend)
    editor.open_task(project, 0, is_smart=True)
    editor.select_smart_tool(None, "KeyPointTool")
    left, top, _, _ = boxes.xyxy_px[0]
    assert editor.click_smart_point(left + 50, top + 60) == 1
    assert editor.click_smart_point(left + 60, top + 80) == 1
    assert editor.click_smart_point(left + 10, top + 20, is_positive=False) == 1
    editor.page.get_by_test_id("bottombar-accept-suggestions-button").click()
    (result,) = submit_in_editor(editor.page)["result"]
    config = parse_config(config_xml)
    saved = read_boxes([result], config, SOURCE, SAMPLE_SIZE).boxes
    assert result["type"] == config.bindings[0].control_type
    assert compute_iou_matrix(saved, boxes)[0, 0] > 0.8
    triangle_fraction = rasterize_object(saved, 0, SAMPLE_SIZE).area_px / saved.areas_px[0]
    assert triangle_fraction == pytest.approx(1 if shape == Shape.BOX else 0.5, abs=0.1)


@pytest.mark.parametrize("shape", [Shape.POLYGON, Shape.MASK])
def test_an_outline_project_gets_pre_annotations_that_can_be_edited_and_submitted(editor, client, backend, shape):
    config_xml = create_label_config(SHAPES, shape)
    config = parse_config(config_xml)
    project = LabelStudioProject(client, config_xml)
    project.add_shapes([0, 1])
    for task_id, seed in project.seeds_by_task.items():
        regions = write_regions(create_outlined_shapes(seed), config.bindings, SOURCE, SAMPLE_SIZE, "true")
        project.submit_annotation(task_id, regions)
    (task_id,) = project.add_shapes([1])
    backend.update_settings(threshold=None)
    backend.connect(project)
    backend.run_until_idle(project)
    model = backend.services.models.load_current(backend.get_directory(project).versions).model
    backend.update_settings(threshold=select_low_threshold(model, 1))
    backend.run_until_idle(project)

    (prediction,) = project.list_queue_predictions()
    predicted = read_boxes(prediction["result"], config, SOURCE, SAMPLE_SIZE).boxes
    truth = create_outlined_shapes(1)
    first_mask = rasterize_object(predicted, 0, SAMPLE_SIZE)
    assert max(compute_mask_iou(first_mask, mask) for mask in list_outlines(truth)) > 0.85
    editor.open_task(project, len(predicted), row_index=2)
    editor.regions.first.click()
    editor.page.wait_for_function("Htx.annotationStore.selected.selectedRegions.length")
    selected_id = editor.page.evaluate("Htx.annotationStore.selected.selectedRegions[0].cleanId")
    (value,) = [result["value"] for result in prediction["result"] if result["id"] == selected_id]
    start_px = np.multiply(value["points"][0], SAMPLE_SIZE) / 100 if shape == Shape.POLYGON else np.array([300, 20])
    editor.drag(start_px, start_px + 15)
    annotation = submit_in_editor(editor.page)
    corrections = count_annotation_corrections(annotation, project.list_resources("predictions"))
    assert (annotation["task"], corrections[:5]) == (task_id, (len(predicted) - 1, 1, 0, 0, 0))
    assert len(read_boxes(annotation["result"], config, SOURCE, SAMPLE_SIZE).boxes) == len(predicted)


def test_bitmasks_and_rotated_boxes_survive_the_editor(editor, client):
    masks = create_outlined_shapes(3)
    rotated = [convert_outline(mask, Shape.ROTATED, SAMPLE_SIZE) for mask in list_outlines(masks)]
    bitmask_config = SHAPES_CONFIG.replace("RectangleLabels", "BitmaskLabels")
    for config_xml, boxes in ((bitmask_config, masks), (SHAPES_CONFIG, attach_outlines(masks, rotated, SAMPLE_SIZE))):
        project, prediction = create_task(client, boxes, config_xml)
        editor.open_task(project, len(boxes))
        annotation = submit_in_editor(editor.page)
        saved = read_boxes(annotation["result"], parse_config(config_xml), SOURCE, SAMPLE_SIZE).boxes
        assert count_annotation_corrections(annotation, [prediction]).accepted == len(boxes)
        for index in range(len(boxes)):
            assert compute_mask_iou(*(rasterize_object(each, index, SAMPLE_SIZE) for each in (boxes, saved))) > 0.99


def test_nested_labels_survive_the_editor(editor, client):
    tree = '<Choice value="animal" alias="A"><Choice value="cat"/><Choice value="dog"/></Choice><Choice value="tree"/>'
    controls = [
        f'<Choices name="kind" toName="image" perRegion="true" allowNested="true">{tree}</Choices>',
        f'<Taxonomy name="kind" toName="image" perRegion="true" leafsOnly="true">{tree}</Taxonomy>',
    ]
    for control in controls:
        config_xml = f'<View><Image name="image" value="$image"/><Rectangle name="box" toName="image"/>{control}</View>'
        project, _ = create_task(client, create_scene().boxes[1:3], config_xml)
        editor.open_task(project, 2)
        editor.regions.last.click()
        selected = editor.page.evaluate("Htx.annotationStore.selected.names.get('kind').selectedValues()")
        assert selected == [["A", "dog"]]
        saved = read_boxes(submit_in_editor(editor.page)["result"], parse_config(config_xml), SOURCE, SAMPLE_SIZE)
        assert (saved.boxes.classes.tolist(), saved.excluded) == ([0, 1], {})


def test_a_reloaded_draft_without_any_remaining_pre_annotation_is_aided(editor, client):
    project, prediction = create_task(client, create_scene().boxes[1:3])
    editor.open_task(project, 2)
    with editor.page.expect_response(
        lambda r: "/drafts" in r.url and r.request.method != "GET" and not r.json()["result"]
    ):
        for _ in range(2):
            editor.regions.first.click()
            editor.page.keyboard.press("Backspace")
    editor.open_task(project, 0)
    annotation = submit_in_editor(editor.page)
    corrections = count_annotation_corrections(annotation, [prediction])
    assert annotation["parent_prediction"] is None
    assert (corrections.shown, corrections.deleted, corrections.accepted) == (2, 2, 0)
