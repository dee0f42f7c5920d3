"""Hangs in its third step, and then each rank that is alive writes its Flight Recorder's dump as a pickle and as JSON.

Usage: RANK=R WORLD_SIZE=4 ... hang_and_dump.py never-enters|mismatch|dies FOLDER
Rank 3 has the fault. Rank 2 waits for it, and ranks 0 and 1 for both.
"""

import contextlib
import os
import sys
import threading
import time
from pathlib import Path

import ranks
import torch
import torch.distributed as dist

CULPRIT = 3


def dump(rank, folder):
    c10d = torch._C._distributed_c10d
    name = "_dump_nccl_trace" if torch.cuda.is_available() else "_dump_fr_trace"
    (folder / f"trace_{rank}").write_bytes(getattr(c10d, name)())
    (folder / f"trace_{rank}.json").write_bytes(getattr(c10d, name + "_json")())
    time.sleep(2)  # Its peers' dumps must not show that it has gone.
    os._exit(0)


def step(tensor, pair, fault):
    if fault == "dies":
        os._exit(0)
    if fault == "never-enters":
        time.sleep(60)
    dist.all_reduce(tensor, group=pair)
    if fault == "mismatch":
        dist.broadcast(tensor, src=0)
    dist.all_reduce(tensor)
    ranks.synchronize()


def main():
    fault, folder = sys.argv[1], Path(sys.argv[2])
    os.environ.update(TORCH_FR_BUFFER_SIZE="2000", TORCH_NCCL_ASYNC_ERROR_HANDLING="0")
    rank, device = ranks.join()
    pair, _ = dist.new_subgroups(2)
    tensor = torch.zeros(1024, device=device)
    for _ in range(2):
        step(tensor, pair, None)
    threading.Timer(3, dump, (rank, folder)).start()
    # Gloo raises an error when a peer dies.
    with contextlib.suppress(RuntimeError):
        step(tensor, pair, fault if rank == CULPRIT else None)
    time.sleep(60)


if __name__ == "__main__":
    main()
