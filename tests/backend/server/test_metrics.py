"""The metric names and `endpoint` labels of release 0.2.2, on which users' queries depend."""

from prometheus_client.parser import text_string_to_metric_families

from boxloop.server.dashboard.routes import add_dashboard
from boxloop.services.container import Services
from support.flask_app import ANONYMOUS, create_client


def test_metric_names_are_stable(data):
    families = text_string_to_metric_families(create_client(data).get("/metrics").text)
    assert {family.name for family in families} == {
        "boxloop_bad_images", "boxloop_cycle_errors", "boxloop_cycle_seconds", "boxloop_cycles", "boxloop_failing",
        "boxloop_labels_used", "boxloop_queued_tasks", "boxloop_request_seconds", "boxloop_server_problem",
        "boxloop_training_seconds", "boxloop_waiting_jobs", "boxloop_workers",
    }  # fmt: skip


def test_endpoint_names_are_stable(data):
    app = create_client(data).application
    add_dashboard(app, Services(data.settings), predictor=None)
    assert set(app.view_functions) == {
        "health", "setup", "predict", "webhook", "versions", "metrics",
        "page.index", "page.charts", "page.static",
        "api.projects", "api.project", "api.labeled_boxes", "api.image", "api.preview", "api.upload",
        "api.change", "api.train", "api.audit", "api.rollback", "api.examples",
        "api.agreement", "api.task_agreement", "api.dismissals", "api.estimate", "api.queue",
    }  # fmt: skip


def test_an_unauthorized_request_is_measured(data):
    client = create_client(data)
    client.get("/versions", headers=ANONYMOUS)
    assert 'boxloop_request_seconds_count{endpoint="versions",status="401"} 1.0' in client.get("/metrics").text
