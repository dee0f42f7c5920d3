"""Makes NCCL calls one at a time and logs them to FOLDER/calls.RANK.json.

Usage: torchrun --nproc-per-node=4 logged_calls.py subgroups|barriers FOLDER

The log is a list of calls, each a list of operations. Bytes are as NCCL counts them: one rank's share for an
all-gather or a reduce-scatter. Groups and peers are global ranks, and a root counts as a peer.
"""

import json
import sys
from pathlib import Path

import ranks
import torch
import torch.distributed as dist

RANK, DEVICE = ranks.join()
WORLD = list(range(dist.get_world_size()))
calls = []


def ones(count, dtype=torch.float32):
    return torch.ones(count, dtype=dtype, device=DEVICE)


def operation(function, tensor, group, peer=None, **extra):
    return {"function": function, "bytes": tensor.nbytes, "group": group, "peer": peer, **extra}


def log(*operations):
    """Waits for the call, so that the GPU runs the calls in the order of the log."""
    ranks.synchronize()
    calls.append(operations)


def exercise(members, group, count):
    for dtype in (torch.float32, torch.bfloat16, torch.int64, torch.uint8):
        share = ones(count, dtype)
        dist.all_reduce(share, group=group)
        log(operation("AllReduce", share, members))

    share, whole = ones(count), ones(count * len(members))
    dist.all_gather_into_tensor(whole, share, group=group)
    log(operation("AllGather", share, members))
    dist.reduce_scatter_tensor(share, whole, group=group)
    log(operation("ReduceScatter", share, members))
    dist.broadcast(share, members[-1], group=group)
    log(operation("Broadcast", share, members, members[-1]))
    dist.reduce(share, members[0], group=group)
    log(operation("Reduce", share, members, members[0]))

    place = members.index(RANK)
    after, before = members[(place + 1) % len(members)], members[place - 1]
    sent, received = ones(count + RANK), ones(count + before)
    batch = [dist.P2POp(dist.isend, sent, after, group), dist.P2POp(dist.irecv, received, before, group)]
    for work in dist.batch_isend_irecv(batch):
        work.wait()
    log(operation("Send", sent, members, after), operation("Recv", received, members, before))

    # For a send outside a batch, PyTorch makes a communicator of the two ranks.
    pair = [members[0], members[-1]]
    if RANK == pair[1]:
        dist.send(share, pair[0], group=group)
        log(operation("Send", share, pair, pair[0]))
    elif RANK == pair[0]:
        dist.recv(share, pair[1], group=group)
        log(operation("Recv", share, pair, pair[1]))


def subgroups():
    groups = [(members, dist.new_group(members)) for members in ([0, 2], [1, 3], [1, 2, 3], WORLD)]
    for count in (1000, 70_000):
        for members, group in groups:
            if RANK in members:
                exercise(members, group, count)


def barriers():
    """Barriers and scalar all-reduces, which NCCL cannot tell apart, between replays of a graph of collectives."""
    scalar, vector, share, whole = ones(1), ones(4096), ones(512), ones(512 * len(WORLD))
    collectives = [
        (lambda: dist.all_reduce(vector), operation("AllReduce", vector, WORLD, label="all-reduce")),
        (lambda: dist.all_gather_into_tensor(whole, share), operation("AllGather", share, WORLD)),
        (lambda: dist.all_reduce(scalar), operation("AllReduce", scalar, WORLD, label="all-reduce")),
    ]
    barrier = (ranks.barrier, operation("AllReduce", scalar, WORLD, label="barrier"))

    def eagerly(*steps):
        for call, entry in steps:
            call()
            log(entry)

    # NCCL connects at an algorithm's first use, which it cannot do during a capture.
    eagerly(barrier, *collectives)
    graph = torch.cuda.CUDAGraph()
    with torch.cuda.graph(graph, capture_error_mode="thread_local"):
        for call, _ in collectives:
            call()
    for _ in range(3):
        graph.replay()
        for _, entry in collectives:
            log(entry)
        eagerly(barrier, collectives[-1], collectives[-1], barrier)
    # A communicator cannot be destroyed while a graph refers to it.
    graph.reset()


{"subgroups": subgroups, "barriers": barriers}[sys.argv[1]]()
Path(sys.argv[2], f"calls.{RANK}.json").write_text(json.dumps(calls))
ranks.leave()
