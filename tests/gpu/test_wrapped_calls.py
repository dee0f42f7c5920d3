"""NCCL's wrapped calls give what its profiler plugin gives, and change nothing in the job."""

import os
import statistics

from harness.gpu import TimedJob, Training
from harness.product import ROOT, assert_complete

LAYOUT = {"pp": 2, "dp": 2, "tp": 2, "layers": 1, "microbatches": 2}
SOURCES = {"plugin": {}, "calls": {"NDTRACE_NCCL_SOURCE": "calls"}}


def observe(product, source, env):
    """One job's operations in three steps, its mesh, the verdict on a planted hang, and its losses."""
    env = {"NDTRACE_JOB": source, "CUBLAS_WORKSPACE_CONFIG": ":4096:8", **env}
    job = Training(product, env=env, steps=10, pause_at="3,6,8", deterministic=True, fault_ms=6000, **LAYOUT)
    job.wait_for_steps(3)
    assert {rank["nccl"]["source"] for rank in product.ranks("--job", source)} == {source}
    product.start(job.ranks, "--job", source)
    job.resume(3)
    job.wait_for_steps(6)
    capture = product.stop("--job", source)
    job.resume(6)
    job.wait_for_steps(8)
    job.plant("sleep", 5)
    job.resume(8)
    (finding,) = job.process.wait_for(lambda: product.json("hang", "--job", source)["findings"], "a finding")

    report = capture.report()
    assert_complete(report, job.ranks)
    assert [rank["unattributed_kernels"] for rank in report["ranks"]] == [0] * job.ranks
    keys = ("function", "bytes", "sequence", "group", "peer")
    operations = {
        rank: sorted(str([o.get(key) for key in keys]) for kernel in kernels for o in kernel["args"]["operations"])
        for rank, kernels in capture.slices("nccl").items()
    }
    losses = [line for line in job.process.succeed().stdout.splitlines() if "loss" in line]
    return operations, report["mesh"], (finding["cause"], finding["ranks"]), sorted(losses)


def test_wrapped_calls_give_the_plugins_operations_mesh_and_verdict(product):
    product.daemon()
    plugin, calls = (observe(product, source, env) for source, env in SOURCES.items())
    assert plugin[2] == ("never_entered", [5]) and plugin[3]
    assert calls == plugin


def test_watching_through_wrapped_calls_costs_nothing_measurable(product):
    product.daemon()
    job = "transformer.py", {"dp": 2, "tp": 2, "sequences": 1, "length": 64}
    jobs = {
        "untraced": TimedJob(product, "untraced", *job, traced=False),
        "calls": TimedJob(product, "calls", *job, env=SOURCES["calls"]),
    }
    times_s = {name: [] for name in jobs}
    for _ in range(6):
        for name, job in jobs.items():
            times_s[name].append(statistics.median(job.run(15)))
    print(f"\nmedian step times {times_s}")
    for job in jobs.values():
        job.finish()
    assert statistics.median(times_s["calls"][1:]) <= max(times_s["untraced"][1:]) * 1.02


if old_nccl := os.environ.get("NDTRACE_OLD_NCCL"):

    def test_an_nccl_without_a_plugin_gives_the_examples_mesh_and_straggler(product):
        """NDTRACE_OLD_NCCL is a folder with include/nccl.h and lib/libnccl.so.2, of a version before 2.23."""
        program = product.new_path("train")
        source = ROOT / "deploy/example/train.cu"
        flags = [f"-I{old_nccl}/include", f"-L{old_nccl}/lib", "-l:libnccl.so.2", "-arch=native"]
        product.spawn(["nvcc", "-O2", "-std=c++17", source, "-o", program, *flags]).succeed()
        capture, _ = product.run([program, "--slow-rank", 5], env={"LD_LIBRARY_PATH": f"{old_nccl}/lib"})
        report = capture.report()
        assert [rank["unattributed_kernels"] for rank in report["ranks"]] == [0] * 8
        assert (report["findings"][0]["kind"], report["findings"][0]["ranks"]) == ("slow_gpu", [5])
