#!/usr/bin/env bash
# Builds the example job for this machine's GPU, or for $CUDA_ARCH (such as sm_90).
# nvcc is the toolkit's. NCCL is that of $NCCL_HOME, the system or PyTorch. What is missing comes from conda-forge.
# Usage: deploy/example/build.sh PROGRAM
set -euo pipefail

program=${1:?Usage: deploy/example/build.sh PROGRAM}
here=$(cd "$(dirname "$0")" && pwd)
deps=${NDTRACE_DEPS:-${here%/*/*}/.deps}

# Installs packages under $deps/NAME, for the CUDA version that the driver supports.
from_conda() {
  local prefix=$deps/$1 version
  shift
  [[ ! -d $prefix ]] || return 0
  if ! command -v micromamba >/dev/null; then
    echo "The example needs $*. Install the CUDA toolkit and NCCL, or micromamba to take them from conda-forge." >&2
    exit 1
  fi
  version=$(nvidia-smi | sed -n 's/.*CUDA Version: *\([0-9.]*\).*/\1/p')
  micromamba create -q -y -p "$prefix" -c conda-forge "cuda-version<=$version" "$@"
}

PATH=$PATH:${CUDA_HOME:-/usr/local/cuda}/bin
if ! command -v nvcc >/dev/null; then
  from_conda nvcc cuda-nvcc cuda-nvtx-dev
  PATH=$PATH:$deps/nvcc/bin
fi

find_nccl() {
  local prefix pip
  pip=$(python3 -c 'import nvidia.nccl; print(list(nvidia.nccl.__path__)[0])' 2>/dev/null) || true
  for prefix in "${NCCL_HOME:-}" /usr "${CUDA_HOME:-/usr/local/cuda}" "$pip" "$deps/nccl"; do
    for library in "$prefix"/{lib,lib64,lib/*-linux-gnu}/libnccl.so.2; do
      include=$prefix/include
      [[ ! -f $library || ! -f $include/nccl.h ]] || return 0
    done
  done
  return 1
}
if ! find_nccl; then
  from_conda nccl nccl
  find_nccl
fi

nvcc -O2 -std=c++17 "-arch=${CUDA_ARCH:-native}" -I "$include" -o "$program" "$here/train.cu" \
  -Xlinker "$library" -Xlinker "-rpath=${library%/*}" -ldl -lpthread
