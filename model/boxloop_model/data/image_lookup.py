"""Finds the image file that an annotation refers to."""

import os
import re
import unicodedata
from collections import defaultdict
from collections.abc import Sequence
from enum import IntEnum
from functools import cached_property
from pathlib import Path
from typing import NamedTuple

from boxloop_model.data.boxes import Size
from boxloop_model.data.image_decoding import TRANSPOSING_ORIENTATIONS, read_orientation
from boxloop_model.data.images import IMAGE_SUFFIXES, LazyImage
from boxloop_model.errors import ImageError
from boxloop_model.utils.directories import iterate_files

ASPECT_TOLERANCE = 0.02
MAX_PATH_CHARACTERS = 4096
MAX_MESSAGE_PATH_CHARACTERS = 200
UPLOAD_PREFIX = re.compile(r"[0-9a-f]{8}-")


class ImageReference(NamedTuple):
    name: str
    """Identifies the image in messages."""
    path: str
    """The path in the annotation file, with either kind of separator."""
    size: Size | None = None
    """The size that the annotation file states, if any."""
    is_file_path: bool = False
    """True if `path` is a file system path, which may be absolute or lead out of the image directory."""


class MatchKind(IntEnum):
    """How a file matches a reference, from the weakest evidence to the strongest."""

    ORIGINAL_UPLOAD_NAME = 0
    PATH_SUFFIX = 1
    EXACT = 2


class MatchRank(NamedTuple):
    kind: MatchKind
    shared_part_count: int = 0
    is_literal: bool = True
    """False if the names are equal only after normalization, or only without the file's extension."""


class ImageMatch(NamedTuple):
    path: Path
    image: LazyImage
    rank: MatchRank


def has_same_aspect(first: Size, second: Size) -> bool:
    return abs(first[0] * second[1] / (first[1] * second[0]) - 1) <= ASPECT_TOLERANCE


def get_coordinate_size(
    stated_size: Size | None, match: ImageMatch, file_kind: str, is_from_label_studio: bool
) -> Size:
    """Return the size that the boxes refer to. Raise ImageError if the image has another aspect ratio than stated."""
    actual_size = match.image.size
    stated_size = stated_size or actual_size
    if has_same_aspect(stated_size, actual_size):
        return stated_size
    mismatch = "{} is {}×{} as displayed, but the {} file says {}×{}".format(
        match.path, *actual_size, file_kind, *stated_size
    )
    transposed_size = (stated_size[1], stated_size[0])
    is_exif_transposed = read_orientation(match.path.read_bytes()) in TRANSPOSING_ORIENTATIONS
    if not is_exif_transposed or not has_same_aspect(transposed_size, actual_size):
        raise ImageError(f"{mismatch}; correct the size, or check --images")
    if is_from_label_studio:  # it states the size before the EXIF orientation, and the boxes after it
        return transposed_size
    raise ImageError(
        f"{mismatch}, its size without the EXIF orientation. If the boxes are from Label Studio, use its JSON export "
        "or swap width and height; if they were drawn without the orientation, remove that tag from the image"
    )


def split_path(path: str) -> tuple[str, ...]:
    """Split `path` at either kind of separator. Empty parts, "." and ".." are dropped."""
    return tuple(part for part in path.replace("\\", "/").split("/") if part not in ("", ".", ".."))


