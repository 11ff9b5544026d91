"""File locks as evidence that a process is running."""

from pathlib import Path

from filelock import FileLock, Timeout


def is_locked(lock_path: Path) -> bool:
    if not lock_path.exists():
        return False
    try:
        with FileLock(lock_path, timeout=0):
            return False
    except Timeout:
        return True
    except OSError:
        return _is_locked_on_read_only_disk(lock_path)


def _is_locked_on_read_only_disk(lock_path: Path) -> bool:
    import fcntl  # FileLock opens its file for writing

    with lock_path.open("rb") as file:
        try:
            fcntl.flock(file, fcntl.LOCK_SH | fcntl.LOCK_NB)
        except BlockingIOError:
            return True
    return False
