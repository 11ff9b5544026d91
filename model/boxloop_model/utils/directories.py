"""Lists input directories, and checks output directories."""

from collections.abc import Collection, Iterator
from pathlib import Path

from boxloop_model.errors import BoxloopError


def iterate_files(directory: Path) -> Iterator[Path]:
    """Yield the files in and below `directory`, except in hidden directories. Each linked directory is visited once."""
    visited = {directory.resolve()}
    for parent, directory_names, file_names in directory.walk(follow_symlinks=True):
        for name in sorted(directory_names):
            if name.startswith(".") or (target := (parent / name).resolve()) in visited:
                directory_names.remove(name)
            else:
                visited.add(target)
        directory_names.sort()
        yield from (parent / name for name in sorted(file_names))


def list_files(directory: Path, suffixes: Collection[str]) -> list[Path]:
    """Return the sorted files with one of the lower-case `suffixes`, without the hidden ones of archivers and macOS."""
    return sorted(
        path
        for path in iterate_files(directory)
        if path.suffix.lower() in suffixes and not path.name.startswith(".") and path.is_file()
    )


def check_empty_directory(directory: Path, option: str = "--out") -> None:
    """Raise unless `directory` is missing or empty, so that writing to it replaces nothing."""
    if directory.exists() and (not directory.is_dir() or any(directory.iterdir())):
        raise BoxloopError(f"{directory} exists and is not empty. Give a new directory as {option}.")
