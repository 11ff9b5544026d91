"""Formats an exception of a library for an error message, with its root cause and without credentials."""

import os
import re

MAX_MESSAGE_LENGTH = 400
TOKEN_VARIABLES = ("HF_TOKEN", "HUGGING_FACE_HUB_TOKEN")
CREDENTIAL_PATTERN = re.compile(
    r"""
    \bhf_[A-Za-z0-9]{20,}       # a model hub token
    | (?<=Bearer\ )\S+          # an Authorization header
    | (?<=://)\S+(?=@)          # the user name and password in a URL, such as a proxy's
    | (?<=[^\s?]\?)[^\s'"]+     # a query string, which holds the signature of a download URL
    """,
    re.VERBOSE,
)


def format_cause(error: BaseException) -> str:
    """Return the type and the message of `error` on one line, followed by those of its root cause if they differ."""
    chain = [error]
    while (cause := _get_cause(chain[-1])) is not None and cause not in chain:
        chain.append(cause)
    root = chain[-1]
    if root is error or (str(root) and str(root) in str(error)[:MAX_MESSAGE_LENGTH]):
        return _format_exception(error)
    return f"{_format_exception(error)}; caused by {_format_exception(root)}"


def _get_cause(error: BaseException) -> BaseException | None:
    return error.__cause__ if error.__suppress_context__ else error.__context__


def _format_exception(error: BaseException) -> str:
    message = str(error)
    for name in TOKEN_VARIABLES:
        if token := os.environ.get(name, "").strip():
            message = message.replace(token, "***")
    message = CREDENTIAL_PATTERN.sub("***", " ".join(message.split()))
    if len(message) > MAX_MESSAGE_LENGTH:
        message = f"{message[:MAX_MESSAGE_LENGTH]}…"
    return f"{type(error).__name__}: {message.rstrip('.')}" if message else type(error).__name__
