"""Whatever a process is or does, the agent stays small and out of its way."""

import glob
import os
import re
import signal
import time
from pathlib import Path

import pytest
from harness.fakes import FAKE_ENV, FAKE_JOB, FAKES, record, spooled_kernels, start_job
from harness.processes import wait_until
from harness.product import assert_complete, assert_warns, kernel_counts


@pytest.mark.parametrize(
    "ending, exit_code",
    [
        ("_exit 9", 9),
        ("abort", -signal.SIGABRT),
        ("exec exit 5", 5),
        (signal.SIGTERM, -signal.SIGTERM),
        (signal.SIGKILL, -signal.SIGKILL),
    ],
)
def test_a_sudden_end_keeps_what_was_flushed_and_says_so(product, ending, exit_code):
    product.daemon("--lead", "1ms")
    (job,) = start_job(product)
    product.start(1)
    job.do("eager 500")
    wait_until(lambda: spooled_kernels(product) == [500], "the kernels to reach the daemon's disk")
    (job.send if isinstance(ending, str) else job.signal)(ending)
    assert (job.wait(), job.stderr) == (exit_code, "")
    report = product.stop().report()
    assert [(rank["kernels"], rank["complete"]) for rank in report["ranks"]] == [(500, False)]
    assert_warns(report, "its end is missing")


@pytest.mark.parametrize("pause_s, most_held", [(0.02, 40), (0, 150)], ids=["steady", "burst"])
def test_an_unfinished_kernel_holds_few_others_back(product, pause_s, most_held):
    """It holds its buffer, which is the smallest there is unless many kernels have just finished at once."""
    product.daemon("--lead", "1ms")
    (job,) = start_job(product)
    product.start(1)
    for _ in range(29):
        job.do("eager 10")
        time.sleep(pause_s)
    job.do("eager 10; kernel stuck -1 7")
    wait_until(lambda: sum(spooled_kernels(product)) >= 300 - most_held, "all but one buffer to reach the disk")


def test_exit_from_another_thread(product):
    (rank,) = record(product, "background eager 1", "kernel last 10 8", "threads 1 exit 3", exit_code=3).report()[
        "ranks"
    ]
    assert (kernel_counts(rank)["last"], rank["complete"]) == (1, True)


def test_each_gpu_of_a_process_is_a_rank(product):
    script = [f"device {gpu}; comm 1 {gpu} 2; eager {gpu + 5}; nccl 1 5 AllReduce:8" for gpu in (0, 1)]
    product.daemon("--lead", "1ms")
    (job,) = start_job(product, env={"FAKE_CUDA_DEVICES": 2, "RANK": None, "WORLD_SIZE": None})
    product.start(1)
    job.do(*script)
    report = product.stop().report()
    assert_complete(report, ranks=2)
    assert [rank["kernels"] for rank in report["ranks"]] == [6, 7]
    assert len({rank["gpu"]["uuid"] for rank in report["ranks"]}) == 2


@pytest.mark.skipif(os.geteuid() != 0, reason="a pid namespace needs root")
def test_processes_that_are_each_pid_1(product):
    product.daemon("--lead", "1ms")
    env = {**FAKE_ENV, "NDTRACE_JOB": "job", "WORLD_SIZE": 2}
    job = [product.inject(["unshare", "--pid", "--fork", FAKE_JOB], {**env, "RANK": rank}) for rank in range(2)]
    product.wait_for_ranks(job[0], 2)
    product.start(2)
    for rank, process in enumerate(job):
        process.do(f"eager {rank + 5}", "fork 2")
        process.succeed()
    report = product.stop().report()
    assert_complete(report, ranks=2)
    assert [(rank["kernels"], rank["complete"]) for rank in report["ranks"]] == [(5, True), (6, True)]


def test_more_short_lived_processes_than_the_daemon_keeps(product):
    count = int(os.environ.get("NDTRACE_TEST_PROCESSES", 1100))
    daemon = product.daemon("--lead", "1ms")
    (job,) = start_job(product)
    descriptors = len(os.listdir(f"/proc/{daemon.pid}/fd"))
    helpers = product.inject([FAKE_JOB, f"spawn {count} sync"], {**FAKE_ENV, "NDTRACE_JOB": "job"})
    assert helpers.succeed(timeout_s=count).answers() == [str(count)]
    wait_until(lambda: len(os.listdir(f"/proc/{daemon.pid}/fd")) <= descriptors, "their sockets to be closed")
    product.start(1)
    job.do("eager 5", "spawn 10 sync")
    report = product.stop().report()
    assert_complete(report, ranks=1)
    assert report["ranks"][0]["kernels"] == 5


def status(path):
    return dict(re.findall(r"(\w+):\s+(\S+)", Path(path, "status").read_text()))


@pytest.mark.plain_build
def test_threads_and_memory_on_a_large_host(product):
    def peak_mib(process):
        return int(status(f"/proc/{process.pid}")["VmHWM"]) / 1024

    env = {**FAKE_ENV, "LD_PRELOAD": FAKES / "libhost.so.1", "NDTRACE_START": 1}
    work = [
        "comm 1 0 2",
        *["repeat 8000 nccl 1 0 AllReduce:8; repeat 8000 push x; eager 25000; graph 10000 5"] * 6,
    ]
    untraced = product.spawn([FAKE_JOB], env)
    daemon = product.daemon()
    (job,) = start_job(product, env=env)
    daemon.signal(signal.SIGSTOP)
    for process in (untraced, job):
        process.do(*work)
    threads = [status(task) for task in glob.glob(f"/proc/{job.pid}/task/*") if not task.endswith(f"/{job.pid}")]
    print(f"{len(threads)} threads, {peak_mib(job) - peak_mib(untraced):.0f} MiB")
    assert len(threads) <= 10, [thread["Name"] for thread in threads]
    assert peak_mib(job) - peak_mib(untraced) <= 64
    for thread in threads:
        for number in (signal.SIGINT, signal.SIGTERM, signal.SIGUSR1, signal.SIGALRM, signal.SIGCHLD):
            assert int(thread["SigBlk"], 16) >> (number - 1) & 1, f"{thread['Name']} would take {number!r}"
    for descriptor in set(os.listdir(f"/proc/{job.pid}/fdinfo")) - {"0", "1", "2"}:
        flags = re.search(r"flags:\s+(\d+)", Path(f"/proc/{job.pid}/fdinfo/{descriptor}").read_text())[1]
        assert int(flags, 8) & os.O_CLOEXEC, "a descriptor would outlive exec"


@pytest.mark.plain_build
def test_a_host_with_its_own_protobuf_grpc_and_abseil(product):
    settings = {"GRPC_TRACE": "all", "GRPC_VERBOSITY": "debug", "GRPC_POLL_STRATEGY": "none"}
    settings |= {"GRPC_ENABLE_FORK_SUPPORT": 1, "LD_DEBUG": "bindings", "LD_DEBUG_OUTPUT": product.folder / "bound"}
    product.daemon("--lead", "1ms")
    (job,) = start_job(product, env={"LD_PRELOAD": "libgrpc++.so libprotobuf.so", **settings})
    product.start(1)
    assert job.do("eager 5", "fork 3") == "3"
    assert product.stop().report()["ranks"][0]["kernels"] == 5
    assert job.succeed().stderr == ""
    log = (product.folder / f"bound.{job.pid}").read_text()
    assert "libabsl" in log
    used = set(re.findall(r"binding file \S+libagent.so \[0\] to \S*/(\S+)", log))
    assert "libc.so.6" in used
    assert [name for name in used if re.search("grpc|gpr|protobuf|absl|upb|stdc", name)] == []
