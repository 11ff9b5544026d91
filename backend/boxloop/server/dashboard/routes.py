"""Adds the dashboard to the application. The page contains no data and is public; the API requires the login."""

from importlib.util import find_spec
from pathlib import Path

from flask import Blueprint, Flask, Response, request, send_file

from boxloop.server.dashboard.api import create_api_blueprint
from boxloop.server.predictor import Predictor
from boxloop.services.container import Services

SECURITY_HEADERS = {
    "Content-Security-Policy": "default-src 'self'; img-src 'self' blob: data:; style-src 'self' 'unsafe-inline'; "
    "frame-ancestors 'none'; base-uri 'none'; form-action 'none'",
    "X-Content-Type-Options": "nosniff",
    "Referrer-Policy": "no-referrer",
}
PLOTLY_MAX_AGE_SECONDS = 86400


def add_dashboard(app: Flask, services: Services, predictor: Predictor) -> None:
    api = create_api_blueprint(services, predictor)
    app.register_blueprint(_create_page_blueprint())
    app.register_blueprint(api, url_prefix="/api")

    @app.after_request
    def add_security_headers(response: Response) -> Response:
        response.headers.update(SECURITY_HEADERS)
        if request.blueprint == api.name:
            response.headers["Cache-Control"] = "no-store"
        return response


def _create_page_blueprint() -> Blueprint:
    page = Blueprint("page", __name__, static_folder="static", static_url_path="/static")

    @page.get("/", endpoint="index")
    def get_index() -> Response:
        return page.send_static_file("index.html")

    @page.get("/charts.js", endpoint="charts")
    def get_plotly_script() -> Response:
        plotly_spec = find_spec("plotly")  # locates the package without importing it
        assert plotly_spec and plotly_spec.origin
        script_path = Path(plotly_spec.origin).parent / "package_data" / "plotly.min.js"
        return send_file(script_path, max_age=PLOTLY_MAX_AGE_SECONDS)

    return page
