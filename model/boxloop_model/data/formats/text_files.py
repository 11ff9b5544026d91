"""Reads the small files of a data set directory within a size limit."""

from pathlib import Path

from boxloop_model.errors import BoxloopError

MAX_ANNOTATION_BYTES = 10_000_000
MAX_CONFIG_BYTES = 1_000_000
MAX_IMAGE_LIST_BYTES = 200_000_000


def check_file_size(path: Path, max_bytes: int) -> None:
    if (byte_count := path.stat().st_size) > max_bytes:
        raise BoxloopError(f"{path} has {byte_count:,} bytes, and the limit is {max_bytes:,}. Shorten or remove it.")


def read_text(path: Path, max_bytes: int) -> str:
    check_file_size(path, max_bytes)
    try:
        return path.read_text("utf-8-sig")
    except UnicodeDecodeError as error:
        raise BoxloopError(f"{path} is not UTF-8 text. Save it as UTF-8.") from error


def read_lines(path: Path, max_bytes: int) -> dict[int, str]:
    """Return the lines that are not blank, without surrounding white space, by line number from 1."""
    lines = map(str.strip, read_text(path, max_bytes).split("\n"))
    return {number: line for number, line in enumerate(lines, 1) if line}
