"""A real Label Studio, Redis and server for the benchmarks that need them. Run those with PYTHONPATH=tests."""

import os
import tempfile
from contextlib import contextmanager
from pathlib import Path

from boxloop.cli.demo.servers import install_label_studio
from support.deployment import Deployment
from support.label_studio import copy_migrated_database


@contextmanager
def run_label_studio_deployment(image_count=0):
    """Yield a Deployment with an empty data directory, in which only Label Studio is running."""
    program = install_label_studio(print)
    with tempfile.TemporaryDirectory() as directory, Deployment(program, Path(directory), image_count) as deployment:
        os.environ.update(deployment.environment, MODEL_DIR=f"{directory}/data")
        copy_migrated_database(program, deployment.label_studio_directory)
        deployment.start("label-studio")
        yield deployment


@contextmanager
def run_installation(image_count=8, **settings):
    """Yield a Deployment that lacks only workers. Each keyword `name` sets the variable BOXLOOP_NAME."""
    with run_label_studio_deployment(image_count) as deployment:
        os.environ.update({f"BOXLOOP_{name.upper()}": str(value) for name, value in settings.items()})
        os.environ.update(OMP_NUM_THREADS="1", BOXLOOP_OPEN_VOCABULARY="false")  # they measure the loop
        deployment.start("redis", "server")
        yield deployment


def read_resident_mb(process):
    page_count = int(Path(f"/proc/{process.pid}/statm").read_text().split()[1])
    return page_count * os.sysconf("SC_PAGESIZE") / 1e6


def compute_directory_mb(directory):
    return sum(path.stat().st_size for path in directory.rglob("*") if path.is_file()) / 1e6
