"""The running product under load. Tasks are copies of a few images, so their features are in the cache."""

import argparse
import copy
import json
import os
import random
import threading
import time
from contextlib import ExitStack, contextmanager
from functools import partial
from http.server import BaseHTTPRequestHandler, ThreadingHTTPServer
from typing import NamedTuple

import httpx
import numpy as np

from boxloop.label_studio.client import LabelStudioClient
from boxloop.storage.database import open_database
from boxloop_model.utils.progress import Stage
from installation import compute_directory_mb, read_resident_mb, run_installation
from support.deployment import run_periodically
from support.label_studio import LOGIN
from support.processes import run_boxloop, wait_until

ANNOTATOR_COUNT = 10
LATENCY_TEST_SECONDS = 90
RANKED_IMAGE_COUNT = 64
ENDURANCE_CYCLE_COUNT = 500


def create_trained_project(deployment, task_count):
    project = deployment.create_project(task_count, connect=False)
    for _ in range(5):
        deployment.annotate_task(project)
    run_boxloop("connect", project.id)
    deployment.wait_until_idle(project, timeout_seconds=3000)
    return project


def format_memory(deployment):
    return ", ".join(f"{name} {read_resident_mb(deployment.processes[name]):.0f} MB" for name in ("worker", "server"))


def time_new_order(deployment, project):
    """Return the seconds from a submission until the head of the queue has the new model's boxes."""
    directory = deployment.data.get_project(project.id)
    previous_number = directory.versions.get_current_number()
    deployment.annotate_task(project)
    start_time = time.monotonic()
    with open_database(directory.database_path) as database:
        wait_until(lambda: database.queue.list_head(1)[0].version_number > previous_number)
    seconds = time.monotonic() - start_time
    deployment.wait_until_idle(project)
    return seconds


def measure_size():
    """Time a new order, the dashboard's data and `status` at 5,000 and at 50,000 tasks."""
    with run_installation(effort=0.25, shortlist=200, queue_length=12, sync_seconds=600) as deployment:
        deployment.start("worker")
        for task_count in (5000, 50_000):
            project = create_trained_project(deployment, task_count)
            order_seconds = np.median([time_new_order(deployment, project) for _ in range(3)])
            login = ("boxloop", deployment.data.password)
            response = httpx.get(f"{deployment.url}/api/projects/{project.id}", auth=login).raise_for_status()
            start_time = time.monotonic()
            run_boxloop("status", project.id)
            print(
                f"{task_count} tasks: new order after {order_seconds:.1f} s; {format_memory(deployment)}; "
                f"dashboard data {response.elapsed.total_seconds():.2f} s; "
                f"status {time.monotonic() - start_time:.1f} s",
                flush=True,
            )


@contextmanager
def run_instant_backend(result):
    """Yield the URL of a backend that answers every request with the regions `result`."""
    body = json.dumps({"model_version": "instant", "results": [{"result": result, "score": 0.5}]}).encode()

    class Handler(BaseHTTPRequestHandler):
        def do_POST(self):
            self.rfile.read(int(self.headers.get("Content-Length", 0)))
            self.send_response(200)
            self.send_header("Content-Length", str(len(body)))
            self.end_headers()
            self.wfile.write(body)

        do_GET = do_POST

        def log_message(self, *_):
            pass

    with ThreadingHTTPServer(("127.0.0.1", 0), Handler) as server:
        threading.Thread(target=server.serve_forever, daemon=True).start()
        yield f"http://127.0.0.1:{server.server_port}"
        server.shutdown()


def create_annotator_client(admin_client, index):
    """Sign up a new account, and return a client with its token."""
    path = f"/user/signup/?token={admin_client.call('GET', '/api/invite')['token']}"
    form = {"email": f"annotator{index}@example.com", "password": LOGIN.password, "how_find_us": "Other"}
    with httpx.Client(base_url=admin_client.url) as session:
        session.get(path)
        session.post(path, data=form | {"csrfmiddlewaretoken": session.cookies["csrftoken"]})
        return LabelStudioClient(admin_client.url, session.get("/api/current-user/token").json()["token"])


def report_latency(name, deployment, project, clients):
    wait_seconds = []
    health_seconds = []
    stages = []
    job_state = deployment.data.get_project(project.id).job_state

    def annotate_next_task(client):
        annotator_project = copy.copy(project)
        annotator_project.client = client
        start_time = time.monotonic()
        task = annotator_project.fetch_next_task()
        wait_seconds.append(time.monotonic() - start_time)
        deployment.annotate_task(annotator_project, task)

    def sample_server(session):
        health_seconds.append(session.get(f"{deployment.url}/health").elapsed.total_seconds())
        stages.append(job_state.read_state().stage)

    with httpx.Client() as session, ExitStack() as threads:
        threads.enter_context(run_periodically(partial(sample_server, session), lambda: 0.2))
        for index, client in enumerate(clients):
            get_interval_seconds = partial(random.Random(index).uniform, 2, 18)
            threads.enter_context(run_periodically(partial(annotate_next_task, client), get_interval_seconds))
        time.sleep(LATENCY_TEST_SECONDS)
    print(
        f"{name}: median {np.median(wait_seconds):.3f} s, mean {np.mean(wait_seconds):.3f} s "
        f"over {len(wait_seconds)} tasks; slowest /health {max(health_seconds):.2f} s; "
        f"training {stages.count(Stage.TRAINING) / len(stages):.0%} of the time",
        flush=True,
    )


