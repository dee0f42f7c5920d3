#!/usr/bin/env bash
# Installs what building ndtrace needs on Debian or Ubuntu, and skips what is already there.
# Usage: deploy/install-deps.sh [--cross aarch64] [EXTRA_DEBIAN_PACKAGE...]
# Whatever is not a Debian package goes under $NDTRACE_DEPS (default: .deps in the checkout), and what only a cross build
# uses into aarch64/ there.
set -euo pipefail

root=$(cd "$(dirname "$0")/.." && pwd)
deps=${NDTRACE_DEPS:-$root/.deps}
target_deps=$deps
processor=$(uname -m)
cross=

fail() {
  echo "$*" >&2
  exit 1
}

if [[ ${1:-} == --cross ]]; then
  [[ ${2:-} == aarch64 ]] || fail "--cross takes aarch64."
  [[ $processor != aarch64 ]] || fail "This machine is aarch64, so leave --cross out."
  processor=aarch64 cross=aarch64-linux-gnu- target_deps=$deps/aarch64
  shift 2
fi
case $processor in
  x86_64) platform=linux-64 ;;
  aarch64) platform=linux-aarch64 ;;
  *) fail "ndtrace runs on x86-64 and aarch64, and this machine is $processor." ;;
esac
mkdir -p "$target_deps"

# The packages whose archives are linked in. cmake/dependencies.cmake names the archives.
libraries=(libgrpc++-dev libgrpc-dev libprotobuf-dev libabsl-dev libre2-dev libc-ares-dev libssl-dev zlib1g-dev
  libzstd-dev libsqlite3-dev libarchive-dev libbz2-dev liblzma-dev)
in_a_container="docs/install.md says how to build in a container; the binaries then run here too."

