"""The detector trainer of the commands that run without Label Studio."""

from typing import TYPE_CHECKING

from boxloop.settings import Settings
from boxloop.storage.data_directory import DataDirectory
from boxloop_model.detectors import create_trainer

if TYPE_CHECKING:
    from boxloop_model.detectors.auto import AutoTrainer


def create_cached_trainer(settings: Settings) -> AutoTrainer:
    """Return a trainer that shares the feature cache in MODEL_DIR with the server."""
    return create_trainer(settings, DataDirectory(settings).open_cache("features"))
