"""Reads JSON request bodies in bounded memory and time.

A parser holds the GIL while it builds Python objects, and needs over 100 bytes for each value. A body can hold millions
of values, so they are counted before they are parsed, and msgspec skips the unused ones without allocating.
"""

import threading
from collections.abc import Iterator
from contextlib import contextmanager

import msgspec
from flask import request
from pydantic import BaseModel, ValidationError
from werkzeug.exceptions import BadRequest, RequestEntityTooLarge, ServiceUnavailable, UnsupportedMediaType

from boxloop_model.errors import format_validation_error

MAX_BODY_BYTES = 64 * 2**20
MAX_VALUE_COUNT = 500_000
"""The maximum number of JSON values that `read_body` converts to Python objects."""
LARGE_BODY_BYTES = 2**20
MAX_LARGE_BODIES = 3
"""Large bodies are parsed one at a time. This many may hold a server thread for that; others get status 503."""

_large_body_slots = threading.Semaphore(MAX_LARGE_BODIES)
_large_body_lock = threading.Lock()


@contextmanager
def open_body() -> Iterator[bytes]:
    """Yield the current request's JSON text. Parse it inside the block, where large bodies exclude each other."""
    # A web page cannot send this type to another origin without a preflight request.
    if not request.is_json:
        raise UnsupportedMediaType("The request body must be JSON, with the content type application/json.")
    if (request.content_length or 0) <= LARGE_BODY_BYTES:
        yield request.get_data(cache=False)
        return
    if not _large_body_slots.acquire(blocking=False):
        raise ServiceUnavailable(f"{MAX_LARGE_BODIES} large request bodies are being read. Retry.", retry_after=1)
    try:
        with _large_body_lock:
            yield request.get_data(cache=False)
    finally:
        _large_body_slots.release()


def read_body[Body: BaseModel](body_type: type[Body]) -> Body:
    """Parse the current request's whole body as `body_type`."""
    with open_body() as body:
        if estimate_value_count(body) > MAX_VALUE_COUNT:
            raise RequestEntityTooLarge(f"The request body has more than {MAX_VALUE_COUNT:,} JSON values. Send fewer.")
        try:
            return body_type.model_validate_json(body)
        except ValidationError as error:
            raise BadRequest(f"The request body is invalid ({format_validation_error(error)}).") from error


def decode_fields[Body: msgspec.Struct](body_type: type[Body], body: bytes) -> Body:
    """Parse the fields that `body_type` declares, and skip the rest of `body`."""
    try:
        return msgspec.json.decode(body, type=body_type)
    except (msgspec.DecodeError, UnicodeDecodeError) as error:
        raise BadRequest(f"The request body is invalid ({error}).") from error
    except RecursionError as error:
        raise BadRequest("The request body is nested too deeply.") from error


def estimate_value_count(text: bytes) -> int:
    """Return an upper bound on the number of values in the JSON `text`, without parsing it."""
    return 1 + sum(text.count(character) for character in b",[{")
