#!/usr/bin/env bash
# Builds both compiled modules with ASan and UBSan, and runs the tests that exercise them. Needs GCC on Linux, and the
# development environment's python and cmake on the PATH. Arguments replace the list of tests.
set -euo pipefail
cd "$(dirname "$0")/../../.."

# Only the kernels that this machine can run are built. The fastest come first.
families=$(python -c 'from unspool import _native; print(*_native.instruction_sets(), sep=";")')
cmake -S . -B build/sanitize -DUNSPOOL_FAMILIES="$families" -DUNSPOOL_SANITIZE=ON \
  -DCMAKE_BUILD_TYPE=Sanitize -DCMAKE_CXX_FLAGS_SANITIZE=-O1 -DPython_EXECUTABLE="$(command -v python)" >/dev/null
cmake --build build/sanitize --parallel 2 >/dev/null

if [ $# = 0 ]; then
  # The long sweeps keep every family at int8 on the fastest set, and a hybrid with experts everywhere.
  sweeps="(any_batch or sets_agree) and not (int8-${families%%;*} or qwen3_5_moe)"
  # One family takes every format through every tile. Biases and experts are added in the same way for all formats.
  tiles="wide_matrices and not (llama or int8)"
  # The slow tests of the disk cache copy pages as the quick ones do, or start processes, which run the ordinary build.
  disk="test_cache_dir and slow"
  # The store is Python, which packs one model again and again. Only damaged files give the C++ anything new.
  store="test_store and not damaged"
  # These start processes too, and then fork, which can leave the preloaded allocator locked for ever.
  forks=a_process_exits_cleanly
  set -- tests/backends/native tests/strategies/test_choosing.py \
    tests/checkpoint/test_gguf_exporters.py::test_each_part_of_a_joined_matrix_keeps_its_own_type \
    --ignore tests/backends/native/test_against_transformers.py \
    --ignore tests/backends/native/test_heads_against_transformers.py \
    --ignore tests/backends/native/test_multimodal.py \
    -k "not ($sweeps) and not ($tiles) and not ($disk) and not ($store) \
      and not $forks and not any_key and not (not_finite and inf)"
fi
# Python itself is not instrumented, so the runtime is preloaded; it never frees everything, so leaks are not counted.
LD_PRELOAD="$(c++ -print-file-name=libasan.so) $(c++ -print-file-name=libstdc++.so)" \
  ASAN_OPTIONS=detect_leaks=0:allocator_may_return_null=1 UBSAN_OPTIONS=print_stacktrace=1 \
  python -m pytest -p tests.backends.native.sanitized --offline --numprocesses auto --dist worksteal --quiet --capture=sys "$@"
