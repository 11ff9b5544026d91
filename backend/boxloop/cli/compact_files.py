"""`boxloop train --unlabeled`: trains a teacher on the labels, and a compact model on those and its predictions."""

import random
from pathlib import Path
from typing import TYPE_CHECKING, NamedTuple

from boxloop.settings import Settings
from boxloop_model.data.dataset import Dataset
from boxloop_model.data.exclusions import ExclusionReport
from boxloop_model.data.images import LazyImage, list_image_files
from boxloop_model.detectors.compact.pseudo_labels import compute_unlabeled_limit, create_pseudo_labels
from boxloop_model.detectors.settings import COMPACT, QUICK, DetectorSettings
from boxloop_model.errors import BoxloopError, ImageError
from boxloop_model.interfaces import DetectionModel
from boxloop_model.utils.progress import ProgressCallback, add_stage_prefix

if TYPE_CHECKING:
    from boxloop_model.detectors.registry import DetectorRegistry


class TaughtModel(NamedTuple):
    model: DetectionModel
    messages: list[str]


def check_unlabeled_option(settings: Settings) -> None:
    if settings.detector != COMPACT:
        raise BoxloopError(
            f"--unlabeled applies only to the detector {COMPACT}, not to {settings.detector}. "
            f"Add --detector {COMPACT}, or remove --unlabeled."
        )


def train_with_teacher(
    registry: DetectorRegistry, dataset: Dataset, unlabeled_directory: Path, report_progress: ProgressCallback
) -> TaughtModel:
    """Return a compact model, taught by a quick model on the images in `unlabeled_directory` that `dataset` lacks."""
    report_teacher_progress = add_stage_prefix(report_progress, "teacher")
    exclusions = ExclusionReport()
    images = _sample_unlabeled_images(registry.settings, dataset, unlabeled_directory, exclusions)
    registry.compact_trainer.find_backbone()  # fails now rather than after the teacher's training
    teacher = registry.get_trainer(QUICK).train(dataset.labels, dataset.examples, (), report_teacher_progress)
    pseudo_labels = create_pseudo_labels(teacher, images, report_teacher_progress)
    exclusions.image_errors += pseudo_labels.image_errors
    model = registry.compact_trainer.train(
        dataset.labels, dataset.examples, (), report_progress, pseudo_labels.examples
    )
    summary = f"A {teacher.name} model taught it on {len(pseudo_labels.examples)} unlabeled images."
    return TaughtModel(model, [*exclusions.format_lines(), summary])


def _sample_unlabeled_images(
    settings: DetectorSettings, dataset: Dataset, directory: Path, exclusions: ExclusionReport
) -> list[LazyImage]:
    """Return distinct random images, as many as the effort allows. Labeled ones are recognized by their content."""
    paths = list_image_files(directory)
    random.Random(settings.seed).shuffle(paths)
    labeled_keys = {example.image.key for example in dataset.examples}
    images_by_key: dict[str, LazyImage] = {}
    for path in paths:
        try:
            image = LazyImage.from_file(path)
        except ImageError as error:
            exclusions.image_errors.append(str(error))
            continue
        if image.key not in labeled_keys:
            images_by_key[image.key] = image
        if len(images_by_key) == compute_unlabeled_limit(settings.effort):
            break
    if not images_by_key:
        raise BoxloopError(
            f"{directory} holds no readable image besides the labeled ones. "
            "Give a directory of other JPEG, PNG or similar files, or remove --unlabeled."
        )
    return list(images_by_key.values())
