"""A real S3-compatible server on loopback: SeaweedFS, which `.ci/run` installs."""

import os
import shutil
from contextlib import contextmanager

import httpx
import platformdirs

from boxloop.cli.demo.servers import find_free_port, run_process

WEED = shutil.which("weed") or shutil.which("weed", path=platformdirs.user_cache_path("boxloop") / "seaweedfs" / "bin")
BUCKET = "uploads"
ACCESS_KEY = "test-access-key"
SECRET_KEY = "test-secret-key"
SERVICES = ("master", "volume", "filer", "s3")


@contextmanager
def run_object_storage(directory):
    """Yield the settings with which Label Studio keeps its uploads in a private bucket of a new server."""
    directory.mkdir()
    unique_ports = set()
    while len(unique_ports) < 2 * len(SERVICES):
        unique_ports.add(find_free_port())
    ports = {f"{service}.{kind}": unique_ports.pop() for service in SERVICES for kind in ("port", "port.grpc")}
    command = [
        WEED,
        "server",
        f"-dir={directory}",
        "-ip=127.0.0.1",
        "-ip.bind=127.0.0.1",
        "-master.telemetry=false",
        "-master.peers=none",
        "-master.volumeSizeLimitMB=16",
        "-volume.max=30",
        "-volume.minFreeSpace=50MiB",
        "-s3",
        "-s3.port.iceberg=0",
        *(f"-{name}={port}" for name, port in ports.items()),
    ]
    environment = {"AWS_ACCESS_KEY_ID": ACCESS_KEY, "AWS_SECRET_ACCESS_KEY": SECRET_KEY, "PATH": os.defpath}
    endpoint = f"http://127.0.0.1:{ports['s3.port']}"
    with run_process("SeaweedFS", command, environment, directory / "server.log", f"{endpoint}/healthz") as process:
        httpx.post(f"http://127.0.0.1:{ports['filer.port']}/buckets/{BUCKET}/", trust_env=False).raise_for_status()
        try:
            yield {
                "STORAGE_TYPE": "s3",
                "STORAGE_AWS_ENDPOINT_URL": endpoint,
                "STORAGE_AWS_BUCKET_NAME": BUCKET,
                "STORAGE_AWS_ACCESS_KEY_ID": ACCESS_KEY,
                "STORAGE_AWS_SECRET_ACCESS_KEY": SECRET_KEY,
                "STORAGE_AWS_REGION_NAME": "us-east-1",
                "STORAGE_AWS_S3_USE_SSL": "false",
            }
        finally:
            process.kill()  # a graceful shutdown waits for 10 s
