#!/usr/bin/env bash
# Runs the tests that need a GPU, against the binaries in $NDTRACE_BUILD (default: build).
# They need nvcc, and a python3 with PyTorch, pytest and pytest-xdist.
# Usage: tests/gpu/run.sh [PYTEST_ARGUMENT...]
set -euo pipefail
cd "$(dirname "$0")/../.."

if ! nvidia-smi -L >/dev/null 2>&1; then
  echo "SKIPPED: the tests in tests/gpu, since this machine has no GPU."
  exit 0
fi

NDTRACE_GPU_PROGRAMS=$(mktemp -d)
export NDTRACE_GPU_PROGRAMS OMP_NUM_THREADS=1 PYTHONUNBUFFERED=1
trap 'rm -rf "$NDTRACE_GPU_PROGRAMS"' EXIT
nvcc -O2 -std=c++17 -arch=native -o "$NDTRACE_GPU_PROGRAMS/kernels" tests/gpu/jobs/kernels.cu

pytest=(python3 -m pytest -o testpaths=tests/gpu -v --tb=short --durations=5)
failed=0 ran=0
pass() {
  local status=0
  "$@" || status=$?
  # pytest exits with 5 when the arguments select no test, which may be so in some of the passes.
  ((status == 5)) || ran=1 failed=$((failed || status))
}
side_by_side=(deploy/example/with-mps.sh "${pytest[@]}" --maxschedchunk=1 -rP)
pass "${side_by_side[@]}" -n "${NDTRACE_TEST_WORKERS:-3}" -m "not alone and not turns" "$@"
pass "${side_by_side[@]}" -n 6 -m turns "$@"
pass deploy/example/with-mps.sh "${pytest[@]}" -m "alone and mps" -s "$@"
pass "${pytest[@]}" -m "alone and not mps" -s "$@"
((ran && !failed))
