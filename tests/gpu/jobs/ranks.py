"""Lets any number of ranks share one GPU."""

import datetime
import os

import torch
import torch.distributed as dist


def join():
    """Returns this process's rank and device. Without CUDA the jobs run on the CPU, which is enough to debug them."""
    rank = int(os.environ.get("RANK", 0))
    # NCCL refuses two ranks on one GPU of one host, so each rank poses as a host, and they talk over loopback.
    os.environ.update(NCCL_HOSTID=f"host-{rank}", NCCL_SOCKET_IFNAME="lo", NCCL_IB_DISABLE="1", GLOO_SOCKET_IFNAME="lo")
    cuda = torch.cuda.is_available()
    if cuda:
        torch.cuda.set_device(0)
        torch.cuda.init()
    if "RANK" in os.environ:
        dist.init_process_group("nccl" if cuda else "gloo", timeout=datetime.timedelta(minutes=3))
    return rank, torch.device("cuda:0" if cuda else "cpu")


def synchronize():
    if torch.cuda.is_available():
        torch.cuda.synchronize()


def barrier():
    dist.barrier(device_ids=[0] if torch.cuda.is_available() else None)


def leave():
    synchronize()
    if dist.is_initialized():
        dist.destroy_process_group()
