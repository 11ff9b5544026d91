"""The work that pre-annotations save on the first tasks of a new project.

`live` runs `boxloop serve` against a real Label Studio, with an empty feature cache and downloaded weights. A scripted
annotator opens the next task, and submits its ground truth a fixed time later. BOXLOOP_ variables apply as usual.
`replay` updates the quick detector on a simulated clock, in the order of pool-100.json and on cached features.
It is for tuning. An update takes its measured CPU time divided among the cores, plus `--cycle-seconds`.
"""

import argparse
import os
import time
from contextlib import chdir
from pathlib import Path
from typing import NamedTuple
from urllib.parse import urlsplit

import numpy as np

from boxloop.cli.demo.project import create_label_config
from boxloop.settings import read_settings
from boxloop_model.data.boxes import Boxes
from boxloop_model.data.coco import read_coco
from boxloop_model.data.postprocess import filter_detections
from boxloop_model.detectors import create_trainer
from boxloop_model.evaluation.corrections import ACCEPTED_IOU, DRAW_ACTIONS, LENIENT_ACCEPTED_IOU, count_corrections
from boxloop_model.interfaces import DetectionModel
from boxloop_model.runtime.device import DeviceConfig
from common import DATA_DIRECTORY, DATA_SETS, FEATURE_CACHE, CpuTimer, load_split, print_row
from installation import run_label_studio_deployment
from support.file_server import run_file_server
from support.label_studio import LabelStudioProject, get_prediction_id, read_prediction_boxes, to_regions
from support.processes import run_boxloop, run_server

ALL_DATA_SETS = [*DATA_SETS, "animals", "nuclei"]
FLOOD_BOX_COUNT = 5  # a flood has more false boxes than this, and more than half as many as true ones


class ServedTask(NamedTuple):
    shown: Boxes
    ground_truth: Boxes
    lag: int
    """The number of labeled tasks that the serving model was not built on."""


class ReplayedVersion(NamedTuple):
    model: DetectionModel
    labeled_count: int
    ready_seconds: float
    """The simulated time from which it serves."""


def annotate_live(data_set, options):
    pool = load_split(data_set, "pool")
    class_names = [label.name for label in pool.labels]
    image_directory = DATA_DIRECTORY / data_set / "images"
    entries = read_coco(DATA_DIRECTORY / data_set / "pool.json").images
    files = {f"/{index}.jpg": (image_directory / entry.file_name).read_bytes for index, entry in enumerate(entries)}
    with (
        run_label_studio_deployment() as deployment,
        run_file_server(files) as (image_host_url, _),
        chdir(deployment.directory),  # for the server's log
        run_server() as (backend_url, _),
    ):
        project = LabelStudioProject(deployment.client, create_label_config(class_names))
        project.add_tasks([{"image": image_host_url + path} for path in files])
        run_boxloop("connect", project.id, "--backend-url", backend_url)
        versions = deployment.data.get_project(project.id).versions
        for labeled_count in range(options.tasks):
            task = project.fetch_next_task()
            example = pool.examples[int(Path(urlsplit(task["data"]["image"]).path).stem)]
            prediction = task["predictions"][0] if task["predictions"] else {"result": [], "model_version": None}
            history = {versions.format_name(entry.number): entry for entry in versions.read_history()}
            version = history.get(prediction["model_version"])
            lag = labeled_count - (version.labeled_task_count if version else 0)
            shown = read_prediction_boxes(prediction, class_names, example.image.size).sort_by_confidence()
            yield ServedTask(shown, example.boxes, lag)
            time.sleep(options.seconds)
            regions = to_regions(example.boxes, class_names, example.image.size)
            project.submit_annotation(task["id"], regions, parent_prediction=get_prediction_id(task))


def annotate_replay(data_set, options):
    pool = load_split(data_set, "pool-100")
    examples = pool.examples[options.offset :][: options.tasks]
    trainer = create_trainer(read_settings(), FEATURE_CACHE).quick_trainer
    serving = newest = ReplayedVersion(trainer.train(pool.labels, []), labeled_count=0, ready_seconds=0)
    for labeled_count, example in enumerate(examples):
        now_seconds = labeled_count * options.seconds
        while newest.ready_seconds <= now_seconds:
            serving = newest
            if newest.labeled_count == labeled_count:
                break
            start_seconds = max(newest.ready_seconds, (newest.labeled_count + 1) * options.seconds)
            train_examples = examples[: int(start_seconds // options.seconds)]
            train = trainer.update if any(len(each.boxes) for each in train_examples) else trainer.train
            with CpuTimer().measure() as timer:
                model = train(pool.labels, train_examples, [newest.model])
            duration_seconds = timer.seconds / options.cores + options.cycle_seconds
            newest = ReplayedVersion(model, len(train_examples), start_seconds + duration_seconds)
        shown = filter_detections(serving.model.predict(example.image), serving.model.thresholds)
        yield ServedTask(shown, example.boxes, lag=labeled_count - serving.labeled_count)


def compute_saved_percentage(tasks, accepted_iou):
    action_count = sum(count_corrections(task.shown, task.ground_truth, accepted_iou)["actions"] for task in tasks)
    return 100 * (1 - action_count / (DRAW_ACTIONS * sum(len(task.ground_truth) for task in tasks)))


def report_tasks(data_set, tasks):
    counts = [count_corrections(task.shown, task.ground_truth, LENIENT_ACCEPTED_IOU) for task in tasks]
    first_right_number = next((number for number, each in enumerate(counts, start=1) if each["accepted"]), "none")
    flood_count = sum(
        each["deleted"] > max(FLOOD_BOX_COUNT, len(task.ground_truth) / 2)
        for each, task in zip(counts, tasks, strict=True)
    )
    percentages = [f"{compute_saved_percentage(tasks, iou):.0f} %" for iou in (LENIENT_ACCEPTED_IOU, ACCEPTED_IOU)]
    lags = [task.lag for task in tasks]
    print_row(data_set, *percentages, first_right_number, f"{np.median(lags):.0f}; {max(lags)}", flood_count)


def main():
    annotators = {"live": annotate_live, "replay": annotate_replay}
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("mode", choices=annotators)
    parser.add_argument("data_sets", nargs="*", default=ALL_DATA_SETS)
    parser.add_argument("--tasks", type=int, default=40)
    parser.add_argument("--seconds", type=float, default=12, help="per task")
    parser.add_argument("--offset", type=int, default=0, help="the index of a replay's first image")
    parser.add_argument("--cycle-seconds", type=float, default=6, help="a replay's time for encoding and publishing")
    parser.add_argument("--cores", type=int, default=2, help="of a replay's simulated machine")
    options = parser.parse_args()
    settings = read_settings()
    print(f"Detector {settings.detector}, {DeviceConfig.select(settings.device)}, {os.process_cpu_count()} cores")
    print_row(
        "Data set",
        "Saved at IoU 0.75 (target 50 %)",
        "At 0.9",
        "First right box (3)",
        "Lag: median; maximum (3)",
        "Floods (5 %)",
    )
    percentages = []
    for data_set in options.data_sets:
        tasks = list(annotators[options.mode](data_set, options))
        report_tasks(data_set, tasks)
        percentages.append(compute_saved_percentage(tasks, LENIENT_ACCEPTED_IOU))
    print_row("Mean", f"{np.mean(percentages):.0f} %")


if __name__ == "__main__":
    main()
