"""Where a version of NCCL hides operations from its profiler plugin, or has none, the ledger is right all the same."""

import pytest
from harness.fakes import FAKE_ENV, FAKE_JOB, FAKES, record, start_job

OLD = {"FAKE_NCCL_VERSION": 22105}
SCRIPT = ["comm 1 0 2", "nccl 1 5 AllReduce:2", "nccl 1 5 Send:3:1 Recv:4:1"]
CALLS = [[("AllReduce", 8)], [("Send", 12), ("Recv", 16)]]


def described(capture, *keys, rank=0):
    """Those keys of each operation, kernel by kernel."""
    kernels = capture.slices("nccl").get(rank, [])
    return [[tuple(o.get(key) for key in keys) for o in kernel["args"].get("operations", [])] for kernel in kernels]


def sizes(capture):
    return described(capture, "function", "bytes")


def nccl_status(product, program, env, operations):
    job = product.inject([program], {**FAKE_ENV, **env})
    job.do(*SCRIPT)

    def stated():
        (rank,) = (product.poll("status") or {"ranks": [None]})["ranks"]
        return rank and rank["operations"] == operations and any(rank["nccl"].values()) and rank["nccl"]

    return job.wait_for(stated, "its status"), product.cli("status").succeed().stdout


@pytest.mark.parametrize("program", [FAKE_JOB, FAKES / "fake_late_job"], ids=["loaded_first", "loaded_later"])
@pytest.mark.parametrize("lookup", [{}, {"FAKE_NCCL_BY_DLSYM": 1}], ids=["linked", "dlsym"])
def test_the_calls_of_an_nccl_without_plugins_are_wrapped(product, program, lookup):
    assert sizes(product.run([program, *SCRIPT], env={**FAKE_ENV, **OLD, **lookup})[0]) == CALLS


@pytest.mark.parametrize(
    "program, version, source, words",
    [
        (FAKE_JOB, 22105, "calls", "the wrapped calls of NCCL 2.21.5."),
        (FAKE_JOB, 22809, "plugin", "the profiler plugin of NCCL 2.28.9."),
        (FAKES / "fake_static_job", 22602, "plugin", "the profiler plugin of NCCL; NCCL is linked statically"),
        (FAKES / "fake_static_job", 22105, None, "No operations have come from NCCL; NCCL is linked statically"),
    ],
    ids=["calls", "plugin", "static", "static_and_old"],
)
def test_status_names_the_source(product, program, version, source, words):
    product.daemon()
    nccl, text = nccl_status(product, program, {"FAKE_NCCL_VERSION": version}, operations=3 if source else 0)
    assert nccl["source"] == source and words in text


