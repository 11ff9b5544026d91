"""Failures that a user can act on. Each message names the cause and the remedy."""

from typing import TYPE_CHECKING

if TYPE_CHECKING:
    from pydantic import ValidationError


class BoxloopError(Exception):
    """An error whose message is displayed to the user without a traceback."""


class ImageError(BoxloopError):
    """One image cannot be read. Other images can still be processed."""


class ImageUnavailableError(ImageError):
    """An image's host has a transient error, such as a timeout or status 503. Nothing is known about the file."""

    def __init__(self, message: str, retry_after_seconds: float = 0.0) -> None:
        super().__init__(message)
        self.retry_after_seconds = retry_after_seconds


class WeightsError(BoxloopError):
    """Pretrained weights or a saved model cannot be used."""


class TrainingError(BoxloopError):
    """Training produced no usable model."""


def format_validation_error(error: ValidationError) -> str:
    """Return the location and the reason of the first failure, without the value, which may be secret or large."""
    first_error = error.errors()[0]
    location = ".".join(str(part) for part in first_error["loc"])
    reason = first_error["msg"].removeprefix("Value error, ")
    return f"{location}: {reason}" if location else reason
