"""Refuses pickled models. Importing this module does not import torch."""

import shlex
from pathlib import Path

from boxloop_model.errors import WeightsError

PICKLE_SUFFIXES = (".pt", ".pth", ".pkl", ".ckpt")


def check_not_pickle(source: str) -> None:
    path = Path(source).expanduser()
    if path.suffix.lower() in PICKLE_SUFFIXES and not path.is_dir():
        raise WeightsError(
            f"{source} is a pickle, which can run code when it is loaded. "
            f"Export it with `yolo export model={shlex.quote(str(path))} format=onnx`, and give that file."
        )
