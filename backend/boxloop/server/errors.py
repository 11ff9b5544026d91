"""Converts exceptions to HTTP responses whose JSON body is `{"error": message}`."""

import sqlite3

from flask import Flask, Response, jsonify, request
from werkzeug.exceptions import BadRequest, HTTPException, ServiceUnavailable

from boxloop.server.auth import DASHBOARD_API_PREFIX
from boxloop_model.errors import BoxloopError

MAX_REASON_PHRASE_LENGTH = 400


def add_error_handlers(app: Flask) -> None:
    app.register_error_handler(BoxloopError, _handle_boxloop_error)
    app.register_error_handler(OSError, _handle_os_error)
    app.register_error_handler(sqlite3.Error, _handle_database_error)
    app.register_error_handler(HTTPException, _create_error_response)


def _handle_boxloop_error(error: BoxloopError) -> Response:
    return _create_error_response(BadRequest(str(error)))


def _handle_os_error(error: OSError) -> Response:
    # The TimeoutError of a future has no message.
    return _create_error_response(ServiceUnavailable(str(error) or "The request timed out."))


def _handle_database_error(error: sqlite3.Error) -> Response:
    return _create_error_response(ServiceUnavailable(f"The task database cannot be read ({error})."))


def _create_error_response(error: HTTPException) -> Response:
    response = jsonify(error=error.description)
    omitted_headers = {"Content-Type"}
    if request.path.startswith(DASHBOARD_API_PREFIX):
        # This header opens the browser's login dialog, which would cover the dashboard's login form.
        omitted_headers.add("WWW-Authenticate")
    response.headers.extend((name, value) for name, value in error.get_headers() if name not in omitted_headers)
    # Label Studio shows its user the status line, but not the body.
    response.status = f"{error.code} {_format_reason_phrase(error.description or '')}"
    return response


def _format_reason_phrase(message: str) -> str:
    """Truncate `message`, and replace each character that is not printable ASCII with a question mark."""
    return "".join(character if " " <= character <= "~" else "?" for character in message[:MAX_REASON_PHRASE_LENGTH])