class ImageFinder:
    """Resolves references against the files in and below one directory.

    In order of precedence, a file matches by its exact path; by the longest path suffix, where one path must end in
    the other; or by the name that a Label Studio upload had. Ambiguity is an error.
    """

    def __init__(self, image_directory: Path) -> None:
        self._directory = image_directory

    def find_all(self, references: Sequence[ImageReference]) -> list[ImageMatch | ImageError]:
        """Return one result per reference. Different paths share a file only if each matches it exactly."""
        results: list[ImageMatch | ImageError] = []
        indices_by_path = defaultdict[Path, list[int]](list)
        for index, reference in enumerate(references):
            try:
                match = self._find(reference)
            except ImageError as error:
                results.append(ImageError(f"{reference.name}: {error}"))
            else:
                results.append(match)
                indices_by_path[match.path].append(index)
        for indices in indices_by_path.values():
            if len(indices) > 1:
                _reject_shared_matches(references, results, indices)
        return results

    def _find(self, reference: ImageReference) -> ImageMatch:
        if len(reference.path) > MAX_PATH_CHARACTERS:
            raise ImageError(f"the path has more than {MAX_PATH_CHARACTERS} characters")
        parts = split_path(reference.path)
        relative_path = reference.path.replace("\\", "/") if reference.is_file_path else Path(*parts)
        exact_path = self._directory / relative_path
        if os.path.isfile(exact_path):  # noqa: PTH113 - never raises, whatever the name
            return ImageMatch(exact_path, LazyImage.from_file(exact_path), MatchRank(MatchKind.EXACT))
        ranks = self._rank_candidates(parts) if parts else {}
        if not ranks:
            raise ImageError(f"{self._directory} has no file that matches {_format_path(parts)}; check --images")
        best_rank = max(ranks.values())
        matches = [
            ImageMatch(path, LazyImage.from_file(path), rank) for path, rank in ranks.items() if rank == best_rank
        ]
        if reference.size and len(matches) > 1:
            matches = _filter_by_size(matches, reference.size)
        if other := next((match for match in matches if match.image.key != matches[0].image.key), None):
            raise ImageError(
                f"{matches[0].path} and {other.path} both match {_format_path(parts)}; "
                f"rename the right file to that path, or give a subdirectory as --images"
            )
        return matches[0]

    def _rank_candidates(self, parts: tuple[str, ...]) -> dict[Path, MatchRank]:
        """Return the rank of every file that matches the path `parts`."""
        ranks = {}
        normalized = tuple(map(normalize_name, parts))
        is_upload = _is_upload(parts)
        for file_parts in self._files_by_name.get(_compute_index_key(parts[-1]), []):
            file_name = normalize_name(file_parts[-1])
            if normalized[-1] not in (file_name, _remove_image_suffix(file_name)):
                continue
            count = min(len(parts), len(file_parts))
            is_literal = parts[-count:] == file_parts[-count:]
            if normalized[-count:-1] == tuple(map(normalize_name, file_parts[-count:-1])):
                kind = MatchKind.EXACT if is_upload else MatchKind.PATH_SUFFIX
                ranks[self._directory.joinpath(*file_parts)] = MatchRank(kind, count, is_literal)
            elif is_upload:  # the random prefix identifies the file in any directory
                ranks[self._directory.joinpath(*file_parts)] = MatchRank(MatchKind.EXACT)
        if is_upload and not ranks:
            original_name = UPLOAD_PREFIX.sub("", parts[-1], count=1)
            for file_parts in self._files_by_name.get(_compute_index_key(original_name), []):
                file_name = _sanitize_upload_name(file_parts[-1])
                if _sanitize_upload_name(original_name) in (file_name, _remove_image_suffix(file_name)):
                    ranks[self._directory.joinpath(*file_parts)] = MatchRank(MatchKind.ORIGINAL_UPLOAD_NAME)
        return ranks

    @cached_property
    def _files_by_name(self) -> dict[str, list[tuple[str, ...]]]:
        """The relative path of each file, by index key."""
        files_by_name = defaultdict(list)
        for path in iterate_files(self._directory):
            files_by_name[_compute_index_key(path.name)].append(path.parts[len(self._directory.parts) :])
        return files_by_name


def _filter_by_size(matches: list[ImageMatch], size: Size) -> list[ImageMatch]:
    """Return the matches of exactly `size`; failing that, those of its aspect ratio; failing that, all."""
    if same_size := [match for match in matches if match.image.size == size]:
        return same_size
    return [match for match in matches if has_same_aspect(match.image.size, size)] or matches


def _reject_shared_matches(
    references: Sequence[ImageReference], results: list[ImageMatch | ImageError], indices: list[int]
) -> None:
    """Replace with errors the `results` at `indices`, which are one file, unless one path matches it best."""
    matches = {index: match for index in indices if isinstance(match := results[index], ImageMatch)}
    scores = {}
    for index, match in matches.items():
        size = references[index].size
        scores[index] = (match.rank, size is None or has_same_aspect(size, match.image.size))
    best_score = max(scores.values())
    best_by_path = {split_path(references[index].path): index for index in indices if scores[index] == best_score}
    for index, match in matches.items():
        path = split_path(references[index].path)
        other_index = next((other for other_path, other in best_by_path.items() if other_path != path), None)
        if other_index is not None and match.rank.kind != MatchKind.EXACT:
            results[index] = ImageError(
                f"{references[index].name}: its only match is {match.path}, which also matches "
                f"{references[other_index].name}; put the right file at {_format_path(path)} below --images"
            )


def _format_path(parts: tuple[str, ...]) -> str:
    """Quote a path for a message, with control characters escaped and only the end of a long one."""
    text = repr("/".join(parts))
    return text if len(text) <= MAX_MESSAGE_PATH_CHARACTERS else f"'...{text[-MAX_MESSAGE_PATH_CHARACTERS:]}"


def _is_upload(parts: tuple[str, ...]) -> bool:
    """Return whether the name has Label Studio's upload prefix. Eight digits may be a date, so they need a context."""
    if not UPLOAD_PREFIX.match(parts[-1]):
        return False
    could_be_date = parts[-1][:8].isdigit()
    is_in_project_directory = len(parts) == 2 and parts[0].isdigit()
    return not could_be_date or "upload" in parts[-3:-1] or is_in_project_directory


def normalize_name(name: str) -> str:
    """Remove the differences in case and Unicode composition that Windows and macOS ignore."""
    return unicodedata.normalize("NFC", name).casefold()


def _sanitize_upload_name(name: str) -> str:
    """Apply Django's `get_valid_filename`, as Label Studio does to an upload."""
    return re.sub(r"[^-\w.]", "", normalize_name(name).strip().replace(" ", "_"))


def _remove_image_suffix(name: str) -> str:
    stem, dot, extension = name.rpartition(".")
    return stem if dot + extension in IMAGE_SUFFIXES else name


def _compute_index_key(name: str) -> str:
    return _remove_image_suffix(_sanitize_upload_name(name))
