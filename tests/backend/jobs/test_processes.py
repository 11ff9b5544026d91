import os
import subprocess
import sys


def test_numpy_keeps_to_the_documented_thread_limit(monkeypatch):
    monkeypatch.delenv("OMP_NUM_THREADS")
    monkeypatch.setenv("LABEL_STUDIO_API_KEY", "unused")
    program = """
import threadpoolctl
from boxloop.jobs.processes import initialize_process
from boxloop.settings import read_settings
initialize_process(read_settings(), is_background=False)
print(max(pool["num_threads"] for pool in threadpoolctl.threadpool_info()))
"""
    output = subprocess.run([sys.executable, "-c", program], capture_output=True, check=True).stdout
    assert int(output) == min(max(1, os.process_cpu_count() // 2), 8)
