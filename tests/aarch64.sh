#!/usr/bin/env bash
# Cross-compiles for aarch64 on x86-64, and runs the unit tests and some end-to-end tests under QEMU. It needs Linux 6.7,
# where a user namespace can have binary formats of its own, so that this machine's stay as they are.
# Usage: tests/aarch64.sh [PYTEST_ARGUMENT...]
# NDTRACE_BUILD (default: build-aarch64) is the build. It is optimised, or the tests would take hours under QEMU.
set -euo pipefail
cd "$(dirname "$0")/.."
export NDTRACE_BUILD=${NDTRACE_BUILD:-$PWD/build-aarch64}
(($#)) || set -- tests/e2e/install/test_binaries.py tests/e2e/test_{operations,stored_captures}.py

deploy/install-deps.sh --cross aarch64 python3-pytest python3-pytest-xdist
cmake -S . -B "$NDTRACE_BUILD" -G Ninja --toolchain cmake/aarch64.cmake -DNDTRACE_TESTS=ON -DCMAKE_UNITY_BUILD=ON \
  -DCMAKE_COMPILE_WARNING_AS_ERROR=ON
cmake --build "$NDTRACE_BUILD" --parallel "$(nproc)"

# Grace's kernels usually have pages of 64 KiB.
export QEMU_LD_PREFIX=/usr/aarch64-linux-gnu QEMU_PAGESIZE=65536
unshare --map-root-user --mount bash -es -- "$@" <<'END'
mount -t binfmt_misc none /proc/sys/fs/binfmt_misc
cat /usr/lib/binfmt.d/qemu-aarch64.conf >/proc/sys/fs/binfmt_misc/register
ctest --test-dir "$NDTRACE_BUILD" --parallel "$(nproc)" --output-on-failure --no-tests=error --timeout 3600
/usr/bin/python3 -m pytest -n "$(nproc)" --tb=short "$@"
END
