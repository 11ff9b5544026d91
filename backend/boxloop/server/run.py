"""Implements `boxloop serve`: runs the application on waitress, and the scheduler in a background thread."""

import logging
import signal
import sys
import threading
from contextlib import suppress

from filelock import FileLock, Timeout
from flask import Flask
from waitress.server import BaseWSGIServer, MultiSocketServer, create_server

from boxloop.jobs.processes import stop_children
from boxloop.jobs.queues import JobQueue, LocalJobQueue, RedisJobQueue
from boxloop.jobs.scheduler import Scheduler
from boxloop.label_studio.client import is_loopback
from boxloop.server import first_version
from boxloop.server.app import create_app
from boxloop.server.auth import Authenticator
from boxloop.server.bodies import MAX_BODY_BYTES
from boxloop.server.dashboard.routes import add_dashboard
from boxloop.server.metrics import add_metrics
from boxloop.server.predictor import MAX_WAITING_REQUESTS, Predictor
from boxloop.services.container import Services
from boxloop.settings import Settings
from boxloop.storage.data_directory import ServerRecord
from boxloop_model.errors import BoxloopError

EXTRA_THREAD_COUNT = 12  # for large bodies, the dashboard's slow calls, /health and /setup
RECEIVE_BUFFER_BYTES = 2**18
LOCK_TIMEOUT_SECONDS = 2
WILDCARD_TO_LOOPBACK = {"0.0.0.0": "127.0.0.1", "::": "::1"}
log = logging.getLogger(__name__)


def serve(settings: Settings, host: str, port: int) -> None:
    """Serve until SIGINT or SIGTERM, then stop the child processes. A data directory admits one server."""
    services = Services(settings)
    data = services.data
    allows_registration = is_loopback(host) and settings.basic_auth_pass is None
    authenticator = Authenticator(settings.basic_auth_user, data.password, settings.webhook_secret, allows_registration)
    log.info("Installation %s keeps its data in %s.", data.installation.id, data.root)
    try:
        lock = FileLock(data.server_lock_path, timeout=LOCK_TIMEOUT_SECONDS).acquire()
    except Timeout as error:
        raise BoxloopError(f"Another server uses {data.root}. Stop it, or set another MODEL_DIR.") from error
    signal.signal(signal.SIGTERM, lambda *_: sys.exit(0))
    try:
        with lock:
            _run_server(services, authenticator, host, port)
    finally:
        stop_children()


def create_http_server(app: Flask, host: str, port: int) -> BaseWSGIServer | MultiSocketServer:
    """Bind `app` with more threads than can wait for predictions, so that /health and /setup always get one."""
    try:
        return create_server(
            app,
            host=host,
            port=port,
            threads=MAX_WAITING_REQUESTS + first_version.MAX_WAITING_REQUESTS + EXTRA_THREAD_COUNT,
            max_request_body_size=MAX_BODY_BYTES,
            recv_bytes=RECEIVE_BUFFER_BYTES,
        )
    except (OSError, ValueError) as error:
        raise BoxloopError(
            f"boxloop cannot listen on {host}, port {port} ({error}). Set another --host or --port."
        ) from error


def _run_server(services: Services, authenticator: Authenticator, host: str, port: int) -> None:
    settings = services.settings
    data = services.data
    job_queue: JobQueue = RedisJobQueue(settings) if settings.redis_url else LocalJobQueue(settings)
    predictor = Predictor(settings, services)
    app = create_app(data, authenticator, predictor)
    add_dashboard(app, services, predictor)
    add_metrics(app, data, job_queue.count_waiting_jobs)
    server = create_http_server(app, host, port)
    url = _format_server_url(host, port)

    def write_server_record(error: str | None) -> None:
        with suppress(OSError):  # `error` may be about a full disk
            ServerRecord(url=url, error=error).write(data.server_record_path)

    write_server_record(None)
    scheduler = Scheduler(data, job_queue, settings.sync_seconds, on_error_change=write_server_record)
    threading.Thread(target=scheduler.run_forever, daemon=True).start()
    log.info("`boxloop dashboard` prints the dashboard's link and login.")
    log.info("Serving on %s for Label Studio at %s. Next: boxloop connect PROJECT_ID", url, settings.label_studio_url)
    server.run()


def _format_server_url(host: str, port: int) -> str:
    """Return the URL at which a client on this machine reaches a server that is bound to `host`."""
    address = WILDCARD_TO_LOOPBACK.get(host, host)
    is_ipv6 = ":" in address
    return f"http://[{address}]:{port}" if is_ipv6 else f"http://{address}:{port}"
