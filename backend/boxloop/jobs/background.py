"""Long jobs that run in a process of their own, so that they never delay a cycle."""

import os
from collections.abc import Callable

from boxloop.jobs.processes import start_background_process
from boxloop.jobs.supervisor import supervise_job
from boxloop.pipeline.audit import audit_project, clear_outdated_audit_error
from boxloop.pipeline.challenger import train_challenger
from boxloop.pipeline.compact.idle_job import train_compact_when_idle
from boxloop.pipeline.context import ProjectContext
from boxloop.pipeline.snapshot import open_snapshot
from boxloop.services.container import Services
from boxloop.services.images import TaskImages
from boxloop.services.models import ModelCache
from boxloop.storage.job_state import BackgroundJob, JobPhase, Trigger

JOB_FUNCTIONS: dict[BackgroundJob, Callable[[ProjectContext, TaskImages, ModelCache], object]] = {
    BackgroundJob.CHALLENGER: train_challenger,
    BackgroundJob.AUDIT: audit_project,
    BackgroundJob.COMPACT: train_compact_when_idle,
}


def start_background_jobs(services: Services, context: ProjectContext) -> None:
    """Start the jobs that were triggered and, after their backoff, those that were killed."""
    clear_outdated_audit_error(context)
    for job in BackgroundJob:
        job_state = context.directory.get_background_state(job)
        phase = job_state.get_phase()
        if phase == JobPhase.WAITING or (phase == JobPhase.KILLED and not job_state.get_restart_delay()):
            start_background_process(services, _run_job_and_exit, context.directory.id, job)


def run_background_job(services: Services, project_id: int, job: BackgroundJob) -> None:
    directory = services.data.get_project(project_id)
    job_state = directory.get_background_state(job)

    def run() -> None:
        with open_snapshot(services, project_id, job_state.report_progress, sync_first=False) as snapshot:
            JOB_FUNCTIONS[job](snapshot.context, snapshot.images, services.models)

    supervise_job(job_state, project_id, job, run)
    directory.job_state.add_trigger(Trigger.RESUME)


def _run_job_and_exit(services: Services, project_id: int, job: BackgroundJob) -> None:
    """Skip the interpreter's slow shutdown, during which the cycle that follows could not start the next job."""
    run_background_job(services, project_id, job)
    os._exit(0)
