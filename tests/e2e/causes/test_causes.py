"""Counters from the daemon to the report, with a fake NVML and this machine's own scheduler."""

import json
import os
import signal

import pytest
from harness import perfetto
from harness.fakes import FAKE_JOB, start_job
from harness.nvml import FakeNvml, gpu_uuid
from harness.processes import wait_until
from harness.product import BUILD, CLI, Capture

needs_sql = pytest.mark.skipif(not (BUILD / "bin/ndtrace-sql").exists(), reason="the build has no DuckDB")


def steps(count, forward_us=40_000, before="sync"):
    return "; ".join([f"{before}; kernel forward {forward_us} 7; eager 1; kernel adam 5000 7; sync"] * count)


def start_ranks(product, nvml, ranks):
    job = start_job(product, ranks, env=nvml.env)
    for rank, process in enumerate(job):
        process.do(f"device {rank}; comm 1 {rank} {ranks}")
    return job


def run_together(job, scripts):
    for process, script in zip(job, scripts):
        process.send(script)
    wait_until(lambda: all(process.has_answered() for process in job), "the steps")


def counter_names(product, capture):
    """The counters that have reached the capture, by its export."""
    path = product.new_path("export", ".json")
    if product.poll("export", capture.path, "-o", path, "--format=json") is None:
        return set()
    return {event["name"] for event in json.loads(path.read_text())["traceEvents"] if event["ph"] == "C"}


def work_until_sampled(product, job, name="sm_clock_mhz"):
    def sampled():
        job.do(steps(2))
        return name in counter_names(product, Capture(product, product.json("fetch", "-o", folder)["capture"]))

    folder = product.new_path("capture")
    wait_until(sampled, f"the counter {name}")


@needs_sql
def test_a_hot_gpu_is_named_by_its_uuid_in_every_output_also_without_kernels(product):
    nvml = FakeNvml(product, gpus=4)
    nvml.set(1, sm_clock=990, reasons=0x20, temperature=92)
    product.daemon("--host-name=gpu17", env=nvml.env)
    job = start_ranks(product, nvml, 3)
    wait_until(lambda: nvml.log().count("init") == 2, "NVML to be opened")
    product.start(3)
    scripts = [steps(12, 200_000 if rank == 1 else 100_000) for rank in range(3)]
    run_together(job, scripts)
    capture = product.stop("--ranks=0")

    finding = capture.report()["findings"][0]
    assert (finding["kind"], finding["ranks"], finding["cause"]) == ("slow_gpu", [1], "throttling")
    gpu = {"rank": 1, "host": "gpu17", "index": 2, "uuid": gpu_uuid(1), "pci_address": "0000:1c:00.0"}
    assert finding["gpus"] == [gpu]
    assert "its GPU is at 92 C against 60 on its peers" in finding["evidence"]
    text = product.cli("report", capture.path).succeed().stdout
    assert f"GPU 2 ({gpu_uuid(1)}, PCI 0000:1c:00.0) of host gpu17" in text
    assert f"Cause: throttling\n     Next:  {finding['next']}" in text

    query = "SELECT DISTINCT rank, gpu_uuid, value FROM counters WHERE name = 'sm_clock_mhz' ORDER BY rank"
    expected = [{"rank": rank, "gpu_uuid": gpu_uuid(rank), "value": 990 if rank == 1 else 1980} for rank in range(3)]
    assert product.json("sql", capture.path, query)["rows"] == expected
    query = """SELECT count(*) AS samples, bool_and(time_ns BETWEEN s.start_ns AND s.end_ns) AS within
               FROM counters JOIN steps s USING (rank, step)"""
    (row,) = product.json("sql", capture.path, query)["rows"]
    assert row["samples"] > 0 and row["within"]

    query = "select value from counter c join counter_track t on c.track_id = t.id where name like '%sm_clock_mhz%'"
    for form in "perfetto", "json":
        assert perfetto.query(capture.export(form), query + " order by value") == [[(990,), (1980,), (1980,)]]