def measure_latency():
    """Time the wait for the next task, with ten annotators who each submit about every 10 s."""
    with run_installation(effort=1, shortlist=200) as deployment:
        deployment.start("worker")
        project = create_trained_project(deployment, 1000)
        clients = [create_annotator_client(deployment.client, index) for index in range(ANNOTATOR_COUNT)]
        with run_instant_backend(project.fetch_next_task()["predictions"][0]["result"]) as url:
            baseline = deployment.create_project(1000, connect=False)
            deployment.client.call("POST", "/api/ml/", json={"project": baseline.id, "url": url, "title": "order"})
            baseline.update(sampling="Uncertainty sampling", model_version="order")
            report_latency("instant backend", deployment, baseline, clients)
            report_latency("boxloop", deployment, project, clients)


class RankingResult(NamedTuple):
    seconds: float
    acquisition_features: np.ndarray
    """Those of all tasks, flattened."""


def time_ranking(deployment, task_count):
    """Rank a new project with an empty feature cache."""
    for path in deployment.data.root.glob("cache/features/*/*"):
        path.unlink()
    project = deployment.create_project(task_count)
    wait_until(lambda: deployment.get_status(project).stage == Stage.RANKING)
    start_time = time.monotonic()
    with open_database(deployment.data.get_project(project.id).database_path) as database:
        wait_until(lambda: None not in database.acquisition.get_candidates(task_count).values())
        seconds = time.monotonic() - start_time
        task_ids = sorted(database.acquisition.get_candidates(task_count))
        features = [database.acquisition.get_features(task_id)[0] for task_id in task_ids]
    deployment.wait_until_idle(project)
    return RankingResult(seconds, np.concatenate([array.ravel() for arrays in features for array in arrays.values()]))


def measure_workers():
    """Time encoding and ranking new images with one worker and with two, each bound to a core."""
    with run_installation(RANKED_IMAGE_COUNT, effort=0.05, queue_length=4, sync_seconds=600) as deployment:
        results = []
        for worker_count, core in enumerate(sorted(os.sched_getaffinity(0))[:2], start=1):
            deployment.start(f"worker{worker_count}", prefix=["taskset", "-c", str(core)])
            time_ranking(deployment, 12 * worker_count)  # makes every worker load its weights
            results.append(time_ranking(deployment, RANKED_IMAGE_COUNT))
    one, two = results
    print(f"One worker {one.seconds:.0f} s, two {two.seconds:.0f} s: {one.seconds / two.seconds:.2f}×.")
    print(f"Same acquisition features: {np.array_equal(one.acquisition_features, two.acquisition_features)}")


def complete_task_and_wait(deployment, project, is_skipped):
    job_state = deployment.data.get_project(project.id).job_state
    task = project.fetch_next_task()
    previous_count = job_state.read_state().run_count
    if is_skipped:
        project.skip_task(task["id"])
    else:
        deployment.annotate_task(project, task)
    wait_until(lambda: job_state.read_state().run_count > previous_count)


def measure_endurance():
    """Report memory, disk and predictions over many cycles. Every fourth task is labeled, and the rest are skipped."""
    with run_installation(effort=0.05, shortlist=8, queue_length=2, cache_gb=0.02, sync_seconds=600) as deployment:
        deployment.start("worker")
        project = create_trained_project(deployment, ENDURANCE_CYCLE_COUNT + 50)
        for cycle_count in range(1, ENDURANCE_CYCLE_COUNT + 1):
            complete_task_and_wait(deployment, project, is_skipped=cycle_count % 4 != 0)
            if cycle_count % (ENDURANCE_CYCLE_COUNT // 5) == 0:
                print(
                    f"{cycle_count} cycles: {format_memory(deployment)}; "
                    f"project {compute_directory_mb(deployment.data.root / 'projects'):.0f} MB, "
                    f"cache {compute_directory_mb(deployment.data.root / 'cache'):.0f} MB; "
                    f"{len(project.list_resources('predictions'))} predictions",
                    flush=True,
                )


def main():
    benchmarks = {
        "size": measure_size,
        "latency": measure_latency,
        "workers": measure_workers,
        "endurance": measure_endurance,
    }
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("benchmark", choices=benchmarks)
    benchmarks[parser.parse_args().benchmark]()


if __name__ == "__main__":
    main()
