"""Turns names from users' data into relative paths that are valid and distinct on every system."""

import re
from collections import Counter
from collections.abc import Iterable
from pathlib import PurePosixPath

from boxloop_model.data.image_lookup import normalize_name, split_path

# Control characters, surrogates, line separators, bidirectional overrides, and the characters that Windows forbids.
UNSAFE_CHARACTERS = re.compile(r'[\x00-\x1f\x7f-\x9f\ud800-\udfff\u2028-\u202e\u2066-\u2069\ufffe\uffff<>:"|?*]')
MAX_NAME_BYTES = 200


def sanitize_path(path: str) -> str:
    """Replace unsafe characters, and keep only the last `MAX_NAME_BYTES` of each part."""
    parts = UNSAFE_CHARACTERS.sub("_", path).split("/")
    return "/".join(part.encode()[-MAX_NAME_BYTES:].decode(errors="ignore") for part in parts)


def assign_stems(file_names: Iterable[str], reserved_directory: str = "") -> list[str]:
    """Return for each name a distinct relative path without the extension. A repeated one gets a number.

    A directory named `reserved_directory` gets an underscore appended.
    """
    stems = [_to_stem(name, reserved_directory) for name in file_names]
    used_keys = set(map(normalize_name, stems))
    use_counts = Counter[str]()
    for index, stem in enumerate(stems):
        key = normalize_name(stem)
        use_counts[key] += 1
        if use_counts[key] > 1:
            while f"{key}-{use_counts[key]}" in used_keys:
                use_counts[key] += 1
            stems[index] = f"{stem}-{use_counts[key]}"
            used_keys.add(normalize_name(stems[index]))
    return stems


def _to_stem(file_name: str, reserved_directory: str) -> str:
    """Leading dots are removed, since readers skip hidden files, and outer spaces, since lists of names lose them."""
    *directories, name = split_path(sanitize_path(file_name)) or ("",)
    *directories, stem = (part.lstrip(". ").strip() or "_" for part in (*directories, PurePosixPath(name).stem))
    return "/".join([*(f"{part}_" if part == reserved_directory else part for part in directories), stem])
