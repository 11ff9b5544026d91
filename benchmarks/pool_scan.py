"""The scan of a large pool: its speed, how much of the exact ranking it finds, and what it costs a cycle.

Run it with PYTHONPATH=tests. `workers` needs three free cores.
"""

import argparse
import os
import statistics
import tempfile
import time
from pathlib import Path

import numpy as np

from boxloop.cli.demo.project import create_label_config
from boxloop.jobs.scan_job import run_supervised_scan
from boxloop.label_studio.label_config import ImageSource, parse_config
from boxloop.pipeline.context import ProjectContext
from boxloop.pipeline.preemption import TimeBudget
from boxloop.pipeline.rank import BATCH_SIZE, Ranker
from boxloop.pipeline.scan.plan import INITIAL_ROUND_COUNT, find_progress, plan_round, request_scan_if_due
from boxloop.pipeline.scan.rounds import HEAD_FRACTION, run_round
from boxloop.services.container import Services
from boxloop.services.images import TaskImages
from boxloop.services.models import CurrentModel
from boxloop.settings import read_settings
from boxloop.storage.database import open_database
from boxloop.storage.database.checkpoints import ACQUISITION_HASH
from boxloop.storage.database.tasks import SyncedTask
from boxloop.storage.project_directory import ProjectRecord
from boxloop.storage.scan_embeddings import FILE_NAME, open_embeddings
from boxloop_model.analysis.pool_scan import selection
from boxloop_model.analysis.pool_scan.embedder import THUMBNAIL_SIDE_PX, ScanEmbedder
from boxloop_model.data.thumbnails import resize_to_square
from boxloop_model.detectors import create_trainer
from boxloop_model.detectors.settings import DetectorSettings
from boxloop_model.strategies import create_strategy
from boxloop_model.strategies.ranking import Ranking
from common import DATA_DIRECTORY, FEATURE_CACHE, CpuTimer, exclude_examples, load_split, print_row
from installation import run_installation
from support.file_server import run_file_server
from support.processes import wait_until

DATA_SET = "aquarium"
TEACHER_EFFORT = 0.15
POOL_FRACTIONS = (0.1, 0.25)  # that the candidate pool holds
HEAD_LENGTH = 10
SHUFFLE_COUNT = 20
RARE_IMAGE_COUNT = 2
LABEL_CONFIG = create_label_config(["object"])


def read_image_files():
    return {f"/{path.name}": path.read_bytes() for path in sorted((DATA_DIRECTORY / DATA_SET / "images").iterdir())}


def create_project(directory, urls):
    """Return the services and the directory of a project with one task per URL. Label Studio is never called."""
    services = Services(read_settings(MODEL_DIR=directory, LABEL_STUDIO_API_KEY="unused"))
    project = services.data.get_project(1)
    project.write_record(
        ProjectRecord(created=1, title="", label_config=LABEL_CONFIG, connected=True, replaced_settings={})
    )
    with open_database(project.database_path) as database:
        tasks = (SyncedTask(i, [ImageSource("image", None, url)], None, False, None) for i, url in enumerate(urls, 1))
        database.tasks.upsert(tasks)
    return services, project


def measure_speed(options):
    """Scan jobs on JPEGs from a local HTTP server, whose CPU time counts too. The first job loads the network."""
    files = read_image_files()
    os.environ["BOXLOOP_SHORTLIST"] = "10"
    with run_file_server(files) as (url, _), tempfile.TemporaryDirectory() as directory:
        ScanEmbedder(DetectorSettings().compact_backbone, "cpu")
        services, project = create_project(directory, [f"{url}{path}" for path in files])
        with open_database(project.database_path) as database:
            context = ProjectContext(project, database, parse_config(LABEL_CONFIG), services.settings)
            request_scan_if_due(context)
            with CpuTimer().measure() as timer:
                while database.scan.has_due_tasks():
                    run_supervised_scan(services, project.id)
            print(f"{find_progress(context)}: {len(files) / timer.seconds:.1f} images per CPU second")


