"""The compact detector against its teacher and against training on the labels alone, and its speed in ONNX Runtime.

The teacher is a quick model. The unlabeled images are pool images whose annotations are not used. Both compact models
get the same number of training steps. Models are kept in --out, and a rerun reuses them.
"""

import argparse
import json
from collections import Counter
from pathlib import Path

from boxloop_model.detectors import create_trainer
from boxloop_model.detectors.compact.pseudo_labels import create_pseudo_labels
from boxloop_model.detectors.compact.trainer import compute_step_count
from boxloop_model.detectors.settings import DetectorSettings
from boxloop_model.export.latency import measure_latency_ms
from boxloop_model.export.onnx_writer import write_onnx
from common import DATA_SETS, FEATURE_CACHE, CpuTimer, evaluate_model, exclude_examples, load_split, print_row

LATENCY_SECONDS = 4
TIMING_FILE = "cpu_seconds.json"


def create_registry(effort):
    return create_trainer(DetectorSettings(effort=effort), FEATURE_CACHE)


def load_or_train(directory, train_model):
    """Return the model in `directory`, and first train it if it is missing. The training's CPU time is stored too."""
    if not (directory / "model.json").exists():
        with CpuTimer().measure() as timer:
            model = train_model()
        model.save(directory)
        (directory / TIMING_FILE).write_text(json.dumps(round(timer.seconds)))
    return create_registry(effort=1).load(directory)


def select_unlabeled_images(data_set, labeled_examples, count):
    """Return pool images outside the labeled and the validation set, in the order of their content hashes."""
    excluded = labeled_examples + load_split(data_set, "validation").examples
    images = [example.image for example in exclude_examples(load_split(data_set, "pool").examples, excluded)]
    return sorted(images, key=lambda image: image.key)[:count]


def measure_data_set(data_set, options):
    train_set = load_split(data_set, f"pool-{options.labels}")
    labels = train_set.labels
    examples = train_set.examples
    unlabeled_images = select_unlabeled_images(data_set, examples, options.unlabeled)
    step_count = compute_step_count(len(examples) + len(unlabeled_images), options.effort)
    directory = options.out / f"{data_set}-{options.labels}"

    def train_teacher():
        return create_registry(options.teacher_effort).quick_trainer.train(labels, examples)

    def train_student():
        trainer = create_registry(options.effort).compact_trainer
        return trainer.train(labels, examples, pseudo_labeled=pseudo_labels.examples)

    def train_on_labels():
        return create_registry(step_count / compute_step_count(len(examples), 1)).compact_trainer.train(
            labels, examples
        )

    teacher = load_or_train(directory / "teacher", train_teacher)
    pseudo_labels = create_pseudo_labels(teacher, unlabeled_images)
    test_examples = load_split(data_set, options.scored_on).examples
    [(image_size, _)] = Counter(example.image.size for example in test_examples).most_common(1)
    trainers = {"teacher": train_teacher, "student": train_student, "labels": train_on_labels}
    for name in options.models:
        model = load_or_train(directory / name, trainers[name])
        scores = evaluate_model(model, test_examples)
        timing_path = directory / name / TIMING_FILE
        cells = [f"{scores.ap:.1f}", f"{scores.ap50:.1f}", timing_path.read_text() if timing_path.exists() else ""]
        cells += measure_onnx(model, image_size, directory / f"{name}.onnx") if name in options.onnx else ["", ""]
        print_row(data_set, name, "" if name == "teacher" else step_count, *cells)


def measure_onnx(model, image_size, path):
    """Return the table cells for the latency and the file size."""
    if not path.exists():
        write_onnx(model, image_size, path)
    return [f"{measure_latency_ms(path, image_size, LATENCY_SECONDS):.0f}", f"{path.stat().st_size / 10**6:.1f}"]


def main():
    model_names = ["teacher", "student", "labels"]
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("data_sets", nargs="*", default=DATA_SETS)
    parser.add_argument("--out", type=Path, required=True, help="a new directory for each choice of options")
    parser.add_argument("--labels", type=int, default=30)
    parser.add_argument("--unlabeled", type=int, default=500, help="the maximum number of unlabeled images")
    parser.add_argument("--effort", type=float, default=1)
    parser.add_argument("--teacher-effort", type=float, default=1)
    parser.add_argument("--models", nargs="+", choices=model_names, default=model_names)
    parser.add_argument("--onnx", nargs="*", choices=model_names, default=["teacher", "student"], help="those to time")
    parser.add_argument("--scored-on", choices=["test-70", "validation"], default="test-70")
    options = parser.parse_args()
    print_row("Data set", "Model", "Steps", "AP", "AP50", "Training, CPU s", "ONNX, ms", "ONNX, MB")
    for data_set in options.data_sets:
        measure_data_set(data_set, options)


if __name__ == "__main__":
    main()
