"""The scan's entry point for job queues. RQ stores its import path."""

import time

from boxloop.jobs.processes import get_process_services
from boxloop.jobs.supervisor import run_and_log_errors
from boxloop.pipeline.scan.job import scan_project
from boxloop.services.container import Services
from boxloop.storage.job_state import Trigger
from boxloop.storage.scan_state import get_scan_state


def run_scan_job(project_id: int) -> None:
    run_supervised_scan(get_process_services(), project_id)


def run_supervised_scan(services: Services, project_id: int) -> None:
    """Take the scan's trigger once no work is left or it fails. A later cycle adds it again."""
    scan_state = get_scan_state(services.data.get_project(project_id))
    started = time.monotonic()

    def run() -> None:
        if scan_project(services, project_id):
            scan_state.add_trigger(Trigger.RESUME)  # another worker takes it while this one has claimed the last tasks
        else:
            scan_state.take_triggers()

    previous = scan_state.read_state()
    message = run_and_log_errors(previous, project_id, "scan", run)
    if message:
        scan_state.take_triggers()
    if message or previous.failing:
        scan_state.finish(message, time.monotonic() - started)
