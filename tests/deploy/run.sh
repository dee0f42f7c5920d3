#!/usr/bin/env bash
# Tests the packages in clean Debian roots, the unit under systemd, and the real launchers. It needs root, micromamba, and
# the build that tests/run.sh makes.
# Usage: tests/deploy/run.sh [PYTEST_ARGUMENT...]
set -euo pipefail
cd "$(dirname "$0")/../.."
export NDTRACE_DEPS=${NDTRACE_DEPS:-$PWD/.deps} NDTRACE_BUILD=${NDTRACE_BUILD:-$PWD/build}

if ((EUID != 0)) || [[ ! -x $NDTRACE_BUILD/tests/fakes/fake_job ]]; then
  echo "Run tests/run.sh first, and then this as root: it makes namespaces and Debian roots." >&2
  exit 1
fi
tests/deploy/install.sh
/usr/bin/python3 -m pytest -o testpaths=tests/deploy -v --tb=short --durations=0 --durations-min=1 "$@"
