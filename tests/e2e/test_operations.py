"""Each NCCL kernel has its own operations, with global ranks."""

import random
from collections import Counter

import pytest
from harness.fakes import record, start_job
from harness.product import assert_complete

GROUPS = {0xA1: [0, 1, 2, 3], 0xB2: [1, 3], 0xC3: [2, 0], 0xD4: [3, 1, 2]}
TYPES = {"ncclFloat32": 4, "ncclBfloat16": 2}


def make_calls(seed, count):
    """Returns each rank's commands, and for each command the operations that it stands for."""
    generator = random.Random(seed)
    commands, expected = [[] for _ in range(4)], [[] for _ in range(4)]
    # A collective on each communicator first: before interface v4, only its operations make it known.
    calls = [(comm, "AllReduce") for comm in GROUPS]
    functions = ["AllReduce", "AllGather", "ReduceScatter", "Broadcast", "Reduce", "ring"]
    calls += [(generator.choice(list(GROUPS)), generator.choice(functions)) for _ in range(count)]
    for comm, function in calls:
        members, elements, kind = GROUPS[comm], generator.randrange(2, 1 << 31), generator.choice(list(TYPES))
        root = generator.randrange(len(members)) if function in ("Broadcast", "Reduce") else None
        for place, rank in enumerate(members):
            ring = [("Send", (place + 1) % len(members)), ("Recv", (place - 1) % len(members))]
            tasks = ring if function == "ring" else [(function, root)]
            words = (f"{name}:{elements}:{peer or 0}:{kind}" for name, peer in tasks)
            commands[rank].append(f"eager 1; nccl {comm} 20 {' '.join(words)}")
            size = elements * TYPES[kind]
            peers = [(name, None if peer is None else members[peer]) for name, peer in tasks]
            expected[rank].append([(name, size, sorted(members), peer) for name, peer in peers])
    return commands, expected


def operations(kernel):
    return [
        (o["function"], o["bytes"], sorted(o["group"]), o.get("peer")) for o in kernel["args"].get("operations", [])
    ]


NO_CALLBACKS = {"FAKE_CUPTI_FAIL": "cuptiSubscribe"}


@pytest.mark.parametrize(
    "version, source, transport, env",
    [
        *((version, "plugin", "", {}) for version in (22304, 22501, 22602, 22707)),
        *((version, "auto", "", {}) for version in (21805, 22304, 22707, 22809, 23007)),
        *((version, "auto", "busy-network", {}) for version in (22602, 22809)),
        *((version, "auto", "nonblocking", {}) for version in (22105, 22602, 23007)),
        *((version, "auto", "", NO_CALLBACKS) for version in (22105, 22809)),
        (22602, "auto", "", {"CUDA_LAUNCH_BLOCKING": 1}),
        (22809, "calls", "", {}),
    ],
    ids=str,
)
def test_a_recording_begun_mid_run_equals_the_calls(product, version, source, transport, env):
    product.daemon()
    env = {"FAKE_NCCL_VERSION": version, "NDTRACE_NCCL_SOURCE": source, **env}
    job = start_job(product, ranks=4, env=env)
    before, (during, expected) = make_calls(seed=1, count=10)[0], make_calls(seed=2, count=40)
    for rank, process in enumerate(job):
        own = {comm: members for comm, members in GROUPS.items() if rank in members}
        process.do(*(f"comm {comm} {group.index(rank)} {len(group)} {transport}" for comm, group in own.items()))
        process.do(*before[rank])
    product.start(4)
    for rank, process in enumerate(job):
        process.do(*during[rank])
    capture = product.stop()

    assert_complete(capture.report(), ranks=4)
    slices = capture.slices("nccl")
    assert [[operations(kernel) for kernel in slices[rank]] for rank in range(4)] == expected
    # The members of a communicator agree on its name and on each collective's number, and others do not share them.
    numbered = Counter(
        (o["communicator"], len(o["group"]), o["function"], o["sequence"])
        for kernels in slices.values()
        for kernel in kernels
        for o in kernel["args"]["operations"]
        if o["function"] not in ("Send", "Recv")
    )
    assert all(count == size for (_, size, _, _), count in numbered.items())


def test_operations_are_numbered_from_the_communicators_start(product):
    product.daemon()
    (job,) = start_job(product)
    job.do("comm 1 0 2", "repeat 5 nccl 1 1 AllReduce:8", "repeat 3 nccl 1 1 Send:8:1")
    product.start(1)
    job.do("nccl 1 1 AllReduce:8", "nccl 1 1 AllGather:8", "nccl 1 1 Send:8:1")
    kernels = product.stop().slices("nccl")[0]
    assert [kernel["args"]["operations"][0]["sequence"] for kernel in kernels] == [5, 0, 3]


GRAPH = "capture; nccl 1 5 AllReduce:100; eager 1; nccl 1 5 AllGather:200; nccl 1 5 AllReduce:300; end-capture"
REPLAY = [[("AllReduce", 400)], [("AllGather", 800)], [("AllReduce", 1200)]]


def sizes(capture):
    return [[operation[:2] for operation in operations(kernel)] for kernel in capture.slices("nccl")[0]]


@pytest.mark.parametrize("version", [22105, 22602, 22707, 22809])
@pytest.mark.parametrize("transport", ["", "network"], ids=["nvlink", "network"])
def test_each_replay_of_a_graph_has_its_operations(product, transport, version):
    script = f"comm 1 0 2 {transport}", GRAPH, "replay 2", "nccl 1 5 AllReduce:2", "replay 1"
    capture = record(product, *script, env={"FAKE_NCCL_VERSION": version})
    assert sizes(capture) == [*REPLAY, *REPLAY, [("AllReduce", 8)], *REPLAY]


@pytest.mark.parametrize("transport", ["", "network"], ids=["nvlink", "network"])
def test_a_graph_captured_before_the_recording_gets_no_wrong_operation(product, transport):
    product.daemon()
    (job,) = start_job(product)
    job.do(f"comm 1 0 2 {transport}", GRAPH, "replay 1")
    product.start(1)
    job.do("replay 3")
    capture = product.stop()
    found = sizes(capture)
    assert [ours or right for ours, right in zip(found, 3 * REPLAY, strict=True)] == 3 * REPLAY
    assert capture.report()["ranks"][0]["unattributed_kernels"] == found.count([])


def test_without_the_plugin_nccl_kernels_are_counted_as_unattributed(product):
    capture = record(product, "comm 1 0 2", "repeat 3 nccl 1 100 AllReduce:8", env={"NCCL_PROFILER_PLUGIN": "none"})
    (rank,) = capture.report()["ranks"]
    assert (rank["unattributed_kernels"], rank["compute_ns"]) == (3, 0)
    assert rank["communication_ns"] == pytest.approx(300_000, rel=0.01)


def test_the_plugin_outlives_its_last_communicator(product):
    capture = record(product, "comm 1 0 2; nccl 1 5 AllReduce:2; destroy 1", "comm 2 0 2; nccl 2 5 AllReduce:3")
    assert sizes(capture) == [[("AllReduce", 8)], [("AllReduce", 12)]]