install_packages() {
  local missing=() package sudo=() grpc
  for package in "$@"; do
    [[ $(dpkg-query -W -f='${db:Status-Status}' "$package" 2>/dev/null) == installed ]] || missing+=("$package")
  done
  ((${#missing[@]})) || return 0
  ((EUID == 0)) || sudo=(sudo)
  "${sudo[@]}" apt-get update -qq
  grpc=$(LC_ALL=C apt-cache policy libgrpc-dev | awk '$1 == "Candidate:" && $2 != "(none)" { print $2 }')
  [[ -n $grpc ]] || fail "This system's package sources have no gRPC. On Ubuntu, enable universe. $in_a_container"
  dpkg --compare-versions "$grpc" ge 1.51 || fail "This system has gRPC $grpc, and ndtrace needs 1.51. $in_a_container"
  echo "Installing ${missing[*]}"
  "${sudo[@]}" env DEBIAN_FRONTEND=noninteractive apt-get install -qq -y --no-install-recommends "${missing[@]}" >/dev/null
}

# private_apt deb|deb-src ARGUMENT... runs apt-get in the current folder on a private list of the machine's own sources,
# so that the machine's architectures and sources stay as they are.
private_apt() {
  local type=$1 file
  shift
  mkdir -p apt/sources apt/lists/partial apt/cache
  for file in /etc/apt/sources.list /etc/apt/sources.list.d/*; do
    case $file in
      *.list) [[ ! -f $file ]] || sed -n "s/^deb /$type /p" "$file" >"apt/sources/${file##*/}" ;;
      *.sources) sed "s/^Types:.*/Types: $type/" "$file" >"apt/sources/${file##*/}" ;;
    esac
  done
  local apt=(apt-get -qq -o Dir::Etc::SourceList=/dev/null -o "Dir::Etc::SourceParts=$PWD/apt/sources"
    -o "Dir::State::Lists=$PWD/apt/lists" -o "Dir::Cache=$PWD/apt/cache" -o "APT::Sandbox::User=$(id -un)")
  [[ -z $cross ]] || apt+=(-o APT::Architecture=arm64 -o APT::Architectures=arm64 -o Dir::State::status=/dev/null)
  # Third-party repositories often lack sources or other processors; the command fails below if the system's do too.
  "${apt[@]}" update 2>/dev/null || true
  "${apt[@]}" "$@" >/dev/null
}

# from_conda FOLDER ARGUMENT...
from_conda() { micromamba create -y --log-level error -c conda-forge -p "$@" >/dev/null; }

# Prints the first text of that name in the JSON on its input.
json_field() { python3 -c 'import re, sys; print(re.search(f"\"{sys.argv[1]}\": *\"(.*?)\"", sys.stdin.read())[1])' "$1"; }

# build_part FOLDER STAMP FUNCTION has the function fill the folder $out, with an empty scratch folder as its current one,
# unless the part has that stamp already. A part that is left empty is tried again the next time.
build_part() {
  local out=$1 stamp=$2
  [[ $(cat "$out/stamp" 2>/dev/null) != "$stamp" ]] || return 0
  rm -rf "$out" "$out.scratch"
  mkdir -p "$out" "$out.scratch"
  (
    cd "$out.scratch"
    "$3"
  )
  rm -rf "$out.scratch"
  rmdir "$out" 2>/dev/null || echo "$stamp" >"$out/stamp"
}

unpack_arm64_libraries() {
  local package
  echo "Unpacking the libraries for aarch64"
  private_apt deb download "${libraries[@]}" libgtest-dev libgmock-dev
  for package in *.deb; do dpkg-deb --extract "$package" "$out"; done
}

# The agent is a shared library with everything linked in, but Debian's abseil and protobuf archives are not
# position-independent, and it ships no simdjson archive. They are rebuilt from Debian's sources, since Debian's gRPC
# refers to the inline namespace of Debian's abseil.
build_static_libraries() {
  echo "Building static abseil, protobuf-lite and simdjson (about two minutes)"
  private_apt deb-src source abseil protobuf simdjson
  local common=(-G Ninja -DCMAKE_BUILD_TYPE=Release "-DCMAKE_CXX_FLAGS_RELEASE=-O2 -DNDEBUG -w -ffunction-sections"
    -DCMAKE_POSITION_INDEPENDENT_CODE=ON -DCMAKE_CXX_STANDARD=17 -DBUILD_SHARED_LIBS=OFF -Wno-dev --no-warn-unused-cli)
  [[ -z $cross ]] || common+=(--toolchain "$root/cmake/aarch64.cmake")
  cmake -S abseil-*/ -B build-abseil "${common[@]}" -DBUILD_TESTING=OFF -DABSL_PROPAGATE_CXX_STD=ON >/dev/null
  cmake --build build-abseil >/dev/null
  cmake -S protobuf-*/ -B build-protobuf "${common[@]}" -Dprotobuf_BUILD_TESTS=OFF >/dev/null
  cmake --build build-protobuf --target libprotobuf-lite >/dev/null
  cmake -S simdjson-*/ -B build-simdjson "${common[@]}" >/dev/null
  cmake --build build-simdjson --target simdjson >/dev/null
  mkdir "$out/lib"
  find build-* -name '*.a' -exec cp -t "$out/lib" {} +
}

# Debian's package has only a shared library. Its source is one header, which is compiled into ndtraced.
copy_httplib() {
  private_apt deb-src source cpp-httplib
  cp cpp-httplib-*/httplib.h "$out"
}

# Only headers are needed: CUPTI itself is opened at run time.
install_cuda_headers() {
  local dir
  for dir in "${CUDA_HOME:-/usr/local/cuda}"/{include,extras/CUPTI/include} "$deps"/cuda/targets/*/include; do
    [[ ! -f $dir/cupti.h ]] || return 0
  done
  command -v micromamba >/dev/null ||
    fail "CUPTI's headers are missing. Set CUDA_HOME to a CUDA 12 or 13 toolkit, or install micromamba so that this" \
      "script can take them from conda-forge."
  # The headers are the same for every processor.
  from_conda "$deps/cuda" --platform linux-64 cuda-version=12.9 cuda-cupti-dev cuda-cudart-dev cuda-nvtx-dev \
    cuda-crt-dev_linux-64
}

# NVML too is opened at run time. Without micromamba, the build takes the toolkit's header.
copy_nvml_header() {
  from_conda "$PWD/conda" --no-deps --platform linux-64 cuda-nvml-dev=12.9.79
  cp conda/targets/*/include/nvml.h "$out"
}

# What the binaries are linked against, so that they load on every system with this glibc or a newer one.
copy_old_glibc() {
  local folder
  from_conda "$PWD/conda" --no-deps "sysroot_$platform=2.28"
  mkdir "$out/usr"
  for folder in lib lib64 usr/lib usr/lib64; do mv conda/*/sysroot/"$folder" "$out/$folder"; done
  rm -rf "$out"/usr/lib64/{locale,gconv}
}

# Only ndtrace-sql needs it. It comes with the C++ library and the ICU that it was built for, which old systems lack.
copy_duckdb() {
  local header library record
  if ! from_conda "$PWD/conda" --platform "$platform" libduckdb=1.5.1; then
    echo "conda-forge gave no DuckDB for $platform, so the build will lack SQL and Parquet." >&2
    return 0
  fi
  # Only the C interface of 1.0 is used, which every later release keeps. Given by its address, the package with that
  # header comes without its own library.
  header=$(micromamba search --json -c conda-forge --platform linux-64 libduckdb-devel=1.0.0 | json_field url)
  from_conda "$PWD/header" "$header"
  mkdir "$out"/{include,lib,licences}
  cp header/include/duckdb.h "$out/include"
  for library in conda/lib/{libduckdb.so,libicu{data,i18n,uc}.so.??,libstdc++.so.6,libgcc_s.so.1}; do
    cp --dereference "$library" "$out/lib"
  done
  "${cross}strip" --strip-debug "$out"/lib/lib{stdc++,gcc_s}.so.*
  # The names by which the linker looks for them.
  ln -s libstdc++.so.6 "$out/lib/libstdc++.so"
  ln -s libgcc_s.so.1 "$out/lib/libgcc_s.so"
  for library in libduckdb icu; do
    record=$(json_field extracted_package_dir <conda/conda-meta/"$library"-[0-9]*.json)
    find "$record/info/licenses" -type f -exec cat {} + >"$out/licences/$library"
  done
  cat conda/share/licenses/libstdc++/* /usr/share/common-licenses/GPL-3 >"$out/licences/libstdcxx"
}

command -v apt-get >/dev/null || fail "This script needs Debian or Ubuntu. $in_a_container"
install_packages g++ cmake ninja-build dpkg-dev rpm xz-utils patch file python3 ca-certificates protobuf-compiler \
  protobuf-compiler-grpc "${libraries[@]}" libcli11-dev nlohmann-json3-dev libsimdjson-dev libcpp-httplib-dev \
  ${cross:+g++-aarch64-linux-gnu qemu-user-static} "$@"
install_cuda_headers
[[ -z $cross ]] || build_part "$target_deps/debian" "$(dpkg-query -W "${libraries[@]}")" unpack_arm64_libraries
build_part "$target_deps/static" "$(dpkg-query -W libabsl-dev libprotobuf-dev libsimdjson-dev)" build_static_libraries
build_part "$deps/httplib" "$(dpkg-query -W libcpp-httplib-dev)" copy_httplib
if command -v micromamba >/dev/null; then
  build_part "$deps/nvml" 12.9.79 copy_nvml_header
  build_part "$target_deps/glibc-2.28" "$platform" copy_old_glibc
  build_part "$target_deps/duckdb-1.5" "1.5.1 $platform" copy_duckdb
elif [[ ! -f $target_deps/glibc-2.28/stamp ]]; then
  echo "micromamba is missing, so glibc 2.28 and DuckDB could not be taken from conda-forge. The binaries will need this" \
    "machine's $(getconf GNU_LIBC_VERSION), also inside a job's container, and will lack SQL and Parquet." \
    "Install micromamba and run this again to change both." >&2
fi
