#!/bin/sh
# Slurm's TaskProlog: gives every task the agent of the installation that holds this script, as
# PREFIX/share/ndtrace/slurm/task-prolog.sh. Slurm applies what it prints, and kills the task if it fails, so it never does.

self=$(readlink -f -- "$0")
agent=${self%/share/ndtrace/slurm/*}/lib/ndtrace/libagent.so

# The agent gets NVTX's ranges only where the driver loads it too. srun hands on what the batch script got, perhaps on
# another node, so what does not hold here is taken back.
if [ -r "$agent" ] && [ "${CUDA_INJECTION64_PATH:-$agent}" = "$agent" ]; then
  [ -n "${CUDA_INJECTION64_PATH:-}" ] || echo "export CUDA_INJECTION64_PATH=$agent"
  [ -n "${NVTX_INJECTION64_PATH:-}" ] || echo "export NVTX_INJECTION64_PATH=$agent"
else
  [ "${CUDA_INJECTION64_PATH:-}" != "$agent" ] || echo "unset CUDA_INJECTION64_PATH"
  [ "${NVTX_INJECTION64_PATH:-}" != "$agent" ] || echo "unset NVTX_INJECTION64_PATH"
fi
exit 0
