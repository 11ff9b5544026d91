"""A whole installation as separate processes, each of which can be killed and restarted."""

import ipaddress
import os
import random
import threading
from contextlib import ExitStack, contextmanager
from pathlib import Path
from urllib.parse import urlsplit

from boxloop.cli.demo.samples import SAMPLE_SIZE, SHAPES, generate_sample_image
from boxloop.cli.demo.servers import find_free_port, run_label_studio, run_process
from boxloop.label_studio.client import LabelStudioClient
from boxloop.services.status import read_status
from boxloop.settings import read_settings
from boxloop.storage.data_directory import DataDirectory
from support.file_server import run_file_server
from support.images import create_shapes_png
from support.label_studio import LOGIN, LabelStudioProject, get_prediction_id, to_regions
from support.processes import BOXLOOP, HANG_TIMEOUT_SECONDS, run_boxloop, wait_until

DOTLESS_LOOPBACK_HOST = str(int(ipaddress.ip_address("127.0.0.1")))
"""A form of 127.0.0.1 that Label Studio accepts for a backend and, like a Compose service name, not for a webhook."""
IMPORT_BATCH_SIZE = 5000
MAX_BOX_OFFSET_PX = 2


class Deployment(ExitStack):
    """The processes are named "label-studio", "redis" and "server". Any other name is a worker.

    The tasks are copies of `image_count` images under distinct URLs, so that little needs encoding.
    """

    def __init__(self, label_studio_program, directory, image_count=8):
        super().__init__()
        self.directory = directory
        self.label_studio_directory = directory / "label-studio"
        self.processes = {}
        self.labeled_ids_by_project = {}
        self._label_studio_program = label_studio_program
        self._image_count = image_count
        self._rng = random.Random(0)
        self.ports = {name: find_free_port() for name in ("label-studio", "redis", "server")}
        self.url = f"http://127.0.0.1:{self.ports['server']}"
        self.redis_url = f"redis://127.0.0.1:{self.ports['redis']}"
        self.client = LabelStudioClient(f"http://127.0.0.1:{self.ports['label-studio']}", LOGIN.token)
        self.environment = {"LABEL_STUDIO_URL": self.client.url, "LABEL_STUDIO_API_KEY": LOGIN.token}
        files = {f"/{seed}.png": create_shapes_png(seed) for seed in range(image_count)}
        self._image_host_url, _ = self.enter_context(run_file_server(files))

    @property
    def data(self):
        return DataDirectory(read_settings())

    def start(self, *names, prefix=()):
        """`prefix` is put before a worker's command."""
        for name in names:
            self.processes[name] = self.enter_context(self._run_process(name, prefix))

    def kill(self, name):
        self.processes[name].kill()
        self.processes[name].wait()

    def create_project(self, task_count, connect=True):
        project = LabelStudioProject(self.client)
        for start in range(0, task_count, IMPORT_BATCH_SIZE):
            indices = range(start, min(start + IMPORT_BATCH_SIZE, task_count))
            urls = [f"{self._image_host_url}/{index % self._image_count}.png?{index}" for index in indices]
            project.add_tasks([{"image": url} for url in urls])
        self.labeled_ids_by_project[project.id] = set()
        if connect:
            run_boxloop("connect", project.id)
        return project

    def annotate_task(self, project, task=None):
        """Label and return `task`, or the next one. A random offset makes each annotation a new training example."""
        task = task or project.fetch_next_task()
        seed = int(Path(urlsplit(task["data"]["image"]).path).stem)
        boxes = generate_sample_image(seed)[1]
        offset_px = self._rng.uniform(-MAX_BOX_OFFSET_PX, MAX_BOX_OFFSET_PX)
        regions = to_regions(boxes.with_coordinates(boxes.xyxy_px + offset_px), SHAPES, SAMPLE_SIZE)
        project.submit_annotation(task["id"], regions, parent_prediction=get_prediction_id(task))
        self.labeled_ids_by_project[project.id].add(task["id"])
        return task

    def get_status(self, project):
        return read_status(self.data, project.id).projects[0]

    def list_errors(self, project):
        """Return the current errors of the server and of the project."""
        status = read_status(self.data, project.id)
        errors = [status.server_problem] if status.server_problem else []
        return errors + [each.last_error for each in status.projects if each.failing]

    def wait_until_idle(self, project, timeout_seconds=HANG_TIMEOUT_SECONDS):
        """Wait until the newest version has every annotation and no work is left. Return the status."""

        def get_idle_status():
            status = self.get_status(project)
            versions = self.data.get_project(project.id).versions.list_newest_first()
            used_ids = {*versions[0].task_ids, *versions[0].validation_task_ids} if versions else set()
            is_idle = status.stage == "idle" and not status.failing
            return status if is_idle and used_ids == self.labeled_ids_by_project[project.id] else None

        return wait_until(get_idle_status, timeout_seconds, lambda: self.get_status(project))

    def _run_process(self, name, worker_prefix):
        port = self.ports.get(name)
        health_url = None
        match name:
            case "label-studio":
                program = self._label_studio_program
                return run_label_studio(program, self.label_studio_directory, port, LOGIN, self.directory)
            case "redis":
                command = ["redis-server", "--bind", "127.0.0.1", "--port", str(port), "--save", ""]
            case "server":
                command = [*BOXLOOP, "serve", "--port", str(port), "--redis", self.redis_url]
                health_url = f"{self.url}/health"
            case _:
                command = [*worker_prefix, *BOXLOOP, "worker", "--redis", self.redis_url]
        return run_process(name, command, os.environ, self.directory / f"{name}.log", health_url)


@contextmanager
def run_periodically(function, get_interval_seconds):
    """Call `function` repeatedly in a thread. Its first exception ends the calls, and is raised on exit."""
    stop_event = threading.Event()
    errors = []

    def call_until_stopped():
        try:
            while not stop_event.wait(get_interval_seconds()):
                function()
        except Exception as error:
            errors.append(error)

    thread = threading.Thread(target=call_until_stopped)
    thread.start()
    try:
        yield
    finally:
        stop_event.set()
        thread.join()
    if errors:
        raise errors[0]
