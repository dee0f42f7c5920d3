"""Under each loss, produced = stored + lost, and produced is what the job did."""

import signal

import pytest
from harness.fakes import FAKE_ENV, FAKE_JOB, FAKES, record, spooled_kernels, start_job
from harness.processes import wait_until
from harness.product import Capture, assert_complete, assert_warns

NO_CALLBACKS = {"FAKE_CUPTI_FAIL": "cuptiSubscribe"}


def assert_adds_up(report, **produced):
    """Returns the losses by cause."""
    (rank,) = report["ranks"]
    for kind, tally in rank["records"].items():
        assert tally["produced"] == tally["stored"] + tally["lost"] == produced.get(kind, tally["produced"]), kind
    assert report["quality"]["lost_records"] == sum(rank["losses"].values())
    assert rank["records"]["activity"]["stored"] == rank["kernels"]
    return rank["losses"]


@pytest.mark.parametrize("env", [{}, NO_CALLBACKS], ids=["callbacks", "api_records"])
@pytest.mark.parametrize("fault, cause", [("DROP", "dropped_by_cupti"), ("FORGET", "never_delivered")])
def test_records_that_cupti_loses(product, env, fault, cause):
    report = record(product, "threads 4 eager 250", env={f"FAKE_CUPTI_{fault}": 7, **env}).report()
    assert assert_adds_up(report, activity=1000, launch=1000) == {cause: 1000 // 7}


def test_captured_launches_are_no_loss_without_callbacks(product):
    report = record(product, "graph 10 3", "eager 5", flags=["--level", "full"], env=NO_CALLBACKS).report()
    assert_complete(report, ranks=1)
    assert (report["ranks"][0]["kernels"], report["ranks"][0]["complete"]) == (35, True)


def test_every_ring_overflows_when_the_agent_gets_no_core(product):
    work = "repeat 40000 nccl 1 0 AllReduce:8; eager 120000; repeat 40000 push x; graph 40000 1"
    script = ["comm 1 0 2", "call FakeStarveAgent", work, "call FakeFeedAgent"]
    product.daemon("--lead", "1ms")
    (job,) = start_job(product, env={"LD_PRELOAD": FAKES / "libhost.so.1"})
    product.start(1)
    job.do(*script)
    # Each all-reduce is an operation, its call and a launch by NCCL, and each node is captured and then cloned.
    losses = assert_adds_up(product.stop().report(), activity=200_000, launch=160_001, range=40_000, operation=200_000)
    assert set(losses) == {f"{ring}_ring_full" for ring in ("ledger", "launch", "graph", "range")} | {
        "cupti_backlog_full"
    }


def recording_job(product):
    daemon = product.daemon("--lead", "1ms")
    (job,) = start_job(product)
    product.start(1)
    job.do("comm 1 0 2; eager 99; nccl 1 5 AllReduce:8")
    wait_until(lambda: spooled_kernels(product) == [100], "the kernels to reach the daemon's disk")
    return daemon, job


@pytest.mark.parametrize("fate", [signal.SIGKILL, signal.SIGTERM], ids=["killed", "stopped"])
def test_a_recording_resumes_with_a_restarted_daemon(product, fate):
    daemon, job = recording_job(product)
    daemon.signal(fate)
    daemon.wait()
    job.do("kernel meanwhile 5 7; nccl 1 5 AllReduce:8")
    product.daemon("--lead", "1ms")
    job.wait_for(lambda: [rank["state"] for rank in product.ranks()] == ["recording"], "the agent to reconnect")
    job.do("eager 50")
    report = product.stop().report()
    assert_complete(report, ranks=1, absent=[1])
    assert (report["ranks"][0]["kernels"], report["ranks"][0]["complete"]) == (152, True)
    assert_warns(report, "restarted")


def test_what_a_killed_daemon_had_not_read_is_counted(product):
    daemon, job = recording_job(product)
    daemon.signal(signal.SIGSTOP)
    job.do("eager 50", "kernel pause 700000 7")
    daemon.kill()
    product.daemon("--lead", "1ms")
    job.wait_for(lambda: [rank["state"] for rank in product.ranks()] == ["recording"], "the agent to reconnect")
    job.do("kernel later 5 7")
    assert set(assert_adds_up(product.stop().report(), activity=152, launch=152)) <= {"in_transit"}


def test_a_daemon_that_keeps_freezing_loses_nothing(product):
    daemon, job = recording_job(product)
    for _ in range(4):
        daemon.signal(signal.SIGSTOP)
        job.do("graph 1000 10", "kernel pause 100000 7")
        daemon.signal(signal.SIGCONT)
    daemon.signal(signal.SIGSTOP)
    job.send("exit 0")
    daemon.signal(signal.SIGCONT)
    job.succeed()
    report = product.stop().report()
    assert_complete(report, ranks=1, absent=[1])
    assert report["ranks"][0]["kernels"] == 100 + 4 * 10_001


def test_an_elastic_restart_keeps_the_earlier_attempt(product):
    product.daemon("--lead", "1ms")
    (first,) = start_job(product)
    product.start(1)
    first.do("eager 100")
    wait_until(lambda: spooled_kernels(product) == [100], "the kernels to reach the daemon's disk")
    first.kill()
    second = product.inject([FAKE_JOB], {**FAKE_ENV, "NDTRACE_JOB": "job", "RANK": 0, "TORCHELASTIC_RESTART_COUNT": 1})
    second.wait_for(lambda: [rank["pid"] for rank in product.ranks()] == [second.pid], "the second attempt")
    product.start(1)
    second.do("eager 7")
    assert product.stop().report()["ranks"][0]["kernels"] == 7
    earlier = Capture(product, product.new_path("capture"))
    product.json("fetch", "--job", "job", "--attempt", 0, "-o", earlier.path)
    assert earlier.report()["ranks"][0]["kernels"] == 100
