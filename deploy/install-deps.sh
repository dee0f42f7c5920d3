#!/usr/bin/env bash
# Installs what building ndtrace needs on Debian 12, and skips what is already there.
# Usage: deploy/install-deps.sh [EXTRA_DEBIAN_PACKAGE...]
# Whatever is not a Debian package goes under $NDTRACE_DEPS (default: .deps in the checkout).
set -euo pipefail

root=$(cd "$(dirname "$0")/.." && pwd)
deps=${NDTRACE_DEPS:-$root/.deps}
mkdir -p "$deps"

install_packages() {
  local missing=() package sudo=()
  for package in "$@"; do
    [[ $(dpkg-query -W -f='${db:Status-Status}' "$package" 2>/dev/null) == installed ]] || missing+=("$package")
  done
  ((${#missing[@]})) || return 0
  ((EUID == 0)) || sudo=(sudo)
  echo "Installing ${missing[*]}"
  "${sudo[@]}" apt-get update -qq
  "${sudo[@]}" env DEBIAN_FRONTEND=noninteractive apt-get install -qq -y --no-install-recommends "${missing[@]}" >/dev/null
}

# Unpacks Debian source packages into the current folder, through a private list of the machine's own sources.
fetch_sources() {
  mkdir -p apt/sources apt/lists/partial apt/cache
  local file
  for file in /etc/apt/sources.list /etc/apt/sources.list.d/*; do
    case $file in
      *.list) [[ ! -f $file ]] || sed -n 's/^deb /deb-src /p' "$file" >"apt/sources/${file##*/}" ;;
      *.sources) sed 's/^Types:.*/Types: deb-src/' "$file" >"apt/sources/${file##*/}" ;;
    esac
  done
  local apt=(apt-get -qq -o Dir::Etc::SourceList=/dev/null -o "Dir::Etc::SourceParts=$PWD/apt/sources"
    -o "Dir::State::Lists=$PWD/apt/lists" -o "Dir::Cache=$PWD/apt/cache" -o "APT::Sandbox::User=$(id -un)")
  # Third-party repositories often publish no sources; `source` fails below if Debian's are missing too.
  "${apt[@]}" update 2>/dev/null || true
  "${apt[@]}" source "$@" >/dev/null
}

# The agent is a shared library with everything linked in, but Debian's abseil and protobuf archives are not
# position-independent, and it ships no simdjson archive. They are rebuilt from Debian's sources, since Debian's gRPC
# refers to the inline namespace of Debian's abseil.
build_static_libraries() {
  local stamp
  stamp=$(dpkg-query -W libabsl-dev libprotobuf-dev libsimdjson-dev)
  [[ $(cat "$deps/static/stamp" 2>/dev/null) != "$stamp" ]] || return 0
  echo "Building static abseil, protobuf-lite and simdjson (about two minutes)"
  rm -rf "$deps/static" "$deps/src"
  mkdir -p "$deps/src" "$deps/static/lib"
  (
    cd "$deps/src"
    fetch_sources abseil protobuf simdjson
    local common=(-G Ninja -DCMAKE_BUILD_TYPE=Release "-DCMAKE_CXX_FLAGS_RELEASE=-O2 -DNDEBUG -w -ffunction-sections"
      -DCMAKE_POSITION_INDEPENDENT_CODE=ON -DCMAKE_CXX_STANDARD=17 -DBUILD_SHARED_LIBS=OFF -Wno-dev)
    cmake -S abseil-*/ -B build-abseil "${common[@]}" -DBUILD_TESTING=OFF -DABSL_PROPAGATE_CXX_STD=ON >/dev/null
    cmake --build build-abseil >/dev/null
    cmake -S protobuf-*/ -B build-protobuf "${common[@]}" -Dprotobuf_BUILD_TESTS=OFF >/dev/null
    cmake --build build-protobuf --target libprotobuf-lite >/dev/null
    cmake -S simdjson-*/ -B build-simdjson "${common[@]}" >/dev/null
    cmake --build build-simdjson --target simdjson >/dev/null
    find build-* -name '*.a' -exec cp -t "$deps/static/lib" {} +
  )
  rm -rf "$deps/src"
  echo "$stamp" >"$deps/static/stamp"
}

# Debian's package has only a shared library. Its source is one header, which is compiled into ndtraced.
install_httplib() {
  local stamp
  stamp=$(dpkg-query -W libcpp-httplib-dev)
  [[ $(cat "$deps/httplib/stamp" 2>/dev/null) != "$stamp" ]] || return 0
  rm -rf "$deps/httplib"
  mkdir -p "$deps/httplib/src"
  (
    cd "$deps/httplib/src"
    fetch_sources cpp-httplib
    cp cpp-httplib-*/httplib.h ..
  )
  rm -rf "$deps/httplib/src"
  echo "$stamp" >"$deps/httplib/stamp"
}

# Only headers are needed: CUPTI itself is opened at run time.
install_cuda_headers() {
  local dir
  for dir in "${CUDA_HOME:-/usr/local/cuda}"/{include,extras/CUPTI/include} "$deps"/cuda/targets/*/include; do
    [[ ! -f $dir/cupti.h ]] || return 0
  done
  if ! command -v micromamba >/dev/null; then
    echo "CUPTI's headers are missing. Set CUDA_HOME to a CUDA 12 or 13 toolkit, or install micromamba so that" \
      "this script can take them from conda-forge." >&2
    exit 1
  fi
  micromamba create -q -y -p "$deps/cuda" -c conda-forge cuda-version=12.9 cuda-cupti-dev cuda-cudart-dev \
    cuda-nvtx-dev cuda-crt
}

# Only ndtrace-sql needs it. This release asks no more of a machine than Debian 12's C++ library.
install_duckdb() {
  [[ ! -f $deps/duckdb/include/duckdb.h ]] || return 0
  if ! command -v micromamba >/dev/null; then
    echo "Without micromamba there is no DuckDB, so the build will lack SQL and Parquet." >&2
    return 0
  fi
  micromamba create -q -y -p "$deps/duckdb" -c conda-forge --no-deps libduckdb=0.10.3 libduckdb-devel=0.10.3
}

if ! command -v apt-get >/dev/null; then
  echo "This script needs Debian 12. Build there (a container will do) and copy the three binaries." >&2
  exit 1
fi
install_packages g++ cmake ninja-build dpkg-dev xz-utils patch file python3 libgrpc++-dev libgrpc-dev protobuf-compiler \
  protobuf-compiler-grpc libprotobuf-dev libabsl-dev libre2-dev libc-ares-dev libssl-dev zlib1g-dev libzstd-dev \
  libcli11-dev nlohmann-json3-dev libsimdjson-dev libcpp-httplib-dev "$@"
build_static_libraries
install_httplib
install_cuda_headers
install_duckdb
