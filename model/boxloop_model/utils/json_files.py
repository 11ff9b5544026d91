"""Parses annotation files within a memory bound.

Records are decoded into compact structs, and free-form values stay `msgspec.Raw` until they are needed.
"""

import codecs
import json
import re
from pathlib import Path

import msgspec

from boxloop_model.errors import BoxloopError

MAX_FILE_BYTES = 600_000_000
MAX_OBJECT_COUNT = 5_000_000
MAX_VALUE_BYTES = 30_000_000
"""The limit for a free-form value, which can take 30 times its size as Python objects."""
# Matches up to the next NaN or Infinity outside a string.
NEXT_NON_FINITE_LITERAL = re.compile(rb'(?:[^"NI-]++|-(?!I)|"(?:[^"\\]++|\\.)*+")*+(NaN|-?Infinity)')


class SchemaError(BoxloopError):
    """JSON that is malformed or lacks the expected structure. The message is a fragment, without the file's name."""


def read_json_file[Value](path: Path, schema: type[Value]) -> Value:
    """Decode `path` as `schema`. Raise SchemaError if it does not match, and BoxloopError if it exceeds a limit."""
    if (byte_count := path.stat().st_size) > MAX_FILE_BYTES:
        raise BoxloopError(f"{path} has {byte_count:,} bytes, and the limit is {MAX_FILE_BYTES:,}. Split the file.")
    content = bytearray(path.read_bytes())
    if not json.detect_encoding(content[:4]).startswith("utf-8"):
        raise BoxloopError(f"{path} is not UTF-8 text. Save it as UTF-8.")
    if content.startswith(codecs.BOM_UTF8):
        del content[: len(codecs.BOM_UTF8)]
    if (object_count := content.count(b"{")) > MAX_OBJECT_COUNT:
        raise BoxloopError(
            f"{path} has {object_count:,} JSON objects, and the limit is {MAX_OBJECT_COUNT:,}. Split the file."
        )
    if b"NaN" in content or b"Infinity" in content:
        _replace_non_finite_literals(content)
    return _decode(content, schema)


def decode_value[Value](raw: msgspec.Raw, schema: type[Value]) -> Value:
    """Decode a value that `read_json_file` has left undecoded."""
    if len(raw) > MAX_VALUE_BYTES:
        raise SchemaError(f"one value has {len(raw):,} bytes, and the limit is {MAX_VALUE_BYTES:,}")
    return _decode(raw, schema)


def _decode[Value](content: bytearray | msgspec.Raw, schema: type[Value]) -> Value:
    try:
        return msgspec.json.decode(content, type=schema, strict=False)
    except UnicodeDecodeError as error:
        raise SchemaError("the text is not UTF-8; save it as UTF-8") from error
    except (msgspec.DecodeError, RecursionError) as error:
        raise SchemaError(str(error)) from error


def _replace_non_finite_literals(content: bytearray) -> None:
    """Replace NaN and Infinity, which Python's json module writes but JSON forbids, with empty strings in place."""
    offset = 0
    while match := NEXT_NON_FINITE_LITERAL.match(content, offset):
        start, offset = match.span(1)
        content[start:offset] = b'""'.ljust(offset - start)
