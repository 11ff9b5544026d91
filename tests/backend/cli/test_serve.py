"""The `serve`, `worker` and `dashboard` commands."""

import json
from pathlib import Path

import httpx
from filelock import FileLock

from boxloop.settings import read_settings
from boxloop.storage.data_directory import DataDirectory, ServerRecord
from support.processes import run_boxloop, run_server


def test_serve_requires_a_token_and_an_exclusive_data_directory(monkeypatch):
    assert "LABEL_STUDIO_API_KEY is not set" in run_boxloop("serve", expected_exit_code=1)
    monkeypatch.setenv("LABEL_STUDIO_API_KEY", "token")
    assert "needs Redis" in run_boxloop("worker", expected_exit_code=1)
    with run_server() as (url, process):
        assert url in run_boxloop("status")
        assert "Another server" in run_boxloop("serve", expected_exit_code=1)
        assert httpx.get(f"{url}/versions").status_code == 401
        login = ("boxloop", DataDirectory(read_settings()).password)
        assert httpx.get(f"{url}/versions", auth=login).json() == {"versions": []}
        process.terminate()
        assert process.wait(30) == 0


def test_beyond_loopback_a_password_is_generated(monkeypatch):
    monkeypatch.setenv("LABEL_STUDIO_API_KEY", "token")
    with run_server("--host", "0.0.0.0") as (url, _):
        installation_file = read_settings().model_dir / "installation.json"
        password = json.loads(installation_file.read_text())["password"]
        assert httpx.post(f"{url}/setup", json={}).status_code == 401
        assert httpx.get(f"{url}/versions", auth=("boxloop", password)).status_code == 200
    assert installation_file.stat().st_mode & 0o077 == 0
    assert password not in Path("serve.log").read_text()


def test_dashboard_prints_the_link_of_a_running_demo():
    demo_data = DataDirectory(read_settings(MODEL_DIR=read_settings().model_dir / "demo" / "boxloop"))
    expected_link = f"http://127.0.0.1:9091/#user=boxloop&password={demo_data.password}"
    ServerRecord(url="http://127.0.0.1:9091").write(demo_data.server_record_path)
    assert "not running" in run_boxloop("dashboard", expected_exit_code=1)
    with FileLock(demo_data.server_lock_path):
        assert run_boxloop("dashboard").strip() == expected_link
