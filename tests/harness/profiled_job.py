"""What a profiler sees of a job, for nsys.py and xplane.py to write down."""

import gzip
import json
import random
from typing import NamedTuple

EPOCH_NS = 1_700_000_000_000_000_000
MAIN, AUTOGRAD = 1, 2


class Call(NamedTuple):
    function: str  # As in NCCL's name, such as AllReduce.
    group: tuple
    size: int
    peer: int = 0  # Within the group.


class Kernel(NamedTuple):
    name: str
    launch_ns: int
    start_ns: int
    end_ns: int
    thread: int = MAIN
    calls: tuple = ()


class Rank(NamedTuple):
    rank: int
    kernels: list
    steps: list  # Of beginnings and ends on the host.


def simulated_job(dp=2, tp=2, steps=6, slow_rank=None, kernels_per_layer=2):
    """Each of a step's four passes through a layer ends in an all-reduce on tp. Then gradients are reduced on dp."""
    ranks = [Rank(rank, [], []) for rank in range(dp * tp)]
    groups = {
        "tp": [tuple(range(first, first + tp)) for first in range(0, dp * tp, tp)],
        "dp": [tuple(range(first, dp * tp, tp)) for first in range(tp)],
    }
    gpu_ns, host_ns = [0] * len(ranks), 1_000_000
    jitter = random.Random(1)

    def compute(name, thread):
        nonlocal host_ns
        host_ns += 10_000
        for rank in ranks:
            start_ns = max(gpu_ns[rank.rank], host_ns) + 2_000
            gpu_ns[rank.rank] = start_ns + jitter.randint(200_000, 202_000) * (2 if rank.rank == slow_rank else 1)
            rank.kernels.append(Kernel(name, host_ns, start_ns, gpu_ns[rank.rank], thread))

    def reduce(axis, size, thread):
        nonlocal host_ns
        host_ns += 10_000
        for group in groups[axis] if len(groups[axis][0]) > 1 else []:
            end_ns = max(gpu_ns[member] for member in group) + 100_000
            for member in group:
                name, call = "ncclDevKernel_AllReduce_Sum_f32_RING_LL", Call("AllReduce", group, size)
                ranks[member].kernels.append(Kernel(name, host_ns, gpu_ns[member] + 2_000, end_ns, thread, (call,)))
                gpu_ns[member] = end_ns

    for _ in range(steps):
        begin_ns = host_ns
        for layer, thread in enumerate([MAIN, MAIN, AUTOGRAD, AUTOGRAD]):
            for number in range(kernels_per_layer):
                compute(f"gemm_{layer}_{number}", thread)
            reduce("tp", 1 << 20, thread)
        reduce("dp", 4 << 20, AUTOGRAD)
        compute("adam", MAIN)
        host_ns = max(gpu_ns) + 10_000
        for rank in ranks:
            rank.steps.append((begin_ns, host_ns - 1))
    return ranks


FUNCTIONS = {"allreduce": "AllReduce", "barrier": "AllReduce", "send": "Send", "recv": "Recv"}
FUNCTIONS.update(_allgather_base="AllGather", _reduce_scatter_base="ReduceScatter")
ELEMENT_BYTES = {"Float": 4, "BFloat16": 2, "Byte": 1, "Long": 8}


def from_kineto(path):
    """One rank of a torch.profiler trace, in which each call belongs to the next NCCL kernel of its thread."""
    trace = json.loads(gzip.decompress(path.read_bytes()))
    rank = Rank(trace["distributedInfo"]["rank"], [], [])
    events = sorted((event for event in trace["traceEvents"] if event["ph"] == "X"), key=lambda event: event["ts"])
    kernels = {event["args"]["correlation"]: event for event in events if event["cat"] == "kernel"}
    pending = {MAIN: [], AUTOGRAD: []}

    def times(event):
        return round(event["ts"] * 1000), round((event["ts"] + event["dur"]) * 1000)

    for event in events:
        args, thread = event.get("args", {}), MAIN if event["tid"] == event["pid"] else AUTOGRAD
        if event["cat"] == "user_annotation" and event["name"].startswith("ProfilerStep#"):
            rank.steps.append(times(event))
        elif event["name"] == "record_param_comms" and args.get("Collective name") in FUNCTIONS:
            function, group = FUNCTIONS[args["Collective name"]], tuple(json.loads(args["Process Group Ranks"]))
            elements = args["Out msg nelems" if function == "ReduceScatter" else "In msg nelems"]
            peer = args.get({"Send": "Dst Rank", "Recv": "Src Rank"}.get(function), group[0])
            size = max(elements * ELEMENT_BYTES[args["dtype"]], 1)
            pending[thread].append(Call(function, group, size, group.index(int(peer))))
        elif event["cat"] in ("cuda_runtime", "cuda_driver") and args["correlation"] in kernels:
            kernel, calls = kernels.pop(args["correlation"]), ()
            if kernel["name"].startswith("nccl"):
                calls, pending[thread] = tuple(pending[thread]), []
            rank.kernels.append(Kernel(kernel["name"], times(event)[0], *times(kernel), thread, calls))
    return rank


def assert_finds_straggler(report, slow_rank, steps=6):
    assert report["mesh"]["axes"] == {"pp": 1, "dp": 2, "tp": 2}
    assert report["steps"]["count"] == steps
    assert [(finding["kind"], finding["ranks"]) for finding in report["findings"]] == [("slow_gpu", [slow_rank])]
    assert [rank["unattributed_kernels"] for rank in report["ranks"]] == [0] * 4
