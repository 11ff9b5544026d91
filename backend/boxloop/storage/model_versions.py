"""A project's models: immutable directories, and an atomic pointer to the current one."""

import shutil
from collections.abc import Sequence
from pathlib import Path
from typing import NamedTuple

from filelock import FileLock

from boxloop.storage.json_record import JsonRecord
from boxloop.storage.version_records import History, HistoryEntry, Version
from boxloop_model.data.dataset import Label
from boxloop_model.errors import BoxloopError
from boxloop_model.interfaces import DetectionModel
from boxloop_model.utils.files import write_atomically

NAME_PREFIX = "boxloop-"
NO_MODEL = 0
"""The version number of a project that has no model."""
MAX_HISTORY_LENGTH = 200
RECENT_HISTORY_LENGTH = 50  # the newest entries are never dropped


class RollbackState(NamedTuple):
    """Changes with each rollback and each release."""

    pinned_number: int
    newest_number_at_release: int


class _ModelLabels(JsonRecord):
    labels: list[Label]


class VersionStore:
    def __init__(self, project_path: Path, installation_id: str) -> None:
        self._directory = project_path / "versions"
        self._partial_directory = self._directory / "partial"
        self._current_path = project_path / "current"
        self._pinned_path = project_path / "held"
        self._released_path = project_path / "released"
        self._history_path = project_path / "history.json"
        self._lock_path = project_path / "versions.lock"
        self._installation_id = installation_id

    def format_name(self, number: int, variant: str = "") -> str:
        parts = [str(number), variant, self._installation_id]
        return NAME_PREFIX + "-".join(filter(None, parts))

    def is_own_name(self, name: str | None) -> bool:
        return bool(name and name.startswith(NAME_PREFIX) and name.endswith(f"-{self._installation_id}"))

    def get_directory(self, number: int) -> Path:
        return self._directory / str(number)

    def get(self, number: int) -> Version | None:
        """Return a version's record, or None if it does not exist or is damaged."""
        return Version.read_if_valid(self.get_directory(number) / "version.json")

    def get_current(self) -> Version | None:
        return self.get(self.get_current_number())

    def get_current_number(self) -> int:
        """A damaged pointer stands for the newest version that was promoted, not for NO_MODEL."""
        if pinned_number := self.get_pinned_number():
            return pinned_number
        try:
            return int(self._current_path.read_text())
        except FileNotFoundError:
            return NO_MODEL
        except ValueError:
            return next((each.number for each in self.list_newest_first() if not each.rejection_reason), NO_MODEL)

    def get_pinned_number(self) -> int:
        """Return the version that a rollback has pinned, or NO_MODEL."""
        return _read_number(self._pinned_path)

    def get_rollback_state(self) -> RollbackState:
        return RollbackState(self.get_pinned_number(), _read_number(self._released_path))

    def get_next_number(self) -> int:
        return max([self.get_current_number(), *self.list_numbers()]) + 1

    def list_numbers(self) -> list[int]:
        return sorted(int(path.name) for path in self._directory.glob("*") if path.name.isdecimal())

    def list_damaged_numbers(self) -> list[int]:
        return [n for n in self.list_numbers() if self.get(n) is None and self.get_directory(n).exists()]

    def list_newest_first(self) -> list[Version]:
        return list(filter(None, map(self.get, reversed(self.list_numbers()))))

    def find_best(self, labels: Sequence[Label]) -> Version | None:
        """Return the promoted version with these labels and the highest validation AP.

        Only versions since the last rollback count, because a version that the user chose sets a new baseline.
        """
        first_number = _read_number(self._released_path) + 1
        versions_by_ap = {}
        for version in self.list_newest_first():
            is_validated = version.score and version.score.basis != "recent" and not version.rejection_reason
            if version.score and is_validated and version.number >= first_number and self._has_labels(version, labels):
                versions_by_ap[version.score.ap] = version
        return versions_by_ap[max(versions_by_ap)] if versions_by_ap else None

    def read_history(self) -> list[HistoryEntry]:
        if history := History.read_if_valid(self._history_path):
            return history.entries
        return [version.to_history_entry() for version in reversed(self.list_newest_first())]

    def add(self, version: Version, model: DetectionModel, keep_count: int) -> None:
        """Store a version, and make it current unless it was rejected. A crash leaves the previous one intact."""
        entries = [*self.read_history(), version.to_history_entry()]
        shutil.rmtree(self._partial_directory, ignore_errors=True)
        model.save(self._partial_directory)
        version.write(self._partial_directory / "version.json")
        with FileLock(self._lock_path):
            self._partial_directory.rename(self.get_directory(version.number))
            if not version.rejection_reason:
                self.set_current(version.number)
            History(entries=_limit_history(entries)).write(self._history_path)
            self._prune(version, self.find_best(model.labels), keep_count)

    def set_current(self, number: int) -> None:
        write_atomically(self._current_path, str(number).encode())

    def pin(self, number: int | None) -> None:
        """Pin a version or, with None, the one that `_find_previous` returns."""
        with FileLock(self._lock_path):
            versions = self.list_newest_first()
            version = self._find_previous() if number is None else self.get(number)
            if version is None:
                description = f"version {number}" if number else "earlier version"
                kept_numbers = ", ".join(str(each.number) for each in versions) or "none"
                raise BoxloopError(f"There is no {description}. Kept: {kept_numbers}.")
            write_atomically(self._pinned_path, str(version.number).encode())

    def unpin(self) -> None:
        """The pinned version stays current until a newer one is promoted."""
        if pinned_number := self.get_pinned_number():
            write_atomically(self._released_path, str(max(self.list_numbers(), default=NO_MODEL)).encode())
            self.set_current(pinned_number)
            self._pinned_path.unlink()

    def _find_previous(self) -> Version | None:
        """Return the last version that was promoted before the current one and its preliminary model."""
        current_number = self.get_current_number()
        current = self.get(current_number)
        for version in self.list_newest_first():
            has_same_inputs = version.is_preliminary and current and current.input_hash == version.input_hash
            if version.number < current_number and not (version.rejection_reason or has_same_inputs):
                return version
        return None

    def _has_labels(self, version: Version, labels: Sequence[Label]) -> bool:
        metadata = _ModelLabels.read_if_valid(self.get_directory(version.number) / "model.json")
        return metadata is not None and metadata.labels == list(labels)

    def _prune(self, newest: Version, best: Version | None, keep_count: int) -> None:
        promoted_first = sorted(self.list_newest_first(), key=lambda version: bool(version.rejection_reason))
        warm_start = next((version for version in promoted_first if not version.is_preliminary), None)
        numbers_by_priority = [
            self.get_current_number(),
            newest.number,
            best.number if best else NO_MODEL,
            warm_start.number if warm_start else NO_MODEL,
            *(version.number for version in promoted_first),
            *reversed(self.list_numbers()),  # those with a damaged record
        ]
        kept_numbers = list(dict.fromkeys(filter(None, numbers_by_priority)))[:keep_count]
        for number in set(self.list_numbers()).difference(kept_numbers):
            # Renamed first, so that a half-deleted directory is never taken for a version.
            shutil.rmtree(self.get_directory(number).rename(self._partial_directory))


def _read_number(path: Path) -> int:
    try:
        return int(path.read_text())
    except FileNotFoundError, ValueError:
        return NO_MODEL


def _limit_history(entries: list[HistoryEntry]) -> list[HistoryEntry]:
    """Drop the old entry whose neighbors are nearest in labeled tasks, so that the curve keeps its whole span."""
    if len(entries) <= MAX_HISTORY_LENGTH:
        return entries

    def compute_neighbor_ratio(index: int) -> float:
        return (entries[index + 1].labeled_task_count + 1) / (entries[index - 1].labeled_task_count + 1)

    dropped_index = min(range(1, len(entries) - RECENT_HISTORY_LENGTH), key=compute_neighbor_ratio)
    return entries[:dropped_index] + entries[dropped_index + 1 :]
