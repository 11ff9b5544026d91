"""The base of the data directory's JSON files."""

from contextlib import suppress
from pathlib import Path
from typing import Literal, Self

from pydantic import BaseModel, ValidationError

from boxloop_model.errors import BoxloopError, format_validation_error
from boxloop_model.utils.files import write_atomically
from boxloop_model.utils.stored_keys import ALIAS_CONFIG


class JsonRecord(BaseModel):
    model_config = ALIAS_CONFIG

    format: Literal[1] = 1

    @classmethod
    def read(cls, path: Path) -> Self | None:
        """Return the record at `path`, or None if the file does not exist."""
        try:
            return cls.model_validate_json(path.read_bytes())
        except FileNotFoundError:
            return None
        except ValidationError as error:
            cause = format_validation_error(error)
            raise BoxloopError(
                f"{path} is damaged or from a newer boxloop ({cause}). Upgrade, or move the file away."
            ) from error

    @classmethod
    def read_if_valid(cls, path: Path) -> Self | None:
        """Like `read`, with None for a damaged file too. For records whose loss must not stop a project."""
        with suppress(BoxloopError):
            return cls.read(path)
        return None

    def write(self, path: Path, mode: int = 0o666) -> None:
        write_atomically(path, self.model_dump_json(indent=1).encode(), mode)
