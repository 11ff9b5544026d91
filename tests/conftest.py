"""Fixtures for all tests: an isolated environment, the shared feature cache and trainers."""

import functools
import os
from pathlib import Path

import pytest

# This must precede the import of torch. Servers run beside the tests, and threads that compete for a core are slow.
os.environ.setdefault("OMP_NUM_THREADS", str(max(1, (os.cpu_count() or 1) // 4)))
SHARED_DATA_DIRECTORY = Path(os.environ.get("BOXLOOP_TEST_DATA", Path(__file__).parents[2] / "shared" / "data"))


@pytest.hookimpl(wrapper=True)
def pytest_runtest_makereport(item):
    report = yield
    if report.skipped and os.environ.get("CI") and not item.get_closest_marker("gpu"):
        report.outcome = "failed"
        report.longrepr = f"CI allows no skip: {report.longrepr[2]}"
    return report


@pytest.fixture(autouse=True)
def isolate_environment(monkeypatch, tmp_path):
    for name in list(os.environ):
        if name.startswith(("BOXLOOP_", "LABEL_STUDIO_", "BASIC_AUTH_", "LOG_LEVEL")):
            monkeypatch.delenv(name)
    monkeypatch.setenv("MODEL_DIR", str(tmp_path / "data"))
    # It doubles the time for each new image. Its own tests turn it on again, here or in `get_cached_trainer`.
    monkeypatch.setenv("BOXLOOP_OPEN_VOCABULARY", "false")
    monkeypatch.chdir(tmp_path)


@pytest.fixture(scope="session")
def shared_data():
    if not SHARED_DATA_DIRECTORY.is_dir():
        pytest.skip(f"the data sets are not in {SHARED_DATA_DIRECTORY}; set BOXLOOP_TEST_DATA")
    return SHARED_DATA_DIRECTORY


@pytest.fixture(scope="session")
def feature_directory(tmp_path_factory):
    """One cache for the whole run, since encoding is most of the cost. TEST_FEATURE_CACHE keeps it between runs."""
    if os.environ.get("TEST_FEATURE_CACHE"):
        directory = Path(os.environ["TEST_FEATURE_CACHE"])
    elif "PYTEST_XDIST_WORKER" in os.environ:
        directory = tmp_path_factory.getbasetemp().parent / "features"
    else:
        directory = tmp_path_factory.getbasetemp() / "features"
    directory.mkdir(parents=True, exist_ok=True)
    return directory


@pytest.fixture
def model_dir(tmp_path, feature_directory):
    """The test's MODEL_DIR, with the shared feature cache in it."""
    (tmp_path / "data" / "cache").mkdir(parents=True)
    (tmp_path / "data" / "cache" / "features").symlink_to(feature_directory)
    return tmp_path / "data"


@pytest.fixture(scope="session")
def get_cached_trainer(feature_directory):
    """A function from DetectorSettings fields to a trainer, which loads its weights once per process."""
    from boxloop_model.detectors import create_trainer
    from boxloop_model.detectors.settings import DetectorSettings
    from boxloop_model.utils.cache import Cache

    @functools.cache
    def get_trainer(open_vocabulary=False, **settings):
        return create_trainer(DetectorSettings(open_vocabulary=open_vocabulary, **settings), Cache(feature_directory))

    return get_trainer


@pytest.fixture(scope="session")
def low_step_trainer(get_cached_trainer):
    """A trainer with the real pretrained weights, but too few steps for an accurate model."""
    return get_cached_trainer(effort=0.05)


@pytest.fixture(scope="session")
def portrait_path():
    """A public-domain portrait of Grace Hopper, with a tie, which matplotlib ships."""
    import matplotlib

    return Path(matplotlib.get_data_path()) / "sample_data" / "grace_hopper.jpg"
