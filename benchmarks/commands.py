"""The wall time of every command and page, in a small project and in a large one, on generated images."""

import argparse
import json
import time
from contextlib import contextmanager
from itertools import islice
from typing import NamedTuple

from boxloop.cli.demo.samples import SAMPLE_SIZE, SHAPES, generate_sample_image
from boxloop.server.auth import create_dashboard_link
from boxloop.storage.database import open_database
from boxloop_model.data.coco import to_coco_file
from boxloop_model.data.dataset import Label
from common import print_row
from installation import run_installation
from support.browser import open_browser_page
from support.processes import run_boxloop, wait_until

IMAGE_COUNT = 40  # more than can be encoded before the first ranked order is due
FILE_COUNT = 10


class ProjectSize(NamedTuple):
    task_count: int
    labeled_task_count: int
    image_size: tuple[int, int]
    """For the commands on files."""


PROJECT_SIZES = {"small": ProjectSize(100, 20, SAMPLE_SIZE), "large": ProjectSize(50_000, 300, (4000, 3000))}


@contextmanager
def report_wall_time(name):
    start_time = time.monotonic()
    yield
    print_row(name, f"{time.monotonic() - start_time:.1f} s")


def time_command(*arguments):
    with report_wall_time(f"`{arguments[0]}`"):
        run_boxloop(*arguments)


def has_ranked_task(database):
    return any(ranking.version_number is not None for ranking in database.rankings.get_all().values())


def time_first_order(deployment, project):
    time_command("connect", project.id)
    database_path = deployment.data.get_project(project.id).database_path
    with open_database(database_path) as database, report_wall_time("then the first ranked order"):
        wait_until(lambda: has_ranked_task(database))
        wait_until(lambda: database.queue.list_head(1) and deployment.get_status(project).stage in ("ranking", "idle"))


def time_pages(deployment):
    with open_browser_page() as page:
        with report_wall_time("the overview, with its chart"):
            with report_wall_time("the overview"):
                page.goto(create_dashboard_link(deployment.url, "boxloop", deployment.data.password))
                page.locator(".tile a").first.wait_for()
            page.locator(".plot svg").first.wait_for()
        for name, selector in {"Review": "text=Run ", "Find similar": ".pick img"}.items():
            with report_wall_time(name):
                page.get_by_role("link", name=name).click()
                page.locator(selector).first.wait_for()


def time_project_commands(deployment, size):
    project = deployment.create_project(size.task_count, connect=False)
    time_first_order(deployment, project)
    time_command("set", project.id, "--pause")
    tasks = (task for tasks, _ in deployment.client.iterate_task_pages(project.id, "id,data") for task in tasks)
    for task in islice(tasks, size.labeled_task_count):
        deployment.annotate_task(project, task | {"predictions": []})
    with report_wall_time(f"training on {size.labeled_task_count} tasks, and ranking"):
        run_boxloop("set", project.id, "--resume")
        deployment.wait_until_idle(project, timeout_seconds=3000)
    time_command("--help")
    time_command("dashboard")
    for name in ("status", "queue", "doctor", "audit", "review"):
        time_command(name, project.id)
    time_command("export", project.id, "--out", deployment.directory / "export")
    time_pages(deployment)
    time_command("rollback", project.id, deployment.data.get_project(project.id).versions.get_current_number())
    time_command("disconnect", project.id)


def time_file_commands(directory, image_size):
    image_directory = directory / "images"
    image_directory.mkdir()
    entries = []
    for seed in range(FILE_COUNT):
        image, boxes = generate_sample_image(seed)
        image.resize(image_size).save(image_directory / f"{seed}.jpg")
        entries.append(({"file_name": f"{seed}.jpg"}, boxes.resize(SAMPLE_SIZE, image_size)))
    labels = [Label(name) for name in SHAPES]
    pool_path = directory / "pool.json"
    test_path = directory / "test.json"
    pool_path.write_text(json.dumps(to_coco_file("Generated", labels, entries[: FILE_COUNT // 2])))
    test_path.write_text(json.dumps(to_coco_file("Generated", labels, entries[FILE_COUNT // 2 :])))
    model_directory = directory / "model"
    time_command("train", pool_path, "--images", image_directory, "--out", model_directory)
    time_command("predict", model_directory, test_path, "--images", image_directory, "--out", directory / "boxes.json")
    time_command("evaluate", model_directory, test_path, "--images", image_directory, "--out", directory / "report")
    time_command("simulate", directory, "--budgets", "3,5", "--seeds", "1", "--out", directory / "curves")


def main():
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("size", choices=PROJECT_SIZES)
    size = PROJECT_SIZES[parser.parse_args().size]
    with run_installation(IMAGE_COUNT, effort=0.1, shortlist=200, sync_seconds=600) as deployment:
        deployment.start("worker")
        time_project_commands(deployment, size)
        time_file_commands(deployment.directory, size.image_size)


if __name__ == "__main__":
    main()
