"""The root of the data directory, and the files that belong to the whole installation."""

import secrets
import shutil
from contextlib import suppress
from functools import cached_property
from itertools import count
from typing import NamedTuple

from filelock import FileLock, Timeout

from boxloop.label_studio.label_config import parse_config
from boxloop.settings import Settings
from boxloop.storage.input_hashes import compute_display_hash
from boxloop.storage.json_record import JsonRecord
from boxloop.storage.locks import is_locked
from boxloop.storage.project_directory import ProjectDirectory, ProjectRecord
from boxloop_model.errors import BoxloopError
from boxloop_model.utils.cache import Cache
from boxloop_model.utils.stored_keys import store_as

CACHE_FRACTIONS = {"features": 0.75, "images": 0.25}
LOW_DISK_BYTES = 20 * 10**6


class Installation(JsonRecord):
    id: str
    """Ends every version's name, so that boxloop recognizes its own backend under any title and address."""
    password: str
    """Used when BASIC_AUTH_PASS is not set."""


class ServerRecord(JsonRecord):
    url: str
    error: str | None = store_as("problem", default=None)
    """What keeps cycles from running."""


class WorkerSlot(NamedTuple):
    worker_index: int
    lock: FileLock
    """Reserves the index while it is held."""


class DataDirectory:
    def __init__(self, settings: Settings) -> None:
        self.root = settings.model_dir
        self.settings = settings
        self.server_lock_path = self.root / "run" / "server.lock"
        self.server_record_path = self.root / "run" / "server.json"
        self._worker_locks_directory = self.root / "run" / "seats"

    @cached_property
    def installation(self) -> Installation:
        path = self.root / "installation.json"
        if installation := Installation.read(path):  # without the lock, which a read-only directory refuses
            return installation
        self._create_root()
        with FileLock(self.root / "run" / "installation.lock"):
            if (installation := Installation.read(path)) is None:
                installation = Installation(id=secrets.token_hex(3), password=secrets.token_urlsafe(18))
                installation.write(path, 0o600)
        return installation

    @property
    def password(self) -> str:
        configured = self.settings.basic_auth_pass
        return configured.get_secret_value() if configured else self.installation.password

    def list_project_ids(self) -> list[int]:
        """Return the projects with stored data, and those that Label Studio has only just announced."""
        paths = [*self.root.glob("projects/*"), *self.root.glob("run/*")]
        return sorted({int(path.name) for path in paths if path.name.isdecimal()})

    def get_project(self, project_id: int) -> ProjectDirectory:
        return ProjectDirectory(self.root, project_id, self.installation.id)

    def get_known_project(self, project_id: int) -> ProjectDirectory:
        self.read_known_record(project_id)
        return self.get_project(project_id)

    def read_known_record(self, project_id: int) -> ProjectRecord:
        """Raise BoxloopError if the project has never been connected."""
        record = self.get_project(project_id).read_record()
        if record is None:
            raise self.create_unknown_project_error(project_id)
        return record

    def create_unknown_project_error(self, project_id: int) -> BoxloopError:
        return BoxloopError(f"{self.root} holds no project {project_id}. Connect it, or set the server's MODEL_DIR.")

    def get_prediction_version(self, project_directory: ProjectDirectory, number: int, label_config: str) -> str:
        """Return the `model_version` under which Label Studio stores the pre-annotations of version `number`.

        Label Studio never asks again for a task that has a prediction of this name. So the name gets a variant when
        the threshold or the label config has changed since the version was trained.
        """
        versions = project_directory.versions
        if (version := versions.get(number)) is None:
            return versions.format_name(number)
        config = parse_config(label_config)
        threshold = project_directory.read_settings().apply_to(self.settings).threshold
        display_hash = compute_display_hash(config, threshold)
        initial_hash = version.display_hash or compute_display_hash(config, self.settings.threshold)
        return versions.format_name(number, "" if display_hash == initial_hash else display_hash)

    def claim_worker_slot(self) -> WorkerSlot:
        """Reserve the lowest free worker index."""
        for worker_index in count():
            lock = FileLock(self._worker_locks_directory / f"worker.{worker_index}.lock", timeout=0.2)
            with suppress(Timeout):
                lock.acquire()
                break
        return WorkerSlot(worker_index, lock)

    def count_workers(self) -> int:
        return sum(map(is_locked, self._worker_locks_directory.glob("worker*.lock")))

    def get_running_server(self) -> ServerRecord | None:
        return ServerRecord.read(self.server_record_path) if is_locked(self.server_lock_path) else None

    def get_disk_error(self) -> str | None:
        """Return a message if the disk is full. It asks the disk, because no process can record that on a full one."""
        if self.root.exists() and (free_bytes := shutil.disk_usage(self.root).free) < LOW_DISK_BYTES:
            free_megabytes = free_bytes // 10**6
            return f"The disk of {self.root} is full ({free_megabytes} MB free). Free space, or lower BOXLOOP_CACHE_GB."
        return None

    def open_cache(self, name: str) -> Cache:
        self._create_root()
        limit_bytes = round(self.settings.cache_gb * CACHE_FRACTIONS[name] * 10**9)
        return Cache(self.root / "cache" / name, limit_bytes)

    def _create_root(self) -> None:
        self.root.mkdir(mode=0o700, parents=True, exist_ok=True)  # private: it holds copies of the team's images
