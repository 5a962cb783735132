"""The pytest plugin of sanitize.sh. It loads the instrumented modules ahead of the installed ones."""

import importlib.util
import inspect
import sys
from pathlib import Path

import pytest

for name in ("_native", "_choose"):
    (path,) = Path("build/sanitize").glob(f"{name}.*.so")
    spec = importlib.util.spec_from_file_location(f"unspool.{name}", path)
    sys.modules[spec.name] = module = importlib.util.module_from_spec(spec)
    spec.loader.exec_module(module)


@pytest.hookimpl(wrapper=True)
def pytest_runtest_call(item):
    """Packing is most of a tiny model's cost, so each worker packs the same weights only once.

    A test keeps its own empty cache if it looks into that, or may change how weights are packed.
    """
    with pytest.MonkeyPatch.context() as patch:
        arguments = inspect.signature(item.function).parameters
        if "tmp_path" in item.funcargs and not arguments.keys() & {"cache", "monkeypatch"}:
            patch.setenv("UNSPOOL_CACHE", str(item.funcargs["tmp_path"].parent / "shared-cache"))
        return (yield)
