"""The names of the files that `boxloop export` writes or refers to."""

from collections import Counter
from collections.abc import Sequence
from contextlib import suppress
from pathlib import Path, PurePosixPath

from boxloop.label_studio.addresses import parse_image_address
from boxloop_model.data.file_names import sanitize_path
from boxloop_model.data.image_lookup import normalize_name
from boxloop_model.errors import BoxloopError
from boxloop_model.utils.json_files import read_json_file

CARD_FILE = "README.md"
ONNX_FILE = "model.onnx"
PLAIN_ONNX_FILE = "model_plain.onnx"
COCO_FILE = "annotations.json"
TASKS_FILE = "tasks.json"
LABEL_CONFIG_FILE = "label_config.xml"
LABELS_FILE = "labels.json"
IMAGE_DIRECTORY = "images"
CARD_TITLE = "# Box detector,"
"""The start of a model card. It also identifies the cards of previous exports, so it does not change."""
VERSION_FILE = "version.json"
PROJECT_RECORD_FILES = (VERSION_FILE, "trained.json")


def list_model_descriptions(directory: Path) -> list[str]:
    """Return the names of the files in `directory` that are valid only for the weights beside them."""
    names = [name for name in (ONNX_FILE, PLAIN_ONNX_FILE, *PROJECT_RECORD_FILES) if (directory / name).exists()]
    with suppress(OSError):
        if CARD_TITLE.encode() in (directory / CARD_FILE).read_bytes():
            names.append(CARD_FILE)
    with suppress(OSError, BoxloopError):  # a user's annotation file may have this name
        read_json_file(directory / LABELS_FILE, list[str])
        names.append(LABELS_FILE)
    return names


def assign_file_names(urls: Sequence[str], fallback_names: Sequence[str]) -> list[str]:
    """Return a portable relative path per URL. Different URLs get different paths.

    The host is included only where two URLs have the same path, and a number only where that does not suffice.
    A URL without a path gets its entry of `fallback_names`.
    """
    addresses = {url: parse_image_address(url) for url in urls}
    path_by_url = {
        url: sanitize_path(address.path.as_posix().removeprefix("data/upload/"))
        for url, address in addresses.items()
        if address.path.name
    }
    path_counts = Counter(normalize_name(path) for path in path_by_url.values())
    use_counts = Counter[str]()

    def is_available(name: str, url: str) -> bool:
        """A path that only one URL has is reserved for that URL."""
        is_reserved = name != path_by_url.get(url) and path_counts[normalize_name(name)] == 1
        return not use_counts[normalize_name(name)] and not is_reserved

    name_by_url: dict[str, str] = {}
    names = []
    for url, fallback_name in zip(urls, fallback_names, strict=True):
        if url not in name_by_url or url not in path_by_url:
            path = PurePosixPath(path_by_url.get(url, fallback_name))
            if path_counts[normalize_name(str(path))] > 1:
                path = PurePosixPath(sanitize_path(addresses[url].host), path)
            name = str(path)
            path_key = normalize_name(name)
            while not is_available(name, url):
                use_counts[path_key] += 1
                name = str(path.with_stem(f"{path.stem}-{use_counts[path_key]}"))
            use_counts[normalize_name(name)] += 1
            name_by_url[url] = name
        names.append(name_by_url[url])
    return names
