"""`--init`: gives a project, or one training, a model that the team already has."""

from collections.abc import Sequence
from pathlib import Path
from typing import TYPE_CHECKING

from boxloop.cli.echo import Echo
from boxloop.cli.trainer_factory import create_cached_trainer
from boxloop.label_studio.label_config import parse_config
from boxloop.settings import Settings
from boxloop.storage.data_directory import DataDirectory
from boxloop.storage.initial_model import InitialModelStore
from boxloop_model.data.class_names import format_class_names
from boxloop_model.data.dataset import Label
from boxloop_model.detectors.initial.pickles import check_not_pickle
from boxloop_model.errors import BoxloopError

if TYPE_CHECKING:
    from boxloop_model.detectors.initial.model import InitialModel
    from boxloop_model.detectors.registry import DetectorRegistry

NO_INITIAL_MODEL = "none"


def set_initial_model(data: DataDirectory, project_id: int, source: str, echo: Echo) -> None:
    directory = data.get_known_project(project_id)
    store = InitialModelStore(directory)
    if source == NO_INITIAL_MODEL:
        store.remove()
        return
    record = data.read_known_record(project_id)
    labels = parse_config(record.label_config).labels
    with store.create_partial_directory() as partial_directory:
        model = import_source(data, create_cached_trainer(data.settings), source, labels, partial_directory, echo)
        store.replace(partial_directory, model.record)


def check_initial_source(settings: Settings, source: str, is_teacher: bool = False) -> None:
    """Raise for the errors that are found without importing torch. A teacher is always a quick model."""
    check_not_pickle(source)
    if not (is_teacher or settings.is_incremental):
        raise BoxloopError(
            f"An initial model applies only to the detectors auto and quick, not to {settings.detector}. "
            "Give one of those as --detector, or do without --init."
        )


def import_source(
    data: DataDirectory, registry: DetectorRegistry, source: str, labels: Sequence[Label], directory: Path, echo: Echo
) -> InitialModel:
    """Copy the model `source`, which may be a project's number, to `directory`, and report the matched labels."""
    from boxloop_model.detectors.initial_importer import import_initial_model

    name = Path(source).absolute().name if Path(source).exists() else source
    if source.isdecimal():
        versions = data.get_known_project(int(source)).versions
        version = versions.get_current()
        if version is None:
            raise BoxloopError(f"Project {source} has no model yet. Annotate some of its tasks first.")
        name = f"version {version.number} of project {source}"
        source = str(versions.get_directory(version.number))
    model = import_initial_model(source, name, labels, directory, registry)
    is_matched = model.compute_class_map(labels).any(axis=0)
    matched_names = [label.name for label, flag in zip(labels, is_matched, strict=True) if flag]
    echo(f"The initial model detects {format_class_names(matched_names)}.")
    if other_names := [label.name for label in labels if label.name not in matched_names]:
        echo(f"It has no class for {format_class_names(other_names)}.")
    return model
