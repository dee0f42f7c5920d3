#!/usr/bin/env bash
# Installs what is missing, builds ndtrace, records the example job and prints the report. Without a GPU it reports on
# a capture of that job that is kept in the repository. It also writes ndtrace-report.html in the current folder.
# Usage: deploy/quickstart.sh [CAPTURE [EXAMPLE_FLAG...]]
# In an installation, or with NDTRACE_BUILD set to a folder of built binaries, it installs and builds nothing of ndtrace.
set -euo pipefail

here=$(cd "$(dirname "$0")" && pwd)
root=${here%/*}
if [[ $here == */share/ndtrace ]]; then
  NDTRACE_BUILD=${here%/share/ndtrace}
  export NDTRACE_DEPS=${NDTRACE_DEPS:-${XDG_CACHE_HOME:-$HOME/.cache}/ndtrace}
fi
build=${NDTRACE_BUILD:-$root/build}
cli=$build/bin/ndtrace-cli

if [[ -z ${NDTRACE_BUILD:-} || ! -x $cli ]]; then
  "$here/install-deps.sh"
  echo "Building ndtrace in $build"
  cmake -S "$root" -B "$build" -G Ninja >/dev/null
  cmake --build "$build" --parallel "$(nproc)"
fi

if nvidia-smi -L >/dev/null 2>&1; then
  capture=${1:-ndtrace-example-$(date +%Y%m%d-%H%M%S)}
  work=$(mktemp -d)
  trap 'rm -rf "$work"' EXIT
  echo "Building the example job"
  "$here/example/build.sh" "$work/train"
  sharing=()
  (($(nvidia-smi -L | grep -c '^GPU') >= 8)) || sharing=("$here/example/with-mps.sh")
  echo "Recording it: 8 ranks, pp=2, dp=2, tp=2"
  "${sharing[@]}" "$cli" run -o "$capture" -- "$work/train" "${@:2}"
else
  capture=$here/example/capture
  echo "This machine has no GPU, so this is the report on a real capture of the example job (8 ranks on one H200)."
fi

echo
"$cli" report "$capture" --html ndtrace-report.html
echo
echo "The same as a page for a browser: $PWD/ndtrace-report.html"
echo "For a timeline that opens in Perfetto:"
printf '  %q export %q -o timeline.pftrace\n' "$cli" "$capture"
