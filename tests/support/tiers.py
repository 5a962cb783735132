"""The pytest plugin that sorts the tests into quick, slow and downloading ones, and shares the cores among workers."""

import gc
import os
import tempfile

import pytest

from tests.support.models import HUB_MODELS
from unspool.machine import usable_cores

MOST_WORKERS = 8
"""Each worker imports torch and loads its own models, so more would cost gigabytes and save seconds."""

THREAD_VARIABLES = (
    "UNSPOOL_THREADS",
    "OMP_NUM_THREADS",
    "MKL_NUM_THREADS",
    "OPENBLAS_NUM_THREADS",
    "RAYON_NUM_THREADS",
)
HUB_CACHE_VARIABLES = ("HF_HOME", "HF_HUB_CACHE", "HUGGINGFACE_HUB_CACHE")


def pytest_addoption(parser):
    parser.addoption("--offline", action="store_true", help="leave out the tests marked `download`, and hide the Hub")


@pytest.hookimpl(optionalhook=True)
def pytest_xdist_auto_num_workers():
    return min(usable_cores(), MOST_WORKERS)


def pytest_configure(config):
    """Set the environment before any test is imported. Workers, and the processes that tests start, inherit it."""
    if hasattr(config, "workerinput"):
        return
    environment = pytest.MonkeyPatch()
    config.add_cleanup(environment.undo)

    if workers := config.getoption("numprocesses", None):
        threads = max(1, usable_cores() // workers)
        for name in THREAD_VARIABLES:
            environment.setenv(name, str(threads))

    if config.getoption("offline"):
        empty = tempfile.TemporaryDirectory(prefix="unspool-offline-")
        config.add_cleanup(empty.cleanup)
        environment.setenv("HF_HUB_OFFLINE", "1")
        for name in HUB_CACHE_VARIABLES:
            environment.setenv(name, os.path.join(empty.name, "hub"))
        # unspool's own cache remembers where earlier downloads are.
        environment.setenv("UNSPOOL_CACHE", os.path.join(empty.name, "unspool"))


@pytest.fixture(scope="session")
def hub():
    """A fixture that loads from the Hub asks for this one, which marks all of its tests `download`."""


def needs_download(item):
    parameters = item.callspec.params.values() if hasattr(item, "callspec") else ()
    names_a_model = any(isinstance(value, str) and value in HUB_MODELS for value in parameters)
    return names_a_model or "hub" in item.fixturenames


@pytest.hookimpl(tryfirst=True)  # Before `-m` reads the markers.
def pytest_collection_modifyitems(config, items):
    sweeps = set()
    for item in items:
        if needs_download(item):
            item.add_marker(pytest.mark.download)
        elif item.get_closest_marker("sweep"):
            if item.function in sweeps:
                item.add_marker(pytest.mark.slow)
            sweeps.add(item.function)

    if config.getoption("offline"):
        config.hook.pytest_deselected(items=[item for item in items if item.get_closest_marker("download")])
        items[:] = [item for item in items if not item.get_closest_marker("download")]


@pytest.hookimpl(wrapper=True)
def pytest_collection():
    """Importing torch and transformers makes many objects that live to the end. Keep the garbage collector off them."""
    gc.disable()
    try:
        return (yield)
    finally:
        gc.freeze()
        gc.enable()


@pytest.fixture(scope="session", autouse=True)
def _refuse_downloads(pytestconfig):
    """Offline, a missing model raises `InputError`, which a test of some other refusal could take for its own."""

    def refuse(name, **_):
        pytest.fail(f"this test loads {name} from the Hub, so it needs @pytest.mark.download")

    with pytest.MonkeyPatch.context() as patch:
        if pytestconfig.getoption("offline"):
            patch.setattr("huggingface_hub.snapshot_download", refuse)
            patch.setattr("huggingface_hub.list_repo_files", refuse)
        yield
