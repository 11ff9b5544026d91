"""Interprets the image addresses in task data: as file paths, or as embedded images."""

import base64
import binascii
from contextlib import suppress
from pathlib import PurePosixPath
from typing import NamedTuple
from urllib.parse import parse_qs, unquote, unquote_to_bytes, urlsplit

from boxloop_model.data.image_lookup import MAX_PATH_CHARACTERS, split_path
from boxloop_model.data.images import check_byte_count
from boxloop_model.errors import ImageError

MAX_ADDRESS_CHARACTERS = 4 * MAX_PATH_CHARACTERS


class ImageAddress(NamedTuple):
    host: str
    """The host or the bucket. Empty for a path and for a file that Label Studio serves."""
    path: PurePosixPath
    """Relative and without "..". Empty for a data URI and for an invalid address."""


def is_data_uri(url: str) -> bool:
    return url[:100].lstrip().lower().startswith("data:")


def decode_data_uri(url: str) -> bytes:
    """Return the content of a data URI, whose base64 padding may be missing."""
    header, _, payload = url.strip().partition(",")
    check_byte_count(len(payload) * 3 // 4)
    content = unquote_to_bytes(payload)
    if not header.lower().endswith(";base64"):
        return content
    try:
        return base64.b64decode(content + b"==")
    except binascii.Error as error:
        raise ImageError("the data URI is not valid base64; import the task again") from error


def parse_image_address(url: str) -> ImageAddress:
    """Return the location of the original file, also where `url` is a Label Studio endpoint that serves it."""
    if not is_data_uri(url) and len(url) <= MAX_ADDRESS_CHARACTERS:
        with suppress(ValueError):
            parts = urlsplit(url.strip().replace("\\", "/"))
            # A "+" is part of a file name here, not an encoded space.
            query = {name: values[0] for name, values in parse_qs(parts.query.replace("+", "%2B")).items()}
            if "fileuri" in query:  # cloud storage, resolved by Label Studio
                storage_url = base64.urlsafe_b64decode(query["fileuri"] + "==").decode(errors="replace")
                return parse_image_address(storage_url)
            if served_path := query.get("d") or query.get("filepath"):
                return ImageAddress("", PurePosixPath(*split_path(served_path)))
            host = (parts.hostname or "").strip(".")
            return ImageAddress(host, PurePosixPath(*split_path(unquote(parts.path))))
    return ImageAddress("", PurePosixPath())
