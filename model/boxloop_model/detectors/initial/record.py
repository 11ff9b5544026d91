"""The directory of an initial model. Importing this module does not import torch."""

from pydantic import BaseModel, FiniteFloat

RECORD_FILE = "initial.json"
ONNX_FILE = "model.onnx"
"""An Ultralytics export. The directory has either this file or MODEL_DIRECTORY."""
MODEL_DIRECTORY = "model"
"""A saved boxloop model."""


class InitialModelRecord(BaseModel):
    """The content of RECORD_FILE."""

    name: str
    """The user's name for the source, without its parent directories."""
    fingerprint: str
    """A hash of the model's files."""
    class_names: list[str]
    thresholds: list[FiniteFloat]
    """The minimum confidence of a pre-annotation, per class."""
