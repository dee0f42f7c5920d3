#!/usr/bin/env bash
# Runs each fuzzer for some seconds, and fails on a finding, which it leaves in the build's fuzz/ folder.
# Usage: tests/fuzz/run.sh SECONDS [TARGET...]
# NDTRACE_FUZZ_RUNS ends each sooner, after that many runs.
# NDTRACE_BUILD is a build with the tests. That of `tests/sanitize.sh address` also has coverage to guide them.
set -euo pipefail
cd "$(dirname "$0")/../.."
build=${NDTRACE_BUILD:-build}
seconds=${1:?give the seconds for each fuzzer}
targets=("${@:2}")
((${#targets[@]})) || targets=(ingest capture import profiles dumps stacks)

fuzz() {
  local target=$1 folder=$build/fuzz/$1
  local fuzzer=("$build/tests/bin/ndtrace-fuzz" "--target=$target")
  "${fuzzer[@]}" "--write-seeds=$folder"
  [[ ! -d tests/fuzz/findings/$target ]] || cp "tests/fuzz/findings/$target"/* "$folder"
  # The default schedule takes quadratic time in the features, of which these targets have 200,000.
  if "${fuzzer[@]}" "-max_total_time=$seconds" "-seed=${NDTRACE_FUZZ_SEED:-0}" "-runs=${NDTRACE_FUZZ_RUNS:--1}" \
    -max_len=200000 -timeout=20 -mutate_depth=1 -reload=0 -detect_leaks=0 \
    -entropic=0 -print_funcs=0 -rss_limit_mb=2048 "-artifact_prefix=$folder-" "$folder" >"$folder.log" 2>&1; then
    echo "$target: $(grep DONE "$folder.log"). $(grep 'by depth' "$folder.log")"
  else
    tail -n 60 "$folder.log"
    return 1
  fi
}
export -f fuzz
[[ -n ${TMPDIR:-} || ! -w /dev/shm ]] || export TMPDIR=/dev/shm
# A finding that is run again without these gets its stacks of allocation. Leaks are looked for at the end.
export ASAN_OPTIONS=${ASAN_OPTIONS:-malloc_context_size=0:quarantine_size_mb=16:allocator_release_to_os_interval_ms=-1}
export build seconds UBSAN_OPTIONS=${UBSAN_OPTIONS:-halt_on_error=1:print_stacktrace=1}
# shellcheck disable=SC2016
printf '%s\n' "${targets[@]}" | xargs -n 1 -P "$(nproc)" bash -ec 'fuzz "$0"'
