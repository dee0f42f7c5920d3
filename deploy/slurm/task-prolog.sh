#!/bin/sh
# Slurm's TaskProlog: gives every task the agent of the installation that holds this script, as
# PREFIX/share/ndtrace/slurm/task-prolog.sh. Slurm applies what it prints, and kills the task if it fails, so it never does.

self=$(readlink -f -- "$0")
agent=${self%/share/ndtrace/slurm/*}/lib/ndtrace/libagent.so

case ${CUDA_INJECTION64_PATH:-} in
  "")
    [ ! -r "$agent" ] || echo "export CUDA_INJECTION64_PATH=$agent"
    ;;
  "$agent")
    # srun hands on what the batch script got on another node.
    [ -r "$agent" ] || echo "unset CUDA_INJECTION64_PATH"
    ;;
esac
exit 0