@pytest.mark.parametrize("options", ["", "nonblocking"])
@pytest.mark.parametrize("version", [22105, 22602])
def test_split_communicators_are_told_apart_and_found_by_their_members(product, version, options):
    product.daemon()
    job = start_job(product, ranks=4, env={"FAKE_NCCL_VERSION": version})
    product.start(4)
    for rank, process in enumerate(job):
        process.do(f"comm 1 {rank} 4 {options}")
        # Two splits into the same halves, and one across them.
        for name, colour, place in ((2, rank // 2, rank % 2), (4, rank // 2, rank % 2), (6, rank % 2, rank // 2)):
            process.do(f"split 1 {name + colour} {place} 2 {options}", f"nccl {name + colour} 5 AllReduce:8")
    capture = product.stop()
    found = [[each for (each,) in described(capture, "communicator", "group", rank=rank)] for rank in range(4)]
    assert [group for _, group in found[1]] == [[0, 1], [0, 1], [1, 3]]
    assert len({name for own in found for name, _ in own}) == 6


def test_the_plugin_adds_algorithm_and_protocol_to_wrapped_calls(product):
    capture = record(product, *SCRIPT[:2], env={"FAKE_NCCL_VERSION": 22602})
    assert described(capture, "algorithm", "protocol", "sequence") == [[("RING", "SIMPLE", 0)]]


def test_a_simulated_group_takes_no_number(product):
    script = "comm 1 0 2", "group start; nccl 1 5 AllReduce:9; group simulate", "nccl 1 5 AllReduce:2"
    assert described(record(product, *script, env=OLD), "bytes", "sequence") == [[(8, 0)]]


def test_an_all_to_all_is_the_same_sends_and_receives_from_both_sources(product):
    script = "comm 1 0 3", "nccl 1 5 AlltoAll:2"
    plugin, calls = (
        described(record(product, *script, env={"NDTRACE_NCCL_SOURCE": source}), "function", "bytes", "sequence")
        for source in ("auto", "calls")
    )
    assert plugin == calls == [[("Send", 8, 0), ("Recv", 8, 0)] * 3]


@pytest.mark.parametrize("version, expected", [(22105, [[("AllReduce", 8)], [("AllGather", 12)]]), (22602, [[], []])])
def test_a_group_of_two_communicators_is_joined_only_where_their_order_is_known(product, version, expected):
    group = "group start; nccl 2 5 AllReduce:2; nccl 1 5 AllGather:3; group end"
    env = {"FAKE_NCCL_VERSION": version, "CUDA_LAUNCH_BLOCKING": 1}
    assert sizes(record(product, "comm 1 0 2; comm 2 0 2", group, env=env)) == expected


@pytest.mark.parametrize("version", [22707, 22809])
def test_symmetric_kernels_have_their_calls_and_never_anothers(product, version):
    script = "comm 1 0 2 symmetric", "nccl 1 5 AllReduce:2", "nccl 1 5 AllReduce:3 AllGather:4"
    assert sizes(record(product, *script, env={"FAKE_NCCL_VERSION": version})) == [[("AllReduce", 8)], [], []]


def test_a_long_group_of_broadcasts_is_whole(product):
    broadcasts = " ".join(f"Broadcast:{count}:1" for count in range(1, 101))
    script = "comm 1 0 2", f"nccl 1 5 {broadcasts}", "nccl 1 5 AllReduce:2 Broadcast:3:1"
    capture = record(product, *script, env={"FAKE_NCCL_VERSION": 22907})
    assert sizes(capture) == [[("Broadcast", 4 * n) for n in range(1, 101)], [("AllReduce", 8), ("Broadcast", 12)]]


@pytest.mark.parametrize(
    "version, options, call",
    [(22809, "copy-engine", "AllGather:8"), (23007, "copy-engine", "AllGather:8"), (23007, "", "PutSignal:8:1")],
)
def test_operations_without_a_kernel_are_not_passed_over_in_silence(product, version, options, call):
    env = {"FAKE_NCCL_VERSION": version}
    for calls, has_them in ((f"nccl 1 5 {call}", True), ("comm 2 0 1; nccl 2 5 AllGather:8", False)):
        report = record(product, f"comm 1 0 2 {options}", "eager 1", calls, "eager 1", env=env).report()
        assert any("copy engines" in warning for warning in report["quality"]["warnings"]) == has_them
        assert ("have no kernel" in str(report["quality"]["not_checked"])) == has_them


GRAPH = "capture; nccl 1 5 AllReduce:100; end-capture; replay 5"
HANGS = {
    "no plugin": (22105, ["", ""], "", "AllReduce:8"),
    # Only the rank with network traffic is told of replays, and NCCL's own count there takes them in.
    "replays": (22602, ["network", ""], GRAPH, "AllReduce:8"),
    "broadcast": (22907, ["", ""], "", "Broadcast:8:1"),
    "symmetric": (22707, ["symmetric"] * 2, "", "AllReduce:8"),
    "nonblocking": (22809, ["symmetric nonblocking"] * 2, "", "AllReduce:8"),
}


@pytest.mark.parametrize("version, transports, before, call", HANGS.values(), ids=HANGS)
def test_hang_names_the_operation_that_a_rank_never_entered(product, version, transports, before, call):
    product.daemon()
    job = start_job(product, ranks=2, env={"FAKE_NCCL_VERSION": version})
    for rank, process in enumerate(job):
        process.do(f"comm 1 {rank} 2 {transports[rank]}", f"nccl 1 5 {call}", before or "sync", f"nccl 1 5 {call}")
    job[0].do(f"nccl 1 -1 {call}")
    (finding,) = job[0].wait_for(lambda: product.json("hang")["findings"], "a finding")
    # A rank that replays graphs may be waiting in one, so it is only a candidate.
    assert (finding["candidates" if before else "ranks"], finding["cause"]) == ([1], "never_entered")
    assert f"{call.split(':')[0]} #2" in finding["summary"]


def test_replays_leave_no_false_numbers_where_only_the_plugin_is_heard(product):
    product.daemon()
    job = start_job(product, ranks=2, env={"FAKE_NCCL_VERSION": 22602, "NDTRACE_NCCL_SOURCE": "plugin"})
    for rank, (process, transport) in enumerate(zip(job, ["network", ""])):
        process.do(f"comm 1 {rank} 2 {transport}", "nccl 1 5 AllReduce:8", GRAPH, "nccl 1 5 AllReduce:8")
    hang = job[0].wait_for(lambda: (hang := product.json("hang"))["state"] == "inconclusive" and hang, "a verdict")
    assert hang["findings"] == [] and "graphs" in hang["summary"]


def test_captured_sends_that_the_two_ends_count_differently_are_not_matched(product):
    product.daemon()
    job = start_job(product, ranks=2)
    product.start(2)
    # A plan with network traffic is reported at each replay, and one without at its capture.
    for rank, (process, call) in enumerate(zip(job, ["Send", "Recv"])):
        first, second = ("network", "nvlink") if rank == 0 else ("nvlink", "network")
        calls = f"transport 1 {first}; nccl 1 5 {call}:8:{1 - rank}; transport 1 {second}; nccl 1 5 {call}:9:{1 - rank}"
        process.do(f"comm 1 {rank} 2", f"capture; {calls}; end-capture; replay 2")
    capture = product.stop()
    assert sizes(capture) == [[("Send", 32)], [("Send", 36)]] * 2
    assert not any("wait_ns" in kernel["args"] for kernels in capture.slices("nccl").values() for kernel in kernels)
