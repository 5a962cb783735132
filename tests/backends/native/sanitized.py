"""The pytest plugin of sanitize.sh. It loads the instrumented modules ahead of the installed ones."""

import importlib.util
import sys
from pathlib import Path

for name in ("_native", "_choose"):
    (path,) = Path("build/sanitize").rglob(f"{name}.*.so")
    spec = importlib.util.spec_from_file_location(f"unspool.{name}", path)
    sys.modules[spec.name] = module = importlib.util.module_from_spec(spec)
    spec.loader.exec_module(module)
