"""Runs the estimate of what the model could label, and reads its state for the page.

A thread of the server sends each task to the prediction process as a job of its own. So the loaded model is reused,
and an annotator waits for at most one task.
"""

import threading

from boxloop.jobs.supervisor import supervise_job
from boxloop.label_studio.client import Json
from boxloop.pipeline.context import ProjectContext
from boxloop.pipeline.labeling_estimate import estimate_labeling
from boxloop.pipeline.snapshot import open_snapshot
from boxloop.server.predictor import Predictor
from boxloop.services.container import Services
from boxloop.storage.input_hashes import compute_display_hash
from boxloop.storage.job_state import JobPhase
from boxloop.storage.labeling_estimate import LabelingEstimate
from boxloop.storage.project_directory import ProjectDirectory


def start_estimate(services: Services, predictor: Predictor, project_directory: ProjectDirectory) -> None:
    """Return once the estimate is running. Do nothing if it already is."""
    job_state = project_directory.get_estimate_state()
    if job_state.get_phase() == JobPhase.RUNNING:
        return
    has_started = threading.Event()

    def run() -> None:
        has_started.set()
        with open_snapshot(services, project_directory.id, job_state.report_progress, sync_first=False) as snapshot:
            estimate_labeling(snapshot, lambda job, task_id: predictor.run_on_task(job, project_directory, task_id))

    def supervise() -> None:
        try:
            supervise_job(job_state, project_directory.id, "estimate", run)
        finally:
            has_started.set()

    threading.Thread(target=supervise, daemon=True).start()
    has_started.wait()


def read_estimate(context: ProjectContext) -> Json:
    """Return the last estimate, if any, and the progress or the error of the last run."""
    job_state = context.directory.get_estimate_state()
    is_running = job_state.get_phase() == JobPhase.RUNNING
    state = job_state.read_state()
    estimate = LabelingEstimate.read_if_valid(context.directory.estimate_path)
    inputs = (context.versions.get_current_number(), compute_display_hash(context.config, context.settings.threshold))
    is_superseded = bool(estimate and state.last_error_at and state.last_error_at < estimate.created_at)  # by the CLI
    return {
        "result": estimate and estimate.model_dump(mode="json"),
        "is_outdated": bool(estimate and (estimate.version, estimate.display_hash) != inputs),
        "progress": {"done": state.done, "total": state.total} if is_running else None,
        "error": state.last_error if state.failing and not (is_running or is_superseded) else None,
    }
