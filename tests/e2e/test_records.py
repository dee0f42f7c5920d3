"""Every launch is recorded once with its time, or counted as lost."""

import signal

import pytest
from harness.fakes import record, start_job
from harness.product import assert_complete, assert_overflow_is_counted, kernel_counts

MS = 1_000_000


@pytest.mark.parametrize("level", ["kernels", "full"])
def test_every_launch_has_exactly_one_record(product, level):
    script = ["eager 3000", "graph 100 70", "copy 30", "memset 20", "threads 8 eager 250"]
    report = record(product, *script, flags=["--level", level]).report()
    assert_complete(report, ranks=1)
    (rank,) = report["ranks"]
    memsets = 20 if level == "full" else 0
    assert (rank["kernels"], rank["copies"], rank["memsets"]) == (12000, 30, memsets)
    assert rank["memsets_recorded"] == ("Memsets were not recorded" not in str(report["quality"])) == (level == "full")
    assert kernel_counts(rank) == {"eager_kernel": 5000, "graph_kernel": 7000}
    assert rank["records"]["launch"]["stored"] == 5000 + 70 + 30 + memsets
    assert (rank["records"]["api_call"]["stored"] > 0) == (level == "full")


@pytest.mark.parametrize("env", [{}, {"FAKE_CUPTI_TICKS": 1}], ids=["nanoseconds", "ticks"])
def test_durations_are_right_whatever_cuptis_clock_counts(product, env):
    (rank,) = record(product, "kernel work 200000 7", env=env).report()["ranks"]
    assert rank["compute_ns"] == pytest.approx(200 * MS, rel=0.01)


def test_the_report_agrees_with_the_exported_slices(product):
    capture = record(
        product,
        "comm 1 0 2",
        "kernel first 30000 7; kernel second 10000 8; nccl 1 60000 AllReduce:1024",
        "kernel third 5000 7",
    )
    (rank,) = capture.report()["ranks"]
    slices = capture.slices("kernel", "nccl")[0]
    assert [event["dur"] for event in slices] == pytest.approx([30000, 10000, 60000, 5000], rel=0.001)

    def microseconds(*categories):
        chosen = [event for event in slices if event["cat"] in categories]
        return {us for event in chosen for us in range(round(event["ts"]), round(event["ts"] + event["dur"]))}

    compute, communication, busy = microseconds("kernel"), microseconds("nccl"), microseconds("kernel", "nccl")
    span = max(busy) + 1 - min(busy)
    expected = {"span_ns": span, "idle_ns": span - len(busy), "compute_ns": len(compute)}
    assert {key: rank[key] / 1000 for key in expected} == pytest.approx(expected, abs=5)
    assert rank["overlap_ratio"] == pytest.approx(len(compute & communication) / len(communication), abs=0.001)


def test_an_overflow_is_counted(product):
    daemon = product.daemon()
    (job,) = start_job(product, env={"NDTRACE_BUFFER_KIB": 64})
    product.start(1)
    job.do("eager 100")
    daemon.signal(signal.SIGSTOP)
    job.do("graph 1000 600")
    daemon.signal(signal.SIGCONT)
    assert_overflow_is_counted(product.stop().report(), 600_100)


def test_a_stuck_kernel_does_not_take_the_finished_ones_with_it(product):
    capture = record(product, "eager 50", "kernel stuck -1 7; eager 1")
    report = capture.report()
    (rank,) = report["ranks"]
    assert rank["unfinished"] == 2
    assert rank["records"]["activity"] == {"produced": 52, "stored": 52, "lost": 0}
    assert kernel_counts(rank)["eager_kernel"] >= 50


def test_ranges_are_recorded(product):
    capture = record(product, "push outer; push inner; eager 2; pop; eager 1; pop")
    (rank,) = capture.report()["ranks"]
    assert rank["records"]["range"] == {"produced": 4, "stored": 4, "lost": 0}
    assert {event["name"] for event in capture.slices("range")[0]} == {"outer", "inner"}
