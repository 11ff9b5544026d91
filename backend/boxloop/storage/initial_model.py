"""Where a project keeps its initial model: a directory per fingerprint, and an atomic pointer to the one in use."""

import shutil
import tempfile
from collections.abc import Iterator
from contextlib import contextmanager
from pathlib import Path

from pydantic import Field

from boxloop.storage.json_record import JsonRecord
from boxloop.storage.project_directory import ProjectDirectory
from boxloop_model.detectors.initial.record import InitialModelRecord


class InitialModelPointer(JsonRecord):
    name: str
    fingerprint: str = Field(pattern=r"^[0-9a-f]+$")


class InitialModelStore:
    def __init__(self, project_directory: ProjectDirectory) -> None:
        self._project_path = project_directory.path
        self._directory = project_directory.path / "initial"
        self._pointer_path = self._directory / "current.json"

    def read_pointer(self) -> InitialModelPointer | None:
        return InitialModelPointer.read(self._pointer_path)

    def find_directory(self) -> Path | None:
        pointer = self.read_pointer()
        return self._directory / pointer.fingerprint if pointer else None

    @contextmanager
    def create_partial_directory(self) -> Iterator[Path]:
        """Yield an empty directory for `replace`. It is deleted afterwards."""
        with tempfile.TemporaryDirectory(prefix="partial-", dir=self._project_path) as name:
            directory = Path(name, "initial")
            directory.mkdir()
            yield directory

    def replace(self, partial_directory: Path, record: InitialModelRecord) -> None:
        """The versions that use the previous model have their own links to its files."""
        directory = self._directory / record.fingerprint
        self._directory.mkdir(exist_ok=True)
        if not directory.exists():
            partial_directory.rename(directory)
        InitialModelPointer(name=record.name, fingerprint=record.fingerprint).write(self._pointer_path)
        for path in self._directory.iterdir():
            if path.is_dir() and path != directory:
                shutil.rmtree(path)

    def remove(self) -> None:
        self._pointer_path.unlink(missing_ok=True)
        shutil.rmtree(self._directory, ignore_errors=True)
