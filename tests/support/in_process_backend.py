"""The real backend in the test's process, without a scheduler: a cycle runs only when the test calls for one."""

import threading
from concurrent.futures import ThreadPoolExecutor
from dataclasses import replace

from werkzeug.serving import make_server

from boxloop.jobs.background import run_background_job
from boxloop.jobs.entry_points import run_supervised_cycle
from boxloop.pipeline.train import train_candidate
from boxloop.server.app import create_app
from boxloop.server.auth import Authenticator
from boxloop.server.dashboard.routes import add_dashboard
from boxloop.server.predictor import Predictor
from boxloop.services.connection import Connection
from boxloop.services.container import Services
from boxloop.services.status import read_status
from boxloop.settings import read_settings
from boxloop.storage.job_state import Trigger
from support.label_studio import PASSWORD

MAX_CYCLES = 10
SHUTDOWN_POLL_SECONDS = 0.05
_first_candidates = {}


class InProcessBackend:
    def __init__(self, registry):
        self.services = Services(read_settings())
        self.services.models.registry = registry
        self.data = self.services.data
        self.reuses_first_models = True
        """Set it to False in a test that observes a project's first training, or makes it fail."""
        self._deferred_jobs = set()
        self._prediction_executor = ThreadPoolExecutor(1)

        settings = self.services.settings
        predictor = Predictor(settings, self.services, self._submit_prediction_job)
        app = create_app(self.data, Authenticator("boxloop", PASSWORD, settings.webhook_secret, True), predictor)
        add_dashboard(app, self.services, predictor)
        self.http_server = make_server("127.0.0.1", 0, app, threaded=True)
        self.url = f"http://127.0.0.1:{self.http_server.port}"
        threading.Thread(target=self.http_server.serve_forever, args=(SHUTDOWN_POLL_SECONDS,), daemon=True).start()

    def stop_http_server(self):
        self.http_server.shutdown()
        self.http_server.server_close()

    def update_settings(self, **changes):
        """Change the server's settings, as a restart with other environment variables would."""
        self.data.settings = self.services.settings = self.services.settings.model_copy(update=changes)

    def clear_model_cache(self):
        self.services.models._load_cached.cache_clear()

    def get_directory(self, project):
        return self.data.get_project(project.id)

    def get_status(self, project):
        return read_status(self.data, project.id).projects[0]

    def get_trained_fingerprints(self, project):
        """Return the fingerprints of the labeled images that the project's current model was trained on."""
        return self.services.models.load_current(self.get_directory(project).versions).model.trained_fingerprints

    def create_connection(self, project):
        return Connection(self.services.client, self.get_directory(project), self.services.settings.webhook_secret)

    def connect(self, project):
        return self.create_connection(project).connect(None, self.url, "boxloop", PASSWORD)

    def run_cycle(self, project):
        run_supervised_cycle(self.services, project.id)

    def run_until_idle(self, project):
        """Run cycles until one does not request another, and return the project's status."""
        for _ in range(MAX_CYCLES):
            self.run_cycle(project)
            if Trigger.RESUME not in self.get_directory(project).job_state.get_triggers():
                return self.get_status(project)
        raise AssertionError(f"project {project.id} still requests another cycle after {MAX_CYCLES} cycles")

    def train_candidate(self, context, models, run):
        """Replace the cycle's `train_candidate`: a project's first models are trained once per test process.

        Many tests begin with the same annotations, and training is deterministic. A run that could continue from a
        stored version always trains.
        """
        versions = context.versions.list_newest_first()
        could_continue = any(run.is_preliminary or not version.is_preliminary for version in versions)
        if could_continue or not self.reuses_first_models:
            return train_candidate(context, models, run)
        fingerprints = tuple(example.fingerprint for example in run.train_set.examples)
        key = (models.registry, run.input_hash, run.is_preliminary, tuple(context.config.labels), fingerprints)
        if key not in _first_candidates:
            _first_candidates[key] = train_candidate(context, models, run)
        return replace(_first_candidates[key], run=run)

    def defer_background_job(self, _services, _function, project_id, job):
        """Replace `start_background_process`: the job waits for `run_background_jobs`."""
        self._deferred_jobs.add((project_id, job))

    def run_background_jobs(self):
        while self._deferred_jobs:
            run_background_job(self.services, *self._deferred_jobs.pop())

    def _submit_prediction_job(self, job, *arguments):
        return self._prediction_executor.submit(job, self.services, *arguments)
