#!/usr/bin/env bash
# Builds the product, unoptimised, in a bare Debian 13 root, as a user would in a container. The binaries are then tested
# on this machine, whose glibc is older. It needs root, and the build that tests/run.sh makes.
set -euo pipefail
cd "$(dirname "$0")/.."
deps=${NDTRACE_DEPS:-$PWD/.deps}
root=$deps/debian13
build=$(realpath "${NDTRACE_BUILD:-build}")

deploy/install-deps.sh mmdebstrap
if [[ ! -d $root ]]; then
  rm -rf "$root.new"
  unshare --mount mmdebstrap --quiet --variant=minbase trixie "$root.new"
  mv "$root.new" "$root"
fi
# What comes from conda-forge or NVIDIA is the same on every system.
mkdir -p "$root/src/.deps"
cp -auH "$deps"/{glibc-2.28,duckdb-1.5,nvml} "$root/src/.deps"
if [[ ! -d $root/src/.deps/cuda ]]; then
  mkdir -p "$root/src/.deps/cuda/targets/copy/include"
  sed -nE 's#^CU(DA|PTI)_INCLUDE_DIR:PATH=(.*)#\2/.#p' "$build/CMakeCache.txt" | sort -u |
    xargs -d '\n' cp -rLt "$root/src/.deps/cuda/targets/copy/include"
fi
find "$root/src" -mindepth 1 -maxdepth 1 ! -name build ! -name .deps -exec rm -rf {} +
git ls-files -z --cached --others --exclude-standard | tar --null --files-from=- -c | tar -x -C "$root/src"

script="deploy/install-deps.sh
cmake -S . -B build -G Ninja -DCMAKE_BUILD_TYPE=None -DCMAKE_CXX_FLAGS=-DNDEBUG
cmake --build build --parallel $(nproc) -- -k 0"
unshare --root="$root" --wd=/src --mount --pid --fork --mount-proc \
  env -i PATH=/usr/local/bin:/usr/sbin:/usr/bin HOME=/root sh -ec "$script"

ln -sfn "$build/tests" "$root/src/build/tests"
NDTRACE_BUILD="$root/src/build" /usr/bin/python3 -m pytest \
  -n 2 --tb=short tests/e2e/install/test_binaries.py tests/e2e/importing tests/e2e/test_{metrics,run,stored_captures}.py
