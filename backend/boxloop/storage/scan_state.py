"""The job state of a project's scan. Several workers scan at once, so only their selection rounds take its lock."""

from boxloop.storage.job_state import JobStateStore
from boxloop.storage.project_directory import ProjectDirectory


def get_scan_state(directory: ProjectDirectory) -> JobStateStore:
    """It has a trigger while there is work, which a cycle adds and the worker that finds none left takes."""
    return JobStateStore(directory.job_state.directory / "scan")
