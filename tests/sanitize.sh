#!/usr/bin/env bash
# Builds with a sanitizer in build-NAME and runs the tests on that. Run tests/run.sh first, which installs what they need.
# Usage: tests/sanitize.sh address|thread [PYTEST_ARGUMENT...]
set -euo pipefail
cd "$(dirname "$0")/.."
export NDTRACE_DEPS=${NDTRACE_DEPS:-$PWD/.deps} NDTRACE_BUILD=$PWD/build-${1:?choose address or thread}

deploy/install-deps.sh clang libclang-rt-dev llvm
CXX=clang++ cmake -S . -B "$NDTRACE_BUILD" -G Ninja -DNDTRACE_TESTS=ON "-DNDTRACE_SANITIZER=$1"
cmake --build "$NDTRACE_BUILD" --parallel "$(nproc)"

# Every process reports into this folder, whatever its user and whether or not a test looks at its exit code.
reports=$(mktemp -d)
chmod 1777 "$reports"
# A test has `doctor` load a truncated library, which ends in SIGBUS. Tests that preload a library put it first.
common=handle_sigbus=0:verify_asan_link_order=0
export NDTRACE_SANITIZER=$1
# Clang 14's leak check crashes on its own guess at where a loaded library's thread-local memory lies.
export ASAN_OPTIONS=log_path=$reports/address:$common:intercept_tls_get_addr=0 UBSAN_OPTIONS=log_path=$reports/undefined:print_stacktrace=1
# gRPC is not instrumented, so its atomics go unseen, and its calls to the C library would look like races.
export TSAN_OPTIONS=log_path=$reports/thread:$common:die_after_fork=0:atexit_sleep_ms=0:ignore_interceptors_accesses=1
failed=0
suites=()
[[ $1 == address ]] || suites=(-R 'agent|clock|node|cluster|rpc')
ctest --test-dir "$NDTRACE_BUILD" --parallel "$(nproc)" --output-on-failure "${suites[@]}" || failed=1
/usr/bin/python3 -m pytest -o testpaths=tests/e2e -n "$(nproc)" --tb=short "${@:2}" || failed=1
if ! rmdir "$reports" 2>/dev/null; then
  cat "$reports"/* | grep '^SUMMARY' | sort | uniq -c
  echo "The sanitizer's reports are in $reports" >&2
  failed=1
fi
exit "$failed"
