#!/usr/bin/env bash
# Runs a command under a private CUDA MPS server, so that processes that share a GPU run side by side instead of taking
# turns. It changes no setting of the GPU.
# Usage: deploy/example/with-mps.sh COMMAND...
set -euo pipefail

[[ -z ${CUDA_MPS_PIPE_DIRECTORY:-} ]] || exec "$@"
if ! command -v nvidia-cuda-mps-control >/dev/null; then
  echo "nvidia-cuda-mps-control is not installed: ranks that share a GPU take turns, which distorts their times." >&2
  exec "$@"
fi

folder=$(mktemp -d)
export CUDA_MPS_PIPE_DIRECTORY=$folder CUDA_MPS_LOG_DIRECTORY=$folder
trap 'echo quit | timeout 15 nvidia-cuda-mps-control >/dev/null || true; rm -rf "$folder"' EXIT
nvidia-cuda-mps-control -d </dev/null >/dev/null 2>&1 ||
  echo "MPS did not start: ranks that share a GPU take turns, which distorts their times." >&2
"$@"
