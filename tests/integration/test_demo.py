"""`boxloop demo`, driven through Label Studio's editor in Chromium."""

import os
import re
import signal
import socket
from pathlib import Path
from urllib.parse import urlsplit

from playwright.sync_api import expect

from boxloop.cli.demo import get_demo_model_dir
from boxloop.cli.demo.samples import SAMPLE_SIZE, SHAPES, generate_sample_image
from boxloop.cli.demo.servers import find_free_port, run_process
from boxloop.services.status import read_status
from boxloop.settings import read_settings
from boxloop.storage.data_directory import DataDirectory
from support.browser import log_in_to_label_studio, submit_in_editor
from support.images import create_shapes_png
from support.label_studio import copy_migrated_database
from support.processes import BOXLOOP, set_boxloop_settings, wait_for_status, wait_until

INSTRUCTIONS_PATTERN = re.compile(r"Open +(\S+)\s+Email +(\S+)\s+Password +(\S+).*MODEL_DIR=(\S+)", re.S)
PROJECT_ID = 1
TIMEOUT_MS = 120_000


def click_and_wait_for_next_task(page, button):
    with page.expect_response(lambda response: "next_task" in response.url) as response_info:
        button.click()
    task = response_info.value.json()
    expect(page.locator(".lsf-current-task__task-id")).to_contain_text(re.compile(f"^{task['id']}"), timeout=TIMEOUT_MS)
    page.wait_for_function("document.querySelector('img[alt=image]')?.naturalWidth")
    page.wait_for_timeout(1000)
    return task


def draw_true_boxes(page, task):
    boxes = generate_sample_image(int(Path(task["data"]["image"]).stem))[1]
    canvas = page.locator("canvas").first.bounding_box()
    xyxy_on_screen = boxes.xyxy_px * canvas["width"] / SAMPLE_SIZE[0] + [canvas["x"], canvas["y"]] * 2
    for (left, top, right, bottom), class_index in zip(xyxy_on_screen.tolist(), boxes.classes, strict=True):
        page.keyboard.press(str(class_index + 1))
        page.mouse.move(left, top)
        page.mouse.down()
        page.mouse.move(right, bottom, steps=4)
        page.mouse.up()
        page.wait_for_timeout(400)


def prefill_demo_directory(label_studio_program, feature_directory):
    """Spare the demo the migration of its database and the encoding of its images."""
    model_directory = get_demo_model_dir(read_settings().model_dir)
    copy_migrated_database(label_studio_program, model_directory.parent / "label-studio")
    (model_directory / "cache").mkdir(parents=True)
    (model_directory / "cache" / "features").symlink_to(feature_directory)


def test_the_demo_preannotates_in_the_label_stream_and_in_the_data_manager(
    page, label_studio_program, feature_directory, tmp_path, monkeypatch
):
    image_directory = tmp_path / "my images"
    image_directory.mkdir()
    for seed in range(7):
        (image_directory / f"{seed}.PNG").write_bytes(create_shapes_png(seed))
    set_boxloop_settings(monkeypatch, min_labels=3, effort=0.5)
    prefill_demo_directory(label_studio_program, feature_directory)
    port = find_free_port()
    log_path = tmp_path / "demo.log"
    command = [*BOXLOOP, "demo", str(image_directory), "--labels", ", ".join(SHAPES), "--port", str(port)]
    with run_process("demo", command, os.environ, log_path, f"http://127.0.0.1:{port}/health") as demo:
        instructions = wait_until(lambda: INSTRUCTIONS_PATTERN.search(log_path.read_text()), 120, log_path.read_text)
        project_url, email, password, model_directory = instructions.groups()
        monkeypatch.setenv("MODEL_DIR", model_directory)
        first_id = wait_for_status(PROJECT_ID, stage="idle").next_tasks[0].task_id

        log_in_to_label_studio(page, project_url, email, password)
        task = click_and_wait_for_next_task(page, page.get_by_text("Label All Tasks"))
        assert task["id"] == first_id
        for _ in range(3):
            draw_true_boxes(page, task)
            task = click_and_wait_for_next_task(page, page.get_by_test_id("bottombar-submit-button"))
        status = wait_for_status(PROJECT_ID, stage="idle", labels_used=3)

        skipped_id = task["id"]
        task = click_and_wait_for_next_task(page, page.get_by_test_id("bottombar-skip-button"))
        regions = page.locator(".lsf-outliner-item")
        expect(regions).to_have_count(len(task["predictions"][0]["result"]))
        assert regions.count() > 0

        last_id = [each.task_id for each in status.next_tasks if each.task_id != skipped_id][-1]
        # With the task in the URL, a table that loads later than the task resets the editor to no predictions.
        page.goto(project_url)
        page.locator(f".lsf-table-row:has(input[aria-label='Select Task {last_id}']) img").click()
        expect(regions.first).to_be_visible(timeout=TIMEOUT_MS)
        annotation = submit_in_editor(page)
        assert annotation["task"] == last_id
        assert {region["origin"] for region in annotation["result"]} == {"prediction"}

        backend_port = urlsplit(read_status(DataDirectory(read_settings()), None).server_url).port
        demo.send_signal(signal.SIGINT)
        assert demo.wait(60) == 0
    for released_port in (port, backend_port):
        socket.create_server(("127.0.0.1", released_port)).close()
