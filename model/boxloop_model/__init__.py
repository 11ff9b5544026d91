"""Object detectors and active-learning query strategies. This package does not depend on Label Studio."""

from pathlib import Path
from typing import TYPE_CHECKING

if TYPE_CHECKING:
    from boxloop_model.inference import LoadedModel


def load(folder: str | Path, device: str = "auto") -> LoadedModel:
    """Load the model that `boxloop train` or `boxloop export` wrote to the directory `folder`.

    `device` takes the same values as BOXLOOP_DEVICE.
    """
    from boxloop_model.inference import LoadedModel  # deferred, since it imports torch

    return LoadedModel(Path(folder), device)
