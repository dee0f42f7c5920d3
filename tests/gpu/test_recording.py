"""What is recorded is what ran."""

import itertools
import json
import signal

import pytest
from harness.gpu import Training, kernels_program, torchrun
from harness.product import assert_complete, assert_overflow_is_counted, kernel_counts


def test_eight_ranks_are_recorded_three_times_mid_run(product):
    product.daemon()
    job = Training(product, pp=2, dp=2, tp=2)
    job.wait_for_steps(2)
    product.wait_for_ranks(job.process, 8)
    captures = []
    for _ in range(3):
        product.start(8)
        job.advance(3)
        captures.append(product.stop())
        job.advance(1)
    job.finish()

    for capture in captures:
        assert_complete(capture.report(), ranks=8)
        slices = capture.slices("nccl")
        assert sorted(slices) == list(range(8))
        for rank, kernels in slices.items():
            assert [kernel for kernel in kernels if not kernel["args"].get("operations")] == []
            operations = [operation for kernel in kernels for operation in kernel["args"]["operations"]]
            pp, dp, tp = (tuple(sorted([rank, rank ^ stride])) for stride in (4, 2, 1))
            assert {(operation["function"], tuple(operation["group"])) for operation in operations} == {
                ("Send", pp),
                ("Recv", pp),
                ("AllGather", dp),
                ("ReduceScatter", dp),
                ("AllReduce", tp),
                ("AllReduce", tuple(range(8))),
            }


def test_operations_equal_the_jobs_own_log(product):
    def call(operations):
        return sorted((o["function"], o["bytes"], o["group"], o.get("peer")) for o in operations)

    capture, _ = product.run(torchrun(4, "logged_calls.py", "subgroups", product.folder))
    assert_complete(capture.report(), ranks=4)
    slices = capture.slices("nccl")
    for rank in range(4):
        log = json.loads((product.folder / f"calls.{rank}.json").read_text())
        recorded = (operation for kernel in slices[rank] for operation in kernel["args"]["operations"])
        # NCCL orders the operations of one batch as it likes.
        assert [call(itertools.islice(recorded, len(entry))) for entry in log] == [call(entry) for entry in log]
        assert list(recorded) == []


@pytest.mark.parametrize("level", ["kernels", "full"])
def test_every_launch_has_exactly_one_record(product, level):
    script = ["eager 5000", "graph 100 70", "copy 30", "memset 20", "count"]
    capture, process = product.run([kernels_program(), *script], "--level", level)
    assert process.answers()[-1] == "12000"
    report = capture.report()
    assert_complete(report, ranks=1)
    (rank,) = report["ranks"]
    assert (rank["kernels"], rank["copies"], rank["memsets"]) == (12000, 30, 20 if level == "full" else 0)
    assert kernel_counts(rank) == {"eager_kernel": 5000, "graph_kernel": 7000}
    assert (rank["records"]["api_call"]["stored"] > 0) == (level == "full")


@pytest.mark.alone
def test_a_kernels_duration_is_right_within_one_percent(product):
    durations_us = [2_000, 20_000, 200_000]
    # The first kernel of a process also pays for setting the GPU up.
    capture, _ = product.run([kernels_program(), "spin 10", *(f"spin {us}" for us in durations_us)])
    recorded_us = [kernel["dur"] for kernel in capture.slices("kernel")[0]][1:]
    print(f"\nspun {durations_us} us, recorded {recorded_us} us")
    assert recorded_us == pytest.approx(durations_us, rel=0.01)


@pytest.mark.alone
def test_an_overflow_is_counted(product):
    daemon = product.daemon()
    job = product.inject([kernels_program()], {"NDTRACE_BUFFER_KIB": 512})
    product.wait_for_ranks(job, 1)
    product.start(1)
    job.do("eager 100")
    daemon.signal(signal.SIGSTOP)
    job.do("graph 1000 1000")
    daemon.signal(signal.SIGCONT)
    launched = int(job.do("count"))
    job.wait_for(lambda: [rank["state"] for rank in product.ranks()] == ["recording"], "the daemon to catch up")
    report = product.stop().report()
    job.succeed()
    print(f"\n{report['ranks'][0]['records']['activity']}, {report['ranks'][0]['losses']}")
    assert launched == 1_000_100
    assert_overflow_is_counted(report, launched)
