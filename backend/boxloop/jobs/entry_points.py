"""The functions that job queues call. RQ stores their import paths, so a server and its workers upgrade together."""

from contextlib import suppress
from functools import partial
from importlib import import_module

from boxloop.jobs.background import start_background_jobs
from boxloop.jobs.processes import get_process_services
from boxloop.jobs.supervisor import supervise_job
from boxloop.pipeline.cycle import run_cycle
from boxloop.pipeline.helper import help_cycle
from boxloop.pipeline.preemption import PreemptedError
from boxloop.services.container import Services
from boxloop_model.errors import BoxloopError


def import_model_libraries() -> None:
    """Take these seconds when the server starts, and not when the first project is connected."""
    for name in ("boxloop_model.detectors.auto", "boxloop_model.features.proposers"):
        import_module(name)


def run_cycle_job(project_id: int) -> None:
    run_supervised_cycle(get_process_services(), project_id)


def run_helper_job(project_id: int) -> None:
    with suppress(BoxloopError, PreemptedError):  # the cycle meets the same error, and reports it
        help_cycle(get_process_services(), project_id)


def run_supervised_cycle(services: Services, project_id: int) -> None:
    directory = services.data.get_project(project_id)
    run = partial(run_cycle, services, directory, partial(start_background_jobs, services))
    supervise_job(directory.job_state, project_id, "cycle", run)