def test_a_rank_beside_a_busy_thread_on_its_core_has_cpu_contention(product):
    product.daemon()
    job = start_job(product, ranks=3)
    # The scheduler then gives the rank's main thread a thirtieth of what the busy one gets, whatever else runs.
    os.sched_setaffinity(job[1].pid, {max(os.sched_getaffinity(0))})
    job[1].do("background spin 100000")
    os.setpriority(os.PRIO_PROCESS, job[1].pid, os.getpriority(os.PRIO_PROCESS, 0) + 15)
    product.start(3)
    run_together(job, [steps(10, 100_000, before="spin 4000")] * 3)
    report = product.stop().report()
    finding = report["findings"][0]
    assert (finding["kind"], finding["ranks"], finding["cause"]) == ("slow_host", [1], "cpu_contention"), report[
        "findings"
    ]


def test_a_hang_that_follows_an_xid_says_so_although_nvml_is_stuck(product):
    nvml = FakeNvml(product, gpus=3)
    product.daemon("--host-name=gpu17", env=nvml.env)
    job = start_ranks(product, nvml, 2)
    for process in job:
        process.do(*["nccl 1 5 AllReduce:1024"] * 5)
    job[0].do("nccl 1 5 AllReduce:1024")

    def hang_where(holds):
        answer = product.poll("hang")
        return answer and answer["findings"] and holds(answer["findings"][0]["roots"][0]) and answer

    answer = wait_until(lambda: hang_where(lambda root: root["gpu_index"] is not None), "the GPU's index")
    assert answer["hardware_events"] == [] and "stacks" in answer["findings"][0]["next"]
    (nvml.folder / "stuck").touch()
    wait_until(lambda: "stuck" in nvml.log(), "NVML to get stuck")
    nvml.raise_xid(2, 48)  # No rank has this GPU.
    nvml.raise_xid(1, 79)
    answer = wait_until(lambda: hang_where(lambda root: root["xid"] == 79), "the Xid")
    gpu = f"GPU 1 ({gpu_uuid(1)}, PCI 0000:1b:00.0)"
    assert f"This follows Xid 79 (the GPU has fallen off the bus) on {gpu} of host gpu17 (rank 1)" in answer["summary"]
    assert [(event["kind"], event["ranks"]) for event in answer["hardware_events"]] == [("xid", [1])]
    assert "Xid" in answer["findings"][0]["next"]
    assert answer["findings"][0]["roots"][0]["pci_address"] == "0000:1b:00.0"


def test_an_nvml_that_never_opens_delays_neither_a_recording_nor_the_end(product):
    nvml = FakeNvml(product)
    (nvml.folder / "stuck").write_text("init 1\n")
    path = product.new_path("capture")
    run = product.spawn([CLI, "run", "-o", path, "--", FAKE_JOB], nvml.env)
    wait_until(lambda: "stuck" in nvml.log(), "NVML to get stuck")
    run.do(steps(5))
    run.succeed()
    assert "GPU counters (NVML" in str(Capture(product, path).report()["quality"]["not_checked"])

    daemon = product.daemon(env=nvml.env)
    start_job(product)
    wait_until(lambda: nvml.log().count("stuck") == 4, "NVML to get stuck")
    product.start(1)
    daemon.signal(signal.SIGTERM)
    assert daemon.wait() == 0


def test_counters_outlast_a_restart_and_nvml_is_held_only_while_there_are_jobs(product):
    nvml = FakeNvml(product)
    daemon = product.daemon(env=nvml.env)
    assert nvml.log() == []
    (job,) = start_job(product)
    product.start(1)
    work_until_sampled(product, job)
    daemon.signal(signal.SIGTERM)
    daemon.wait()

    (nvml.folder / "log").unlink()
    nvml.set(0, sm_clock=-1)
    product.daemon(env=nvml.env)
    wait_until(lambda: nvml.log().count("init") == 2, "NVML to be opened")
    job.do(steps(5))
    assert "sm_clock_mhz" in counter_names(product, product.stop())
    job.succeed()
    wait_until(lambda: nvml.log().count("shutdown") == 2, "NVML to be closed")
