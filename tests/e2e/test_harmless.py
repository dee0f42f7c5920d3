"""Whatever happens to ndtrace, the job's output and exit code stay as they are."""

import signal

import pytest
from harness.fakes import FAKE_ENV, FAKE_JOB, record, spooled_kernels, start_job
from harness.processes import wait_until
from harness.product import assert_complete

BEFORE = ["comm 1 0 2", "push step; eager 500; nccl 1 5 AllReduce:8; pop"]
AFTER = ["graph 50 20; nccl 1 5 Send:8:1", "threads 4 eager 100", "fork 3", "exit 7"]


def assert_like_untraced(product, job):
    untraced = product.spawn([FAKE_JOB, *BEFORE, *AFTER], FAKE_ENV)
    assert (job.wait(), untraced.wait()) == (7, 7)
    assert (job.stdout, job.stderr) == (untraced.stdout, untraced.stderr)


@pytest.mark.parametrize(
    "env",
    [
        pytest.param({}, id="watching"),
        pytest.param({"NDTRACE_START": 1}, id="recording"),
        pytest.param({"NDTRACE_START": 1, "FAKE_CUPTI_FAIL": "cuptiActivityEnable"}, id="cupti_fails"),
        pytest.param({"NDTRACE_START": 1, "NDTRACE_BUFFER_KIB": 0}, id="no_buffer"),
        pytest.param({"NDTRACE_RUNTIME_DIR": "/" + "x" * 300}, id="impossible_socket"),
    ],
)
def test_with_no_daemon(product, env):
    assert_like_untraced(product, product.inject([FAKE_JOB, *BEFORE, *AFTER], {**FAKE_ENV, **env}))


@pytest.mark.parametrize("fate", [signal.SIGKILL, signal.SIGSTOP], ids=["killed", "frozen"])
def test_with_the_daemon_lost_mid_recording(product, fate):
    daemon = product.daemon()
    (job,) = start_job(product)
    product.start(1)
    job.do(*BEFORE)
    wait_until(lambda: spooled_kernels(product) == [501], "the kernels to reach the daemon's disk", timeout_s=20)
    daemon.signal(fate)
    job.send(*AFTER)
    assert_like_untraced(product, job)
    assert spooled_kernels(product) == [501]
    assert product.spooled().report()["quality"]["warnings"], "the capture does not say that it was cut off"


def test_a_job_finds_a_daemon_that_starts_later_or_again(product):
    job = product.inject([FAKE_JOB], FAKE_ENV)
    job.do(*BEFORE)
    for count in (3, 4):
        daemon = product.daemon()
        product.wait_for_ranks(job, 1)
        product.start(1)
        job.do(f"eager {count}; nccl 1 5 AllReduce:8")
        report = product.stop().report()
        assert_complete(report, ranks=1, absent=[1])
        assert report["ranks"][0]["kernels"] == count + 1
        daemon.kill()


@pytest.mark.parametrize("name, disable", [("job", 1), ("nvidia-cuda-mps-server", None)])
def test_a_disabled_agent_is_inert(product, name, disable):
    (product.folder / name).symlink_to(FAKE_JOB)
    job = product.inject([product.folder / name], {**FAKE_ENV, "NDTRACE_DISABLE": disable, "NDTRACE_START": 1})
    assert job.do(*BEFORE, "cupti") == "absent"
    with open(f"/proc/{job.pid}/status") as status:
        assert "Threads:\t1\n" in status.read()


def test_forked_children_leave_the_recording_alone(product):
    capture, process = product.run([FAKE_JOB, "eager 10", "fork 50", "eager 10"], env=FAKE_ENV)
    assert process.answers()[1] == "50"
    report = capture.report()
    assert_complete(report, ranks=1)
    assert report["ranks"][0]["kernels"] == 20


def test_exit_while_other_threads_launch(product):
    busy = ["comm 1 0 2", "background nccl 1 1 AllReduce:8", *["background eager 20"] * 3, "kernel wait 20000 9"]
    for code in range(3):
        assert record(product, *busy, f"exit {code}", exit_code=code).report()["ranks"][0]["kernels"] > 0


def test_cupti_is_never_turned_on_beside_a_launch(product):
    product.daemon()
    (job,) = start_job(product)
    job.send(*["background eager 5"] * 3)
    for _ in range(4):
        product.start(1)
        (rank,) = product.stop().report()["ranks"]
        assert rank["kernels"] > 0
        assert "never_delivered" not in rank["losses"]


def test_run_passes_on_the_exit_code_of_a_job_that_skips_its_exit_handlers(product):
    assert product.cli("run", "--", FAKE_JOB, "eager 1", "_exit 9", env=FAKE_ENV).exit_code == 9
