"""Prometheus metrics. Those of the cycles are read from the data directory, so they cover every worker."""

import logging
import time
from collections.abc import Callable, Iterator
from contextlib import suppress
from typing import NamedTuple

from flask import Flask, Response, g, request
from prometheus_client import CONTENT_TYPE_LATEST, CollectorRegistry, Histogram, generate_latest
from prometheus_client.core import CounterMetricFamily, GaugeMetricFamily, Metric
from prometheus_client.registry import Collector

from boxloop.services.status import ProjectStatus, read_status
from boxloop.storage.data_directory import DataDirectory
from boxloop_model.errors import BoxloopError

log = logging.getLogger(__name__)


class ProjectMetric(NamedTuple):
    """A metric with one sample for each project."""

    family_type: type[CounterMetricFamily | GaugeMetricFamily]
    name: str
    description: str
    get_value: Callable[[ProjectStatus], float]
    unreadable_value: float | None = None
    """The value for a project whose status cannot be read. None omits the sample."""


PROJECT_METRICS = (
    ProjectMetric(CounterMetricFamily, "boxloop_cycles", "Cycles run", lambda status: status.cycles),
    ProjectMetric(CounterMetricFamily, "boxloop_cycle_errors", "Cycles that failed", lambda status: status.failures),
    ProjectMetric(
        CounterMetricFamily, "boxloop_cycle_seconds", "Time spent in cycles", lambda status: status.busy_seconds
    ),
    ProjectMetric(
        GaugeMetricFamily,
        "boxloop_failing",
        "Whether the last cycle failed",
        lambda status: status.failing,
        unreadable_value=1,
    ),
    ProjectMetric(
        GaugeMetricFamily,
        "boxloop_labels_used",
        "Labeled tasks used by the current model version",
        lambda status: status.labels_used,
    ),
    ProjectMetric(
        GaugeMetricFamily,
        "boxloop_training_seconds",
        "Training time of the current model version",
        lambda status: status.training_seconds or 0,
    ),
    ProjectMetric(
        GaugeMetricFamily, "boxloop_queued_tasks", "Unlabeled tasks with a queue position", lambda status: status.queued
    ),
    ProjectMetric(
        GaugeMetricFamily,
        "boxloop_bad_images",
        "Tasks excluded because of an unreadable image",
        lambda status: status.bad_images,
    ),
)


class StatusCollector(Collector):
    """Reads the status of the projects, the server and the job queue at each scrape."""

    def __init__(self, data: DataDirectory, count_waiting_jobs: Callable[[], int]) -> None:
        self._data = data
        self._count_waiting_jobs = count_waiting_jobs

    def collect(self) -> Iterator[Metric]:
        yield from self._collect_project_metrics()
        yield GaugeMetricFamily("boxloop_server_problem", "Whether cycles cannot run", self._has_server_error())
        yield GaugeMetricFamily("boxloop_workers", "Running Redis workers", self._data.count_workers())
        with suppress(BoxloopError):  # Redis is unreachable
            yield GaugeMetricFamily("boxloop_waiting_jobs", "Jobs that wait for a worker", self._count_waiting_jobs())

    def _collect_project_metrics(self) -> Iterator[Metric]:
        statuses: list[ProjectStatus] = []
        unreadable_ids = []
        for project_id in self._data.list_project_ids():
            try:
                statuses += read_status(self._data, project_id).projects
            except Exception as error:  # one project's error must not fail the scrape
                log.debug("Project %d has no metrics: %s", project_id, error)
                unreadable_ids.append(project_id)
        statuses = [status for status in statuses if status.tasks or status.connected or status.failing]
        for metric in PROJECT_METRICS:
            family = metric.family_type(metric.name, metric.description, labels=["project"])
            for status in statuses:
                family.add_metric([str(status.project_id)], float(metric.get_value(status)))
            if metric.unreadable_value is not None:
                for project_id in unreadable_ids:
                    family.add_metric([str(project_id)], metric.unreadable_value)
            yield family

    def _has_server_error(self) -> bool:
        server = self._data.get_running_server()
        return bool(self._data.get_disk_error() or (server and server.error))


def add_metrics(app: Flask, data: DataDirectory, count_waiting_jobs: Callable[[], int]) -> None:
    """Add the /metrics route to `app`, and measure the latency of every request by its Flask endpoint name."""
    registry = CollectorRegistry()
    registry.register(StatusCollector(data, count_waiting_jobs))
    latency = Histogram("boxloop_request_seconds", "Request latency", ["endpoint", "status"], registry=registry)

    def record_start_time() -> None:
        g.start_time = time.monotonic()

    # This runs first, because a failed authentication skips the functions after it.
    app.before_request_funcs[None].insert(0, record_start_time)

    @app.after_request
    def record_latency(response: Response) -> Response:
        duration_seconds = time.monotonic() - g.start_time
        latency.labels(request.endpoint or "none", response.status_code).observe(duration_seconds)
        return response

    @app.get("/metrics", endpoint="metrics")
    def get_metrics() -> Response:
        return Response(generate_latest(registry), content_type=CONTENT_TYPE_LATEST)
