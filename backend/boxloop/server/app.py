"""Creates the Flask application."""

from flask import Flask, request

from boxloop.server.auth import Authenticator
from boxloop.server.bodies import MAX_BODY_BYTES
from boxloop.server.errors import add_error_handlers
from boxloop.server.ml_backend import add_ml_backend
from boxloop.server.predictor import Predictor
from boxloop.storage.data_directory import DataDirectory


def create_app(data: DataDirectory, authenticator: Authenticator, predictor: Predictor) -> Flask:
    """Return an application with the ML backend's routes. Routes that are added later are authenticated too."""
    app = Flask(__name__, static_folder=None)
    app.config["MAX_CONTENT_LENGTH"] = MAX_BODY_BYTES
    app.before_request(lambda: authenticator.check_request(request))
    add_ml_backend(app, data, authenticator, predictor)
    add_error_handlers(app)
    return app
