"""Child processes that keep their weights loaded, so that the server itself never imports torch."""

import multiprocessing
import os
import signal
import threading
from collections.abc import Callable
from concurrent.futures import Future, ProcessPoolExecutor
from concurrent.futures.process import BrokenProcessPool
from functools import partial
from typing import Any

from threadpoolctl import threadpool_limits

from boxloop.logs import configure_logging
from boxloop.services.container import Services
from boxloop.settings import Settings

BACKGROUND_NICENESS = 19
MAX_THREADS = 8
OPENMP_SPIN_COUNT = 3000  # by default, a thread spins for milliseconds while another one waits for a core
SPAWN = multiprocessing.get_context("spawn")  # a fork would break an initialized CUDA context
_services: Services | None = None


def initialize_process(settings: Settings, is_background: bool, worker_index: int = 0) -> None:
    """Create the services that this process's jobs share. Call it once, before torch is imported."""
    global _services
    limit_threads()
    if is_background and hasattr(os, "nice"):
        os.nice(BACKGROUND_NICENESS)
    _services = Services(settings, worker_index)


def get_process_services() -> Services:
    assert _services is not None, "initialize_process has not been called"
    return _services


def call_with_services[Value](job: Callable[..., Value], *arguments: Any) -> Value:
    return job(get_process_services(), *arguments)


def limit_threads() -> None:
    """Give this process and its children half of the cores each, unless OMP_NUM_THREADS is set.

    Several processes compute side by side, and threads that compete for a core are far slower than fewer threads.
    """
    os.environ.setdefault("GOMP_SPINCOUNT", str(OPENMP_SPIN_COUNT))
    if not os.environ.get("OMP_NUM_THREADS"):
        thread_count = min(max(1, (os.process_cpu_count() or 1) // 2), MAX_THREADS)
        os.environ["OMP_NUM_THREADS"] = str(thread_count)
        threadpool_limits(thread_count)  # NumPy's BLAS is already loaded, and has read the environment


class WorkerProcess:
    """A child process that runs one job at a time, in order. It is replaced if it dies."""

    def __init__(self, settings: Settings, runs_cycles: bool) -> None:
        self._initializer = (
            _initialize_cycle_process if runs_cycles else partial(_initialize_child, is_background=False)
        )
        self._settings = settings
        self._lock = threading.Lock()
        self._executor = self._create_executor()

    def submit[Value](self, job: Callable[..., Value], *arguments: Any) -> Future[Value]:
        with self._lock:
            try:
                return self._executor.submit(job, *arguments)
            except BrokenProcessPool:
                self._executor = self._create_executor()
                return self._executor.submit(job, *arguments)

    def _create_executor(self) -> ProcessPoolExecutor:
        return ProcessPoolExecutor(1, SPAWN, self._initializer, (self._settings,))


def start_background_process(services: Services, job: Callable[..., None], *arguments: Any) -> None:
    """Run `job(services, *arguments)` in a process that ends with it, and so frees its memory.

    Nothing is started while an earlier one is running.
    """
    if not multiprocessing.active_children():
        settings = services.settings.model_copy(update={"device": services.models.device})
        SPAWN.Process(target=_run_background_process, args=(settings, job, arguments), daemon=True).start()


def stop_children() -> None:
    """Terminate all child processes. That is safe at any moment, because results are written atomically."""
    for child in multiprocessing.active_children():
        child.terminate()


def _run_background_process(settings: Settings, job: Callable[..., None], arguments: tuple[Any, ...]) -> None:
    _initialize_child(settings, is_background=True)
    call_with_services(job, *arguments)


def _initialize_cycle_process(settings: Settings) -> None:
    """Let PyTorch use every core unless OMP_NUM_THREADS is set: this process's niceness lets serving go first."""
    has_thread_setting = bool(os.environ.get("OMP_NUM_THREADS"))
    _initialize_child(settings, is_background=True)
    import torch

    if not has_thread_setting:
        torch.set_num_threads(min(os.process_cpu_count() or 1, MAX_THREADS))


def _initialize_child(settings: Settings, is_background: bool) -> None:
    signal.signal(signal.SIGINT, signal.SIG_IGN)  # the parent handles Ctrl-C
    threading.Thread(target=_exit_with_parent, daemon=True).start()
    configure_logging(settings.log_level)
    initialize_process(settings, is_background)


def _exit_with_parent() -> None:
    if parent := multiprocessing.parent_process():
        parent.join()
        os._exit(1)