def measure_workers(options):
    """The wall-clock rate of a real installation, with each number of RQ workers."""
    for worker_count in options.workers:
        with run_installation(strategy="confidence", shortlist=4, queue_length=2, sync_seconds=600) as deployment:
            deployment.start(*(f"worker-{index}" for index in range(worker_count)))
            project = deployment.create_project(options.tasks)

            def count_scanned(deployment=deployment, project=project):
                scan = deployment.get_status(project).scan
                return scan.scanned if scan else 0

            wait_until(lambda: count_scanned() >= options.tasks // 4, 900)  # by then, every worker has the network
            first_count = count_scanned()
            started = time.monotonic()
            wait_until(lambda: count_scanned() == options.tasks, 900)
            rate = (options.tasks - first_count) / (time.monotonic() - started)
            print_row(worker_count, f"{rate:.1f} images per second", f"load average {os.getloadavg()[0]:.1f}")


def measure_cycle(options):
    """A cycle's ordering and a selection round, on synthetic embeddings and features of the real sizes."""
    rng = np.random.default_rng(0)
    os.environ["BOXLOOP_OPEN_VOCABULARY"] = "false"
    print_row("Tasks", "Ordering, CPU s", "Round, CPU s", "Embeddings, MB")
    for task_count in options.sizes:
        with tempfile.TemporaryDirectory() as directory:
            services, project = create_project(directory, ["/a.jpg"] * task_count)
            settings = services.settings
            with open_database(project.database_path) as database:
                context = ProjectContext(project, database, parse_config(LABEL_CONFIG), settings)
                request_scan_if_due(context)
                with open_embeddings(project, settings.compact_backbone) as store:
                    while task_ids := database.scan.claim_tasks(5000):
                        store.write({task_id: rng.integers(0, 256, 1056, np.uint8) for task_id in task_ids})
                        database.scan.mark_scanned(list(map(database.tasks.get, task_ids)), store.find_scan_id())
                    rank_synthetic_features(services, context, rng)
                    with CpuTimer().measure() as round_timer:
                        run_round(context, store, plan_round(context, find_progress(context)), [], lambda: False)
                    durations = [rank_synthetic_features(services, context, rng) for _ in range(options.repeats)]
            megabytes = (project.path / FILE_NAME).stat().st_size / 10**6
            print_row(
                task_count, f"{statistics.median(durations):.2f}", f"{round_timer.seconds:.1f}", f"{megabytes:.0f}"
            )


def rank_synthetic_features(services, context, rng):
    """Give the candidates features, and return the CPU time that a cycle then spends on the order and the scan."""
    database = context.database
    model = services.models.create_untrained_model(context.config.labels)
    images = TaskImages(services.image_store, database)
    ranker = Ranker(context, images, TimeBudget(context.directory.job_state), CurrentModel(1, model))
    database.checkpoints.update(ACQUISITION_HASH, ranker._acquisition_hash)
    for task_id, version in database.acquisition.get_shortlist(context.settings.shortlist).items():
        if version is None:
            objects = rng.normal(size=(8, 384)).astype(np.float16)
            scores = rng.random((8, 2), np.float32) / 2
            features = {"image": rng.standard_normal(384, np.float32), "objects": objects, "scores": scores}
            database.acquisition.set_features(task_id, 1, [features], ranker._acquisition_hash)
    with CpuTimer().measure() as timer:
        ranker.update_features(0)
        ranker.create_queue([])
        request_scan_if_due(context)
    ranker.explain_remaining_tasks()
    return timer.seconds


class RankedPool:
    """A data set's pool with the default strategy's features and the scan embedding of every image."""

    def __init__(self, model_directory, image_count):
        train_set = load_split(DATA_SET, "pool-30")
        trainer = create_trainer(DetectorSettings(effort=TEACHER_EFFORT, open_vocabulary=False), FEATURE_CACHE)
        if not model_directory.exists():
            trainer.train(train_set.labels, train_set.examples).save(model_directory)
        model = trainer.load(model_directory)
        self.labels = train_set.labels
        self.examples = exclude_examples(load_split(DATA_SET, "pool").examples, train_set.examples)[:image_count]
        self.strategy = create_strategy("default")
        self.features = {i: [self.strategy.assess(model, each.image)] for i, each in enumerate(self.examples)}
        self.labeled_features = self.strategy.recall_all(model, train_set.examples)
        self.embedder = ScanEmbedder(DetectorSettings().compact_backbone, "cpu")
        self.embeddings = self.embed(self.examples)
        self.labeled_embeddings = self.embed(train_set.examples)
        self.labeled_examples = train_set.examples
        self.classes = np.array([each.boxes.class_scores.any(axis=0) for each in self.examples])
        self.labeled_classes = np.array([each.boxes.class_scores.any(axis=0) for each in train_set.examples])

    def embed(self, examples):
        thumbnails = (resize_to_square(example.image.read(), THUMBNAIL_SIDE_PX) for example in examples)
        return np.concatenate([self.embedder.compute_embeddings([thumbnail]) for thumbnail in thumbnails])

    def rank(self, ids):
        return Ranking(self.strategy, ids, self.features, self.labeled_features, HEAD_LENGTH, BATCH_SIZE)

    def select(self, ids, count, background_ids, priorities, search_examples=()):
        inputs = selection.SelectionInputs(
            self.embeddings[background_ids],
            self.embeddings[list(priorities)],
            np.array(list(priorities.values())),
            self.labeled_embeddings,
            self.labeled_classes if priorities else self.labeled_classes[:, :0],
            search_examples,
        )
        return selection.select_candidates(
            inputs, [selection.EmbeddingBlock(np.array(ids), self.embeddings[ids])], count
        )


def run_rounds(pool, shuffled_ids, limit, uses_scan):
    """Return the candidate pool after the first rounds. Without the scan, each round adds random images."""
    sizes = selection.compute_round_sizes(limit)
    candidate_ids = shuffled_ids[:limit]
    unseen_ids = shuffled_ids[limit:]
    for _ in range(INITIAL_ROUND_COUNT):
        ranking = pool.rank(candidate_ids)
        scores = {i: ranking.explain(i, pool.labels).score for i in candidate_ids}
        priorities = selection.compute_priorities(scores, ranking.head_ids[: max(1, round(HEAD_FRACTION * limit))])
        new_ids = unseen_ids[: sizes.new_count]
        if uses_scan:
            new_ids = pool.select(unseen_ids, sizes.new_count, shuffled_ids, priorities)
        kept_ids = sorted(candidate_ids[sizes.random_count :], key=lambda i: -priorities[i])[: sizes.kept_count]
        candidate_ids = [*candidate_ids[: sizes.random_count], *kept_ids, *new_ids]
        unseen_ids = [i for i in unseen_ids if i not in new_ids]
    return candidate_ids


def report_recall(pool):
    """Each shuffle leaves RARE_IMAGE_COUNT images of the class with the fewest labeled images in the pool."""
    rare_class = pool.labeled_classes.sum(axis=0).argmin()
    print(f"{len(pool.examples)} images; the rare class is {pool.labels[rare_class].name}")
    print_row("Candidate pool", "Method", "Exact head in the pool", "In the same head", "Rare images in the pool")
    for fraction in POOL_FRACTIONS:
        results = {"random sample": [], "rounds without the scan": [], "rounds": []}
        for seed in range(SHUFFLE_COUNT):
            ids = np.random.default_rng(seed).permutation(len(pool.examples)).tolist()
            rare_ids = set(
                np.random.default_rng(seed).permutation(np.flatnonzero(pool.classes[:, rare_class]))[:RARE_IMAGE_COUNT]
            )
            ids = [i for i in ids if i in rare_ids or not pool.classes[i, rare_class]]
            limit = round(fraction * len(ids))
            exact_ids = set(pool.rank(ids).head_ids)
            pools = [ids[:limit], run_rounds(pool, ids, limit, False), run_rounds(pool, ids, limit, True)]
            for rows, candidate_ids in zip(results.values(), pools, strict=True):
                kept_ids = exact_ids.intersection(candidate_ids)
                same_ids = exact_ids.intersection(pool.rank(candidate_ids).head_ids)
                rare_fraction = len(rare_ids.intersection(candidate_ids)) / len(rare_ids)
                rows.append([len(kept_ids) / HEAD_LENGTH, len(same_ids) / HEAD_LENGTH, rare_fraction])
        for method, rows in results.items():
            cells = zip(np.mean(rows, axis=0), np.std(rows, axis=0, ddof=1) / SHUFFLE_COUNT**0.5, strict=True)
            print_row(
                f"{limit} of {len(ids)}", method, *(f"{100 * mean:.0f} ± {100 * error:.0f} %" for mean, error in cells)
            )


def report_search(pool):
    """The example is a class's largest box in each labeled image that has one. The scan selects a twentieth."""
    ids = list(range(len(pool.examples)))
    print_row("Class", "Images with it in the pool", "Among the selected")
    for class_index, label in enumerate(pool.labels):
        precisions = []
        for example in pool.labeled_examples:
            if len(boxes := example.boxes[example.boxes.classes == class_index]):
                xyxy = boxes.to_normalized_xyxy(example.image.size)[boxes.areas_px.argmax()]
                views = pool.embedder.embed_example(example.image.get_pixels(), xyxy)
                precisions.append(pool.classes[pool.select(ids, len(ids) // 20, ids, {}, [views]), class_index].mean())
        if precisions:
            print_row(label.name, f"{pool.classes[:, class_index].mean():.0%}", f"{np.mean(precisions):.0%}")


def measure_recall(options):
    pool = RankedPool(options.model, options.images)
    report_recall(pool)
    report_search(pool)


def main():
    parser = argparse.ArgumentParser(description=__doc__)
    commands = parser.add_subparsers(required=True)

    def add_command(name, measure):
        command = commands.add_parser(name, help=measure.__doc__)
        command.set_defaults(measure=measure)
        return command

    add_command("speed", measure_speed)
    workers = add_command("workers", measure_workers)
    workers.add_argument("--tasks", type=int, default=4000)
    workers.add_argument("--workers", type=int, nargs="+", default=[1, 2])
    cycle = add_command("cycle", measure_cycle)
    cycle.add_argument("--sizes", type=int, nargs="+", default=[5000, 50_000])
    cycle.add_argument("--repeats", type=int, default=3)
    recall = add_command("recall", measure_recall)
    recall.add_argument("--model", type=Path, required=True, help="a directory in which the quick model is kept")
    recall.add_argument("--images", type=int, help="the number of pool images; all by default")
    options = parser.parse_args()
    options.measure(options)


if __name__ == "__main__":
    main()
