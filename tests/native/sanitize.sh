#!/usr/bin/env bash
# Builds both compiled modules with ASan and UBSan, and runs the tests that exercise them. Needs GCC on Linux, and the
# development environment's python and cmake on the PATH. Arguments replace the list of tests.
set -euo pipefail
cd "$(dirname "$0")/../.."

# AVX-VNNI is left out to save time: it touches memory exactly as AVX2 does.
cmake -S . -B build/sanitize -DHAS_AVX_VNNI=OFF -DUNSPOOL_SANITIZE=ON -DCMAKE_BUILD_TYPE=Sanitize -DCMAKE_CXX_FLAGS_SANITIZE=-O1 \
  -DPython_EXECUTABLE="$(command -v python)" >/dev/null
cmake --build build/sanitize --parallel 2 >/dev/null

if [ $# = 0 ]; then
  set -- tests/native tests/strategies/test_choosing.py --ignore tests/native/test_against_transformers.py \
    --ignore tests/native/test_multimodal.py \
    -k "not real and not any_key and not (any_batch and (int4 or portable) and not qwen3_5_moe) and not (not_finite and inf)"
fi
# Python itself is not instrumented, so the runtime is preloaded; it never frees everything, so leaks are not counted.
LD_PRELOAD="$(c++ -print-file-name=libasan.so) $(c++ -print-file-name=libstdc++.so)" \
  ASAN_OPTIONS=detect_leaks=0:allocator_may_return_null=1 UBSAN_OPTIONS=print_stacktrace=1 \
  python -c '
import importlib.util, pathlib, sys

# Loaded by path, ahead of the installed builds.
for name in ("_native", "_choose"):
    (path,) = pathlib.Path("build/sanitize").rglob(f"{name}.*.so")
    spec = importlib.util.spec_from_file_location(f"unspool.{name}", path)
    sys.modules[spec.name] = module = importlib.util.module_from_spec(spec)
    spec.loader.exec_module(module)

import pytest

sys.exit(pytest.main(["--quiet", "--capture=sys", "-p", "no:cacheprovider", *sys.argv[1:]]))
' "$@"
