"""The shapes in which objects are annotated and predicted."""

from enum import StrEnum


class Shape(StrEnum):
    """The values are those of `--shape`, and are stored with a model."""

    BOX = "box"
    ROTATED = "rotated"
    POLYGON = "polygon"
    MASK = "mask"
