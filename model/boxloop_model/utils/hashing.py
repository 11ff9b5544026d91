"""Short hashes that detect whether the inputs of a stored result have changed."""

import hashlib
import json
from pathlib import Path

HASH_FORMAT_VERSION = 1


def compute_hash(*parts: object) -> str:
    """Return 24 hexadecimal digits for JSON data. Other objects raise TypeError, so no Python name is ever hashed."""
    text = json.dumps([HASH_FORMAT_VERSION, *parts], sort_keys=True)
    return hashlib.sha256(text.encode()).hexdigest()[:24]


def compute_file_digest(path: Path) -> bytes:
    """Return the SHA-256 digest of the file's content."""
    with path.open("rb") as file:
        return hashlib.file_digest(file, "sha256").digest()
