#!/usr/bin/env bash
# Cross-compiles the kernels for 64-bit Arm and checks under emulation that they give this machine's bits.
# Needs the development environment's python and cmake, and Debian's g++-aarch64-linux-gnu and qemu-user.
set -euo pipefail
cd "$(dirname "$0")/../../.."

for tool in cmake aarch64-linux-gnu-g++ qemu-aarch64; do
  command -v "$tool" >/dev/null || { echo "$tool is missing: apt-get install g++-aarch64-linux-gnu qemu-user cmake" >&2; exit 1; }
done
cmake -S . -B build/arm -DUNSPOOL_SELF_TEST=ON -DCMAKE_SYSTEM_NAME=Linux -DCMAKE_SYSTEM_PROCESSOR=aarch64 \
  -DCMAKE_CXX_COMPILER=aarch64-linux-gnu-g++ >/dev/null
cmake --build build/arm --parallel 2 >/dev/null
cases=$(python -m tests.backends.native.export_cases build/arm/cases)

qemu-aarch64 -L /usr/aarch64-linux-gnu -cpu neoverse-n1 build/arm/self_test neon_dot $cases
# This CPU has no dot product, so any such instruction outside the tuned kernels would stop it.
qemu-aarch64 -L /usr/aarch64-linux-gnu -cpu cortex-a53 build/arm/self_test portable $cases
echo "The Arm kernels pass."
